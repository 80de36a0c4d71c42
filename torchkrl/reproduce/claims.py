"""A paper's claim beside what was measured."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchkrl.plots.sweep import interval


class Claim(NamedTuple):
    """A statement with its evidence. It holds if the mean of `margin` over replicas is positive."""

    text: str
    measure: str
    shown: Sequence[np.ndarray]
    margin: np.ndarray

    @property
    def verdict(self) -> str:
        mean, half = interval(self.margin)
        if mean - half > 0:
            return "reproduces"
        return "DOES NOT REPRODUCE" if mean + half < 0 else "NOT CONFIRMED (within the noise)"

    def __str__(self) -> str:
        means = " against ".join("{:.4g} +- {:.2g}".format(*interval(part)) for part in self.shown)
        return f"{self.text}\n    {self.measure}: {means}\n    {self.verdict}"


def exceeds(text: str, measure: str, first: np.ndarray, second: np.ndarray) -> Claim:
    """Replicas are paired: both experiments give each the same starts."""
    return Claim(text, measure, [first, second], first - second)


def at_most(text: str, measure: str, values: np.ndarray, limit: float) -> Claim:
    return Claim(text, measure, [values], limit - values)
