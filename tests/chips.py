"""Exported firmware as a policy: built for this machine, for a Cortex-M4 in QEMU, or for an AVR."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

BOARD = Path(__file__).parents[1] / "examples/cortex_m4"
STRICT = ["-Wall", "-Wextra", "-Wdouble-promotion", "-Werror"]
ARM = [
    "arm-none-eabi-gcc",
    "-mcpu=cortex-m4",
    "-mfloat-abi=hard",
    "-mfpu=fpv4-sp-d16",
    "-O2",
    *STRICT,
]
QEMU = "qemu-system-arm -M mps2-an386 -display none -serial none -monitor none -icount shift=0"
RESET, STEP, STEP_TO_SETPOINT, APPLIED, SELFTEST, PROFILE, FORECAST, BAND, PRICES = range(9)
AVR_MAIN = """\
#include <avr/interrupt.h>
#include <avr/sleep.h>
#include "controller.h"
#include <stdlib.h>
#include <string.h>
extern char __heap_start;
int main(void) {
    char verdict[24] = "selftest ? ";
    volatile char *top = (char *)SP, *deepest;
    for (deepest = &__heap_start; deepest < top; deepest++) *deepest = 0x5a;
    verdict[9] = '0' + controller_selftest();
    for (deepest = &__heap_start; *deepest == 0x5a;) deepest++;
    strcat(itoa(top - deepest + sizeof(controller_state), verdict + 11, 10), "\\n");
    UCSR0B = 1 << TXEN0;
    for (char *letter = verdict; *letter; UDR0 = *letter++)
        while (!(UCSR0A & 1 << UDRE0)) {}
    while (!(UCSR0A & 1 << TXC0)) {}
    cli();
    sleep_enable();
    sleep_cpu();
}
"""


def missing(*programs):
    return [program for program in programs if not shutil.which(program)]


def newest_clang():
    """Clang takes a float that is passed to be finite under -ffast-math from version 17 on."""
    names = [*(f"clang-{version}" for version in range(30, 16, -1)), "clang"]
    return next(filter(shutil.which, names), "clang")


def sizes(folder):
    text = (Path(folder) / "controller.h").read_text()
    keys = "OBSERVATIONS", "SETPOINTS", "ACTIONS"
    return [int(re.search(rf"#define controller_{key} (\d+)", text)[1]) for key in keys]


class Firmware:
    """`Policy`'s methods, on the files controller.c and controller.h in a folder."""

    def reset(self):
        self.call(RESET)

    def selftest(self):
        return self.call(SELFTEST)[1]

    def step(
        self, observation, setpoint=None, applied=None, disturbances=None, band=None, prices=None
    ):
        """Tables have rows, and `disturbances` is one."""
        if np.ndim(setpoint) == 2:
            assert not self.look_ahead(PROFILE, setpoint)
            setpoint = None
        if disturbances is not None:
            assert not self.look_ahead(FORECAST, disturbances)
            observation = [*observation, *disturbances[0]]
        if band is not None:
            assert not self.look_ahead(BAND, *np.broadcast_arrays(*band))
        if prices is not None:
            assert not self.look_ahead(PRICES, prices)
        if applied is not None:
            self.call(APPLIED, action=applied)
        command = STEP if setpoint is None else STEP_TO_SETPOINT
        action, self.status = self.call(command, observation, setpoint)
        return action

    def floats(self, *parts):
        pairs = zip(parts, self.sizes, strict=True)
        return [np.array(np.zeros(n) if x is None else np.ravel(x), np.float32) for x, n in pairs]


