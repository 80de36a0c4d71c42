"""A series as one linear equation for each reading, and the laws found for them as one `Lags`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool
from torch import Tensor

from torchkrl.models.memory.lags import Lags
from torchkrl.models.memory.likelihood import Equation
from torchkrl.models.memory.narx import Narx
from torchkrl.models.memory.noise import NEGLIGIBLE, Noise, steps_left
from torchkrl.models.memory.priors import linear_prior
from torchkrl.models.memory.search import Found, Search, Source
from torchkrl.models.memory.series import Series
from torchkrl.models.memory.smoothing import steps_used
from torchkrl.spaces import embedded_dims

# The first rows have an unknown past, and are left out. But where they hold this share of an
# input's moves, as in a single step test, the inputs are taken to have been at rest before.
EARLY_MOVES = 0.5


class Equations:
    """Of the `used` steps. A law may take any regressor of `widest`, which has no dead time.

    The inputs in `prompt` are known to have none.
    """

    def __init__(
        self, widest: Lags, series: Series, used: Bool[Tensor, "row"], prompt: Sequence[int] = ()
    ) -> None:
        self.widest, self.series, self.used, self.prompt = widest, series, used, prompt
        regressors = widest.regressors(*widest.along(series))[used]
        self.mean = regressors.mean(0).cpu().numpy()
        self.scale = widest.encoding.scale(regressors).cpu().numpy()
        standardised = (regressors.cpu().numpy() - self.mean) / self.scale
        self.known = np.asfortranarray(np.c_[np.ones(len(regressors)), standardised])
        self.levels = embedded_dims(widest.readings, widest.encoding.space.angles)
        self.first_tap = widest.embedded

    @cached_property
    def groups(self) -> list[list[int]]:
        """Of the inputs. The columns of one numbered action share their dead time."""
        shared = self.widest.actions if self.widest.encoding.one_hot else 1
        return [list(range(shared)), *([i] for i in range(shared, len(self.widest.dead_times)))]

    def _own(self, reading: int) -> list[list[int]]:
        """The regressors that hold its level, and then each of its past changes."""
        level = [column for column, dim in enumerate(self.levels) if dim == reading]
        changes = range(len(self.levels) + reading, self.first_tap, self.widest.readings)
        return [level, *([column] for column in changes)]

    def is_angle(self, reading: int) -> bool:
        return reading in self.widest.encoding.space.angles

    def _sources(self, reading: int) -> list[Source]:
        """The inputs, and then the other readings. An angle may see its own cosine and sine."""
        widest, count = self.widest, len(self.widest.dead_times)
        sources = [
            Source(
                [
                    [1 + self.first_tap + lag * count + i for i in group]
                    for lag in range(widest.taps)
                ],
                0 if group[0] in self.prompt else widest.taps,
                1,
            )
            for group in self.groups
        ]
        for other in range(widest.readings):
            rows = self._own(other)[: self.is_angle(other) if other == reading else None]
            sources += [Source([[1 + column for column in row] for row in rows], 0, 0)] * bool(rows)
        return sources

    def equation(self, reading: int) -> Equation:
        rows = self.used.nonzero()[:, 0].cpu().numpy()
        column = self.series.readings[:, reading].cpu().numpy()
        lagged = column[rows[:, None] + 1 - np.arange(self.widest.order + 2)] - column[rows].mean()
        floor = NEGLIGIBLE**2 * np.var(lagged[:, 0] - lagged[:, 1]) + 1e-100
        return Equation(lagged, self.known, steps_left(self.used), float(floor))

    def search(self, reading: int, as_runs: bool = False) -> Search:
        equation = replace(self.equation(reading), as_runs=as_runs)
        return Search(equation, self._sources(reading), self.is_angle(reading))

    def slopes(self, reading: int, found: Found) -> dict[int, float]:
        """By each regressor of `widest` that the law sees."""
        law = found.law
        own = [row[0] for row in self._own(reading)[law.shape.integrates : law.shape.order + 1]]
        others = np.array(law.shape.columns[1:], int) - 1
        weights = law.weights[1:] / self.scale[others]
        return dict(zip([*own, *others.tolist()], [*law.slopes, *weights], strict=True))

    def lags(self, laws: Sequence[Found]) -> Lags:
        """The least that holds these laws."""
        widest, count = self.widest, len(self.widest.dead_times)
        seen = [sorted(self.slopes(*each)) for each in enumerate(laws)]
        states = [[column for column in own if column < self.first_tap] for own in seen]
        taps = [
            [column - self.first_tap for column in own if column >= self.first_tap] for own in seen
        ]
        last = max((column for own in states for column in own), default=0)
        return replace(
            widest,
            order=max((last - len(self.levels)) // widest.readings + 1, 0),
            taps=max(span.rows for each in laws for span in each.spans[: len(self.groups)]),
            dead_times=[
                min(entry for own in taps for entry in own if entry % count == i) // count
                for i in range(count)
            ],
            seen_states=states,
            seen_taps=taps,
        )

    def model(self, laws: Sequence[Found]) -> Narx:
        """With exactly these laws, and their noises."""
        lags = self.lags(laws)
        gp = linear_prior(lags, self.series, self.used)
        columns = [*range(lags.embedded), *(self.first_tap + entry for entry in lags.tapped)]
        slopes = np.zeros((len(laws), len(self.mean)))
        at_mean = np.zeros(len(laws))
        for reading, found in enumerate(laws):
            own = self.slopes(reading, found)
            slopes[reading, list(own)], at_mean[reading] = list(own.values()), found.law.at_mean
        centres = gp.inputs * gp.input_scale
        changes = centres.new_tensor(at_mean) + centres @ centres.new_tensor(slopes[:, columns]).T
        gp = replace(gp, targets=gp.standardised(centres, changes)[1])
        return Narx(lags, gp, *Noise.of([each.law for each in laws], centres.device))

    @classmethod
    def up_to(
        cls, none: Lags, series: Series, order: int, rows: int, prompt: Sequence[int] = ()
    ) -> "Equations":
        """For laws of at most this order, which see the inputs of at most so many past rows."""
        widest = replace(none, order=order, taps=rows + 1)
        moves = series.inputs.diff(dim=0).square() * (series.left[:-1, None] > 1)
        early = (moves[series.age[:-1] < rows].sum(0) > EARLY_MOVES * moves.sum(0)).any()
        used = steps_used(replace(widest, taps=1) if early else widest, series)
        return cls(widest, series, used, prompt)
