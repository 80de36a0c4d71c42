"""A model on its own: system identification from a log."""

import dataclasses
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from jaxtyping import Int
from torch import Tensor

from torchkrl.envs import Environment, Log, Transitions
from torchkrl.errors import InputError
from torchkrl.learners.feedback import is_controller
from torchkrl.learners.model_learner import ModelLearner
from torchkrl.models.learned import LearnedDynamics
from torchkrl.models.memory.history import History
from torchkrl.models.memory.selection import Chosen
from torchkrl.models.observer import Observer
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

    @property
    def steps_per_update(self) -> int:
        return sys.maxsize

    def update(self, transitions: Transitions) -> None:
        for replica, observer, data in self.remember(transitions):
            self.chosen[replica] = self._with_feedthrough(observer, data)
            self.models[replica] = [observer, self.chosen[replica].model]

    def _with_feedthrough(self, observer: Observer, data: Transitions) -> Chosen:
        """Of the inputs that seem to act within their row, unless that is a controller's doing."""
        chosen, declared = self.identify(observer, data), self.task
        if not chosen.within_row:
            return chosen
        self._take_within_row([chosen.model.input_names[i] for i in chosen.within_row])
        if History(self.task, observer.space, data).can_test(self.memory):
            other = self.identify(observer, data)
            if not is_controller(other.model, data.states.mean(0), chosen.within_row):
                return other
        self.task = declared
        return chosen

    def _take_within_row(self, names: Sequence[str]) -> None:
        both = list(dict.fromkeys([*self.task.feedthrough, *names]))
        self.task = dataclasses.replace(self.task, feedthrough=both)

    def findings(self, held_out: Any) -> dict[str, Any]:
        return super().findings(held_out) | {"feedthrough": list(self.task.feedthrough)}

    def learned(self, replica: int) -> tuple[Observer, LearnedDynamics] | None:
        return self.models[replica] and tuple(self.models[replica])

    def controller(self, replica: int | None = None) -> Controller:
        raise InputError(
            "This run holds a model and no policy. Open it with torchkrl.load_model, or train "
            "learner=gp_mpc on the same log."
        )

    def feature_counts(self) -> Int[Tensor, "replica"]:
        counts = [each[1].centres if each else 0 for each in self.models]
        return torch.tensor(counts, device=self.device)

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {
            "models": pack(self.models),
            "feedthrough": list(self.task.feedthrough),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.models = unpack(state["models"])
        self._take_within_row(state.get("feedthrough", []))