class Host(Firmware):
    def __init__(self, folder, *flags, compiler="cc"):
        # A process loads a library of one name only once.
        library, self.sizes = Path(tempfile.mkdtemp(dir=folder), "controller.so"), sizes(folder)
        build = [compiler, "-std=c99", "-pedantic", *STRICT, "-O1", *flags, "-fPIC"]
        # Linking with -ffast-math would change how this whole process treats tiny numbers.
        source, compiled = Path(folder, "controller.c"), library.with_suffix(".o")
        subprocess.run([*build, "-c", source, "-o", compiled], check=True)
        subprocess.run([compiler, "-shared", compiled, "-o", library, "-lm"], check=True)
        self.library, self.state = ctypes.CDLL(library), np.zeros(10_000)
        self.tables = {}  # The controller only points to them.
        self.header = Path(folder, "controller.h").read_text()
        self.reset()

    def look_ahead(self, command, *tables):
        name = {PROFILE: "profile", FORECAST: "forecast", BAND: "band", PRICES: "prices"}[command]
        own = [np.array(table, np.float32, order="C") for table in tables]
        pointers = (ctypes.c_void_p(part.ctypes.data) for part in (self.state, *own))
        if not (status := getattr(self.library, f"controller_{name}")(*pointers, len(own[0]))):
            self.tables[name] = own
        return status

    def acknowledge(self):
        self.library.controller_acknowledge(ctypes.c_void_p(self.state.ctypes.data))

    def health(self):
        """Each field of the header's structure, as a list or a number."""
        readings, actions = int(re.search(r"load\[(\d+)\]; /", self.header)[1]), self.sizes[2]
        fields = [
            ("gain", "f4", (actions,)),
            ("load", "f4", (readings,)),
            ("dead_time_steps", "i4"),
        ]
        fields += [("answering", "?", (readings,)), ("following", "?", (actions,))]
        belief = np.zeros(1, np.dtype(fields, align=True))
        self.library.controller_health(
            *(ctypes.c_void_p(x.ctypes.data) for x in (self.state, belief))
        )
        return {name: belief[name][0].tolist() for name in belief.dtype.names}

    def call(self, command, observation=None, setpoint=None, action=None):
        arrays = self.state, *self.floats(observation, setpoint, action)
        state, seen, wanted, acted = (ctypes.c_void_p(part.ctypes.data) for part in arrays)
        name, *arguments = {
            RESET: ("reset", state),
            STEP: ("step", state, seen, None, acted),
            STEP_TO_SETPOINT: ("step", state, seen, wanted, acted),
            APPLIED: ("applied", state, acted),
            SELFTEST: ("selftest",),
        }[command]
        return arrays[3], getattr(self.library, f"controller_{name}")(*arguments)


class CortexM4(Firmware):
    """`flash` includes the library's functions, and `ram` the state and the deepest stack."""

    def __init__(self, folder):
        self.sizes, self.instructions, self.ram = sizes(folder), 0, 0
        link = ["-nostartfiles", "--specs=nano.specs"]
        for arguments in (
            [
                "-std=c99",
                "-pedantic",
                "-r",
                "controller.c",
                "-o",
                "all.o",
                *link,
                "-lm",
                "-lc_nano",
                "-lgcc",
            ],
            ["-I.", BOARD / "main.c", "all.o", "-T", BOARD / "memory.ld", "-o", "chip.elf", *link],
        ):
            subprocess.run([*ARM, *arguments], cwd=folder, check=True)
        table = subprocess.check_output(["arm-none-eabi-size", "all.o"], cwd=folder, text=True)
        self.flash, *variables = map(int, table.splitlines()[1].split()[:3])
        self.variables = sum(variables)
        command = [
            *QEMU.split(),
            "-semihosting-config",
            "enable=on,target=native",
            "-kernel",
            "chip.elf",
        ]
        self.chip = subprocess.Popen(
            command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.reset()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.chip.kill()
        self.chip.communicate()

    def look_ahead(self, command, *tables):
        return self.call(command, more=[len(tables[0]), np.size(tables), *np.ravel(tables)])[1]

    def call(self, command, observation=None, setpoint=None, action=None, more=()):
        given = self.floats(observation, setpoint, action)
        row = np.hstack([np.float32(command), *given, np.array(more, np.float32)])
        self.chip.stdin.write(row.tobytes())
        self.chip.stdin.flush()
        answer = np.frombuffer(self.chip.stdout.read(4 * (self.sizes[2] + 3)), np.float32)
        if command < SELFTEST:
            self.instructions, self.ram = max(self.instructions, int(answer[-2])), int(answer[-1])
        return answer[:-3], int(answer[-3])


def avr_selftest(folder):
    """The self-test's result on an ATmega328P, built as C++ as Arduino does.

    With it come the static RAM, and the RAM of a state and of the self-test's stack.
    """
    Path(folder, "main.cpp").write_text(AVR_MAIN)
    build = [
        "avr-gcc",
        "-mmcu=atmega328p",
        "-Os",
        "-Wall",
        "-Wextra",
        "-Werror",
        "main.cpp",
        "controller.c",
        "-o",
        "avr.elf",
        "-lm",
    ]
    subprocess.run(build, cwd=folder, check=True)
    table = subprocess.check_output(["avr-size", "avr.elf"], cwd=folder, text=True)
    run = ["simavr", "-m", "atmega328p", "-f", "16000000", "avr.elf"]
    said = subprocess.run(run, cwd=folder, capture_output=True, text=True, timeout=120)
    result, ram = map(int, re.search(r"selftest (\d) (\d+)", said.stdout + said.stderr).groups())
    return result, sum(map(int, table.splitlines()[1].split()[1:3])), ram
