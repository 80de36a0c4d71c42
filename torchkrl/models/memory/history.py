"""From a task's transitions to a model with memory, and back to transitions between its states."""

from dataclasses import dataclass, replace
from functools import cached_property

from jaxtyping import Float
from torch import Tensor

from torchkrl.envs import Task, Transitions
from torchkrl.errors import InputError
from torchkrl.models.encoding import Encoding
from torchkrl.models.gp_dynamics import GPDynamics
from torchkrl.models.learned import LearnedDynamics
from torchkrl.models.memory import held_out, selection
from torchkrl.models.memory.assessment import FreeRunErrors, assess, widening_for
from torchkrl.models.memory.lags import Lags
from torchkrl.models.memory.narx import Narx
from torchkrl.models.memory.posterior import fit_at, with_posterior
from torchkrl.models.memory.series import Series, with_saturation
from torchkrl.models.memory.smoothing import estimated
from torchkrl.models.memory.structure import Structures, given_structure, structures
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
        return held_out.can_test(self._given(memory), self.series)

    def check(self, memory: int | str) -> None:
        if not self.can_test(memory):
            raise InputError(
                f"The {len(self.data.states)} transitions, in unbroken stretches of about "
                f"{self.series.typical_length} rows, are too few to fit and test a model with "
                f"learner.memory={memory}. Give more, or longer stretches."
            )

    def _structures(self, memory: int | str, curves: bool = True) -> Structures:
        rows = selection.searched_rows(self.series)
        if isinstance(memory, int):
            return given_structure(self.none, rows, memory)
        return structures(self.none, rows, self.feedthrough, curves)

    def identify(
        self, memory: int | str, centres: int, one_step: GPDynamics | None = None
    ) -> selection.Chosen:
        """With so many past rows, or with those that `auto` finds."""
        self.check(memory)
        return selection.choose(self._structures(memory), self.series, centres, one_step)

    def refit(self, model: LearnedDynamics) -> Narx:
        """With the structure and the prior of a model that `identify` gave."""
        assert isinstance(model, Narx)
        return selection.refit(model, self.series)

    def with_posterior(self, model: Narx) -> Narx:
        return with_posterior(model, self.series)

    def widening(self, model: Narx) -> Float[Tensor, "reading"]:
        """For a model's intervals, at the cost of one regression and with no new fit."""
        runs = held_out.runs_in(self.series)
        by_fold = fit_at(model, runs.series).weights_without()
        return widening_for(*runs.errors(model, by_fold, spread=True), model.sensor, runs)

    def tested(self, model: LearnedDynamics, search: bool) -> selection.Chosen:
        """Beside the likeliest linear law, or with no `search` and no memory beside one like it."""
        memory = "auto" if search or model.remembers else 0
        return selection.tested(model, self._structures(memory, curves=False), self.series)

    def errors(self, chosen: selection.Chosen, test: Transitions | None = None) -> FreeRunErrors:
        errors = assess(chosen, None if test is None else replace(self, data=test).series)
        scales = self._plain.encoding.space.scales(self.task.degrees, errors.model.device)
        return replace(errors, scales=scales)

    def in_states(self, model: LearnedDynamics) -> Transitions:
        """Between the model's own states, but for steps whose past readings are unknown."""
        series, lags = self.series, model.lags
        true = series._replace(readings=estimated(model, series).readings)
        states = lags.wrapped(lags.along(true)[0])
        rows = (series.left > 0).nonzero()[:, 0]
        effects = lags.effects(self.data.actions)
        data = self.data._replace(
            states=states[rows], actions=effects, next_states=states[rows + 1]
        )
        return data.rows(series.age[rows] >= lags.order)
