"""The actuators' curves that make linear laws likeliest, under a prior that they bend gradually."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from torchkrl.effort import effort
from torchkrl.models.memory.curve import SEGMENTS, Curve
from torchkrl.models.memory.equations import Equations
from torchkrl.models.memory.likelihood import Array, solved
from torchkrl.models.memory.search import Found

# The prior deviations of a curve's log slope: from one segment to the next, and in all.
BEND, LOG_SLOPE = 0.4, 1.5
MOST_STEPS, NUDGE = 8, 1e-4
# With fewer levels than this, an action shows no curve.
FEWEST_LEVELS = 4


def may_be_curved(equations: Equations) -> bool:
    actions = equations.widest.encoding.actions
    levels = [len(column.unique()) for column in equations.series.inputs.T[: actions.size]]
    few = actions.size <= effort().most_curves
    return few and actions.choices is None and min(levels) >= FEWEST_LEVELS


class Curved:
    """The laws behind the curves with these log slopes. `cost` is the curves' part of the score."""

    def __init__(self, straight: Equations, laws: Sequence[Found], logs: Array) -> None:
        self.straight, self.logs, widest = straight, logs, straight.widest
        curved = replace(widest, curve=self._curve(logs))
        self.equations = Equations(curved, straight.series, straight.used, straight.prompt)
        self.laws = [self.equations.search(k).again(each) for k, each in enumerate(laws)]
        bends = np.diff(np.eye(SEGMENTS), axis=0) / BEND
        each = bends.T @ bends + np.eye(SEGMENTS) / LOG_SLOPE**2
        self.prior = np.kron(np.eye(len(logs) // SEGMENTS), each)
        self.score = sum(each.score for each in self.laws) + logs @ self.prior @ logs

    def _curve(self, logs: Array) -> Curve:
        low, high = self.straight.widest.encoding.actions.bounds(self.straight.used.device)
        return Curve.of(low, high, low.new_tensor(logs).view(len(low), -1))

    def normal_equations(self) -> tuple[Array, Array]:
        """For the log slopes, where each law follows them."""
        equations, widest = self.equations, self.equations.widest
        actions, count = equations.series.inputs[:, : widest.actions], len(widest.dead_times)
        nudged = [self._curve(self.logs + NUDGE * unit)(actions) for unit in np.eye(len(self.logs))]
        moved = (
            ((torch.stack(nudged, 2) - widest.effects(actions)[..., None]) / NUDGE).cpu().numpy()
        )
        rows = equations.used.nonzero()[:, 0]
        gram, pull = self.prior.copy(), -self.prior @ self.logs
        for reading, found in enumerate(self.laws):
            law, changes = found.law, np.zeros((len(rows), len(self.logs)))
            for column, slope in equations.slopes(reading, found).items():
                lag, which = divmod(column - equations.first_tap, count)
                if lag >= 0 and which < widest.actions:
                    changes += slope * moved[equations.series.earlier(rows, lag).cpu(), which]
            white, unit = law.unexplained(changes), law.unit
            gram, pull = gram + white.T @ white / unit, pull + white.T @ law.innovations / unit
        return gram, pull

    @property
    def cost(self) -> float:
        volumes = (np.linalg.slogdet(each)[1] for each in (self.normal_equations()[0], self.prior))
        return float(self.logs @ self.prior @ self.logs + next(volumes) - next(volumes))

    def fitted(self) -> "Curved":
        best, length = self, 1.0
        for _ in range(MOST_STEPS):
            gram, pull = best.normal_equations()
            step = solved(gram, pull)
            if length * step @ pull < 0.5:
                break
            tried = Curved(
                best.straight, best.laws, best.logs + length * step / max(abs(step).max(), 1)
            )
            best, length = (tried, 1.0) if tried.score < best.score else (best, length / 3)
        return best
