PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: browser chips demo gpu-check test test-slow lint

demo: $(READY)
	$(BIN)/python -m torchkrl learner=kernel_td kernel=multi_gauss

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -rsfE

test-slow: $(READY)
	$(BIN)/python -m pytest -q -n 2 -rsfE -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# A PYTHON that is named is used as it is, and nothing is installed. DEVICE=cpu is a rehearsal.
DEVICE ?= cuda
NAMED := $(filter-out file,$(origin PYTHON))
gpu-check: $(if $(NAMED),,$(READY))
	$(if $(NAMED),$(PYTHON),$(BIN)/python) -m benchmarks.gpu_check --device $(DEVICE)

# The compilers and simulators for the firmware's tests, from Debian. Without them those tests skip.
CHIPS := gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm gcc-avr avr-libc simavr clang-19
debian = dpkg -s $(1) >/dev/null 2>&1 || \
	(apt-get update -q && apt-get install -q -y --no-install-recommends $(1))
chips:
	$(call debian,$(CHIPS))

# Without it, the tests that open report.html skip.
browser:
	$(call debian,chromium)

# A venv whose making was cut short has a python and no pip. It is made again.
$(READY): pyproject.toml constraints.txt
	rm -f $@
	$(BIN)/python -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install -q -c constraints.txt torch
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@
