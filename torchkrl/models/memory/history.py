"""From a task's transitions to a model with memory, and back to transitions between its states."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from jaxtyping import Float
from torch import Tensor

from torchkrl.envs import Task, Transitions
from torchkrl.errors import InputError
from torchkrl.models.encoding import Encoding
from torchkrl.models.gp_dynamics import GPDynamics
from torchkrl.models.learned import LearnedDynamics
from torchkrl.models.memory import selection
from torchkrl.models.memory.assessment import FreeRunErrors, assess, widening_for
from torchkrl.models.memory.lags import Lags
from torchkrl.models.memory.narx import Narx
from torchkrl.models.memory.posterior import fit_at, with_posterior
from torchkrl.models.memory.series import Series, with_saturation
from torchkrl.models.memory.smoothing import smoothed
from torchkrl.models.memory.structure import structures
from torchkrl.spaces import Space


@dataclass(frozen=True)
class History:
    """One replica's transitions between the points of `space`, as a problem of identification."""

    task: Task
    space: Space
    data: Transitions

    @cached_property
    def _plain(self) -> Lags:
        space, size = self.space, self.space.size - self.task.disturbances
        readings = Space(space.names[:size], space.low[:size], space.high[:size], space.angles)
        return Lags.none(Encoding(readings, self.task.actions), space.names[size:])

    @cached_property
    def feedthrough(self) -> list[int]:
        return [self._plain.input_names.index(name) for name in self.task.feedthrough]

    @cached_property
    def series(self) -> Series:
        return Series.of(self._plain.encoding, self.data, self.feedthrough)

    @cached_property
    def none(self) -> Lags:
        """The structure with no memory."""
        encoding = self._plain.encoding
        bounded = replace(encoding, space=with_saturation(encoding.space, self.series))
        return replace(self._plain, encoding=bounded)

    def _given(self, memory: int | str) -> Lags:
        rows = memory if isinstance(memory, int) else 0
        return replace(self.none, order=rows, taps=rows + 1)

    def can_test(self, memory: int | str = 0) -> bool:
        return selection.can_test(self._given(memory), self.series)

    def check(self, memory: int | str) -> None:
        if not self.can_test(memory):
            raise InputError(
                f"The {len(self.data.states)} transitions, in unbroken stretches of about "
                f"{self.series.typical_length} rows, are too few to fit and test a model with "
                f"learner.memory={memory}. Give more, or longer stretches."
            )

    def _searched(self, series: Series, thorough: bool = True) -> Iterable[Lags]:
        return structures(self.none, series, self.feedthrough, thorough)

    def identify(
        self, memory: int | str, centres: int, one_step: GPDynamics | None = None
    ) -> selection.Chosen:
        """With so many past rows, or with those that `auto` finds."""
        self.check(memory)
        tried = self._searched if memory == "auto" else lambda _: [self._given(memory)]
        return selection.choose(tried, self.series, centres, one_step)

    def refit(self, model: LearnedDynamics) -> Narx:
        """With the structure and the prior of a model that `identify` gave."""
        assert isinstance(model, Narx)
        return self.with_posterior(selection.as_model(selection.refit(model, self.series)))

    def with_posterior(self, model: Narx) -> Narx:
        return with_posterior(model, self.series)

    def widening(self, model: Narx) -> Float[Tensor, "reading"]:
        """For a model's intervals, at the cost of one regression and with no new fit."""
        runs = selection.runs_in(self.series)
        by_fold = fit_at(model, runs.series).weights_without(selection.FOLDS)
        return widening_for(*runs.errors(model, by_fold, spread=True), model.sensor, runs)

    def tested(self, model: LearnedDynamics, search: bool) -> selection.Chosen:
        """Beside a linear law of the same structure, or of the best that a `search` finds."""
        rivals = (
            partial(self._searched, thorough=False)
            if search
            else lambda _: [replace(model.lags, curve=None)]
        )
        return selection.tested(model, self.series, rivals)

    def errors(self, chosen: selection.Chosen, test: Transitions | None = None) -> FreeRunErrors:
        errors = assess(chosen, None if test is None else replace(self, data=test).series)
        scales = self._plain.encoding.space.scales(self.task.degrees, errors.model.device)
        return replace(errors, scales=scales)

    def in_states(self, model: LearnedDynamics) -> Transitions:
        """Between the model's own states, but for steps whose past readings are unknown."""
        series, lags = self.series, model.lags
        states = lags.wrapped(lags.along(smoothed(model, series))[0])
        rows = (series.left > 0).nonzero()[:, 0]
        effects = lags.effects(self.data.actions)
        data = self.data._replace(
            states=states[rows], actions=effects, next_states=states[rows + 1]
        )
        return data.rows(series.age[rows] >= lags.order)
