"""A paper's claim beside what was measured."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchkrl.plots.sweep import interval


class Claim(NamedTuple):
    """A statement with its evidence. It holds if the mean of `margin` over replicas is positive.

    A margin within `negligible` of zero, on either side, is too small to matter.
    """

    text: str
    measure: str
    shown: Sequence[np.ndarray]
    margin: np.ndarray
    negligible: float = 0.0

    @property
    def verdict(self) -> str:
        mean, half = interval(self.margin)
        small = abs(mean) + half < self.negligible
        if abs(mean) > half:
            decided = "reproduces" if mean > 0 else "DOES NOT REPRODUCE"
            return decided + f" (by less than {self.negligible:g})" * bool(small)
        return (
            f"A TIE (within {self.negligible:g})" if small else "NOT CONFIRMED (within the noise)"
        )

    def __str__(self) -> str:
        means = " against ".join("{:.4g} +- {:.2g}".format(*interval(part)) for part in self.shown)
        margin = "margin {:+.3g} +- {:.2g}".format(*interval(self.margin))
        return f"{self.text}\n    {self.measure}: {means}; {margin}\n    {self.verdict}"


def at_most(text: str, measure: str, values: np.ndarray, limit: float) -> Claim:
    return Claim(text, measure, [values], limit - values)
