"""Other ways to read Loth, Davy and Preux (2007). Each changes one thing that it leaves open."""

import math
from collections.abc import Callable

# From an experiment's name to its overrides, which are none if the reading does not bear on it.
Reading = Callable[[str], list[str]]


def _sparse(*overrides: str) -> Reading:
    return lambda name: [] if "grid" in name else list(overrides)


def _widths(read: Callable[[float], float]) -> Reading:
    """`read` turns a printed number into a standard deviation, as a share of the range."""

    def overrides(name: str) -> list[str]:
        printed = [0.15, 0.17, 0.2] if name == "multi" else [0.15]
        return _sparse(f"kernel.widths={[read(number) for number in printed]}")(name)

    return overrides


def _ratio(read: Callable[[float], float]) -> Reading:
    def overrides(name: str) -> list[str]:
        printed = 0.9 if "residual" in name else 0.8
        return _sparse(f"learner.residual_ratio={read(printed)}")(name)

    return overrides


def _only(names: tuple[str, ...], *overrides: str) -> Reading:
    return lambda name: list(overrides) if name in names else []


# Kernels twice as wide overlap four times as much, so the tuned step is divided by four.
SAME_KERNEL = "kernel.widths=[0.15] learner.narrowing=1 learner.gamma=0.9 learner.step_size=0.05"
READINGS: dict[str, Reading] = {
    "variance": _widths(math.sqrt),
    "centred": _widths(lambda number: number / 2),
    "centred_variance": _widths(lambda number: math.sqrt(number) / 2),
    "unit_norm": _only(("multi",), "learner.unit_norm=true"),
    "alpha_067": _only(
        ("base", "multi", "symmetric", "residual", "long_td", "long_residual"), "learner.alpha=0.67"
    ),
    "squared_ratio": _ratio(math.sqrt),
    "no_floor": _sparse("learner.lambda_ratio=1e-9"),
    "same_kernel": _only(("grid", "grid_symmetric"), *SAME_KERNEL.split()),
    "whole_step": _only(("grid_symmetric",), "learner.step_size=0.4"),
    "from_rest": lambda name: ["env.from_rest=true"],
    "gamma_095": lambda name: ["learner.gamma=0.95"],
    "short_trace": _only(
        ("base", "alpha_1", "alpha_0625", "multi", "symmetric"), "learner.trace_decay=0.5"
    ),
}
