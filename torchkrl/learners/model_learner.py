"""What the learners of a GP model share: they keep every transition, and hand out the model."""

import importlib
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchkrl.effort import effort
from torchkrl.envs import Transitions
from torchkrl.envs.base import HeldOut
from torchkrl.errors import InputError, check_count
from torchkrl.learners.advice import unsettled
from torchkrl.learners.base import Learner
from torchkrl.learners.gp_report import Report, dropped_rows, summarise
from torchkrl.models.gp_dynamics import fit_dynamics
from torchkrl.models.learned import LearnedDynamics
from torchkrl.models.memory.assessment import FreeRunErrors, shortcomings
from torchkrl.models.memory.history import History
from torchkrl.models.memory.selection import Chosen
from torchkrl.models.model import Model
from torchkrl.models.observer import Observer
from torchkrl.models.outliers import without_outliers
from torchkrl.records import pack, unpack

# Memory: a dense matrix of this size squared is kept a few times over.
MOST_MODEL_POINTS = 3000
MOST_OBSERVED = 20
# More past rows are too alike to tell apart. `auto` finds longer dead times.
MOST_MEMORY = 20


def latest_steps(data: Transitions, now: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The observations and actions that led to `now`, enough of them for a filter to settle."""
    data = data.map(lambda column: column[-effort().warm_up_rows :])
    if not len(data.states) or (data.next_states[-1] != now).any():
        return []
    first = max([0, *((data.terminated | data.truncated).nonzero()[:, 0] + 1).tolist()])
    return list(zip(data.states[first:, None], data.actions[first:, None], strict=True))


@dataclass(eq=False, repr=False, kw_only=True)
class ModelLearner(Learner):
    """docs/configuration.md describes the settings."""

    most_transitions = 10_000
    most_continuous_actions = 4

    model_points: int = 500
    memory: int | str = 0

    def check(self) -> None:
        check_count("learner.model_points", self.model_points, 10, MOST_MODEL_POINTS)
        if self.memory != "auto":
            check_count("learner.memory, unless auto,", self.memory, 0, MOST_MEMORY)

    def build(self) -> None:
        seen, actions = self.task.observations, self.task.actions
        continuous = actions.size if actions.choices is None else 0
        if seen.size > MOST_OBSERVED or continuous > self.most_continuous_actions:
            raise InputError(
                f"{self.name} handles up to {MOST_OBSERVED} observed and "
                f"{self.most_continuous_actions} continuous action coordinates, and this task has "
                f"{seen.size} and {continuous}. Use fewer."
            )
        self.data = Transitions.empty(self.replicas, seen.size, actions.size, self.device)
        self.free_runs: list[FreeRunErrors | None] = [None] * self.replicas
        self.chosen: dict[int, Chosen] = {}  # What tests a model, until the run reports on it.

    def warm_up(self) -> None:
        importlib.import_module("torchkrl.gp.fitting")

    def make_room(self, rows: int) -> None:
        first = (
            self.data.rewards.shape[1] + rows - (self.most_log_rows or int(self.most_transitions))
        )
        self.data = self.data.map(lambda column: column[:, max(first, 0) :])

    def observer(self, rows: Transitions) -> Observer:
        return Observer.of(self.task, rows)

    def remember(self, transitions: Transitions) -> Iterator[tuple[int, Observer, Transitions]]:
        """Each replica that has new rows, with its observer and all its data as states."""
        data = self.data = Transitions.join([self.data, transitions])
        # After a resume on hardware, the new rows do not follow on from the old.
        data.truncated[:, :-1] |= (data.next_states[:, :-1] != data.states[:, 1:]).any(-1)
        for replica in transitions.valid.any(1).nonzero()[:, 0].tolist():
            rows, self.free_runs[replica] = without_outliers(data.replica(replica)), None
            observer = self.observer(rows)
            yield replica, observer, observer.transitions(rows)

    def identify(self, observer: Observer, data: Transitions) -> Chosen:
        """The model with memory that simulates these transitions best."""
        history, plain = History(self.task, observer.space, data), None
        history.check(self.memory)
        # With several readings, a model that is refitted on runs can afford few centres.
        if history.none.readings > 2 and not (self.task.disturbances or self.task.feedthrough):
            rows = data.map(lambda column: column[: int(self.most_transitions)])
            plain = fit_dynamics(history.none.encoding, rows, self.model_points, True)
        return history.identify(self.memory, self.model_points, plain)

    def free_run_report(self, replica: int, held: HeldOut | None) -> Report:
        """Of a model that `identify` gave. One that has its figures keeps them."""
        learned, rows = self.learned(replica), self.data.replica(replica)
        assert learned is not None
        (observer, model), errors = learned, self.free_runs[replica]
        if errors is None:
            history = History(
                self.task, observer.space, observer.transitions(without_outliers(rows))
            )
            chosen = self.chosen.pop(replica, None) or history.tested(model, search=True)
            apart = held and held.rest is None and observer.transitions(without_outliers(held.test))
            errors = self.free_runs[replica] = history.errors(chosen, apart or None)
        said = dropped_rows(rows) + shortcomings(errors, self.memory != 0, self.offline)
        return Report(errors.names, model.centres, None, {}, said, errors, model.memory())

    @abstractmethod
    def learned(self, replica: int) -> tuple[Observer, LearnedDynamics] | None:
        """The replica's dynamics, once it has any."""

    def model(self, replica: int) -> Model | None:
        if (learned := self.learned(replica)) is None:
            return None
        seen, errors = without_outliers(self.data.replica(replica)).visited, self.free_runs[replica]
        direct = [learned[1].input_names.index(name) for name in self.task.feedthrough]
        return Model(*learned, seen, 1.0 if errors is None else errors.widening, direct)

    def findings(self, held_out: Callable[[], HeldOut | None]) -> dict[str, Any]:
        held, trained = held_out(), filter(self.learned, range(self.replicas))
        return summarise({i: self.free_run_report(i, held) for i in trained}, self.replicas)

    def plant_findings(self, model: Model) -> tuple[list[dict[str, Any]], list[str]]:
        """The rows of the first replica's `describe`, and where its data leaves them in doubt."""
        found, said = model.description(), []
        if not self.needs_reward:
            said = unsettled(model, found, self.task, without_outliers(self.data.replica(0)))
        return model.pairs(found), said

    def warnings(self, findings: dict[str, Any]) -> list[str]:
        return findings.get("warnings", [])

    def get_extra_state(self) -> dict[str, Any]:
        return {"data": self.data._asdict(), "free_runs": pack(self.free_runs)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.data = Transitions(**state["data"])
        self.free_runs = unpack(state.get("free_runs", [None] * self.replicas))
