"""A model on its own: system identification from a log."""

import dataclasses
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from jaxtyping import Int
from torch import Tensor

from torchkrl.envs import Environment, Log, Transitions
from torchkrl.envs.base import HeldOut
from torchkrl.errors import InputError
from torchkrl.learners.gp_report import Report, dropped_rows, summarise
from torchkrl.learners.model_learner import ModelLearner
from torchkrl.models.gp_dynamics import fit_dynamics
from torchkrl.models.memory.assessment import FreeRunErrors, shortcomings
from torchkrl.models.memory.history import History
from torchkrl.models.memory.narx import Narx
from torchkrl.models.memory.selection import Chosen
from torchkrl.models.observer import Observer
from torchkrl.models.outliers import without_outliers
from torchkrl.policies import Controller
from torchkrl.records import pack, unpack


@dataclass(eq=False, repr=False, kw_only=True)
class Identification(ModelLearner):
    """A model of a log with its memory, and no policy."""

    name = "identify"
    default_settings: ClassVar[dict[str, Any]] = {"eval_every": 0}
    most_continuous_actions = 8
    most_log_rows = 200_000
    offline = True
    needs_reward = False
    takes_feedthrough = True

    model_points: int = 300
    memory: int | str = "auto"

    def accepted(self, env: Environment) -> Environment:
        if not isinstance(env, Log):
            raise InputError("identify needs a log: env=log, or torchkrl.Log(...) in Python.")
        # Levels would bind a policy. A model is of use between them too.
        return env if env.continuous is True else dataclasses.replace(env, continuous=True)

    def build(self) -> None:
        super().build()
        self.models: list[Any] = [None] * self.replicas  # Each an observer and its dynamics.
        self._chosen: dict[int, Chosen] = {}  # What tests a model, until the run reports on it.

    @property
    def steps_per_update(self) -> int:
        return sys.maxsize

    def identify(self, observer: Observer, data: Transitions) -> Chosen:
        history, plain = History(self.task, observer.space, data), None
        history.check(self.memory)
        # With several readings, a model that is refitted on runs can afford few centres.
        if history.none.readings > 2 and not (self.task.disturbances or self.task.feedthrough):
            rows = data.rows(
                torch.arange(len(data.states), device=self.device) < self.most_transitions
            )
            plain = fit_dynamics(history.none.encoding, rows, self.model_points, True)
        return history.identify(self.memory, self.model_points, plain)

    def adopt(self, replica: int, observer: Observer, chosen: Chosen) -> None:
        self._chosen[replica], self.models[replica] = chosen, [observer, chosen.model]

    def update(self, transitions: Transitions) -> None:
        for replica, observer, data in self.remember(transitions):
            self.adopt(replica, observer, self.identify(observer, data))

    def learned(self, replica: int) -> tuple[Observer, Narx] | None:
        return self.models[replica] and tuple(self.models[replica])

    def controller(self, replica: int | None = None) -> Controller:
        raise InputError(
            "This run holds a model and no policy. Open it with torchkrl.load_model, or train "
            "learner=gp_mpc on the same log."
        )

    def feature_counts(self) -> Int[Tensor, "replica"]:
        counts = [len(each[1].gp.inputs) if each else 0 for each in self.models]
        return torch.tensor(counts, device=self.device)

    def free_run_errors(self, replica: int, held: HeldOut | None) -> FreeRunErrors:
        (observer, model), rows = self.models[replica], self.data.replica(replica)
        history = History(self.task, observer.space, observer.transitions(without_outliers(rows)))
        chosen = self._chosen.pop(replica, None) or history.tested(model, search=True)
        apart = held and held.rest is None and observer.transitions(without_outliers(held.test))
        return history.errors(chosen, apart or None)

    def report(self, replica: int, held: HeldOut | None) -> Report:
        model, rows = self.models[replica][1], self.data.replica(replica)
        errors = self.free_runs[replica] = self.free_run_errors(replica, held)
        said = dropped_rows(rows) + shortcomings(errors, self.memory != 0, self.offline)
        return Report(errors.names, len(model.gp.inputs), None, {}, said, errors, model.lags)

    def findings(self, held_out: Callable[[], HeldOut | None]) -> dict[str, Any]:
        held, trained = held_out(), [i for i, each in enumerate(self.models) if each]
        return summarise(
            {replica: self.report(replica, held) for replica in trained}, self.replicas
        )

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"models": pack(self.models)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.models = unpack(state["models"])
