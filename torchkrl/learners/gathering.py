"""A learner's exploration, in the form of a controller."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from torchkrl.errors import InputError
from torchkrl.learners.base import Learner
from torchkrl.learners.excitation import Excitation
from torchkrl.learners.model_learner import ModelLearner
from torchkrl.learners.safety_filter import rows_of
from torchkrl.policies.controller import Chosen, Controller, Observations, State, Values


class Gathering(Controller):
    """A trial's actions while the aim is data: the user's own, gentle steps, or the learner's."""

    def __init__(self, learner: Learner, clock: int, own: Callable[[], Tensor] | None) -> None:
        super().__init__()
        self.clock, self.own, self.parts = clock, own, (learner,)  # A tuple is no submodule.
        self.greedy = learner.controller(0) if learner.feature_counts().any() else None
        self.steps: Excitation | None = None
        self.in_force: Tensor | None = None
        self.earlier = (
            rows_of(learner.data.replica(0)) if isinstance(learner, ModelLearner) else None
        )

    def initial_state(self, observations: Observations) -> State:
        """A policy starts again after lost readings, and the steps then see the gap."""
        self.steps = self.steps and replace(self.steps, age=0)
        return super().initial_state(observations)

    def forward(self, observations: Observations) -> Chosen:
        (learner,), seen, self.clock = self.parts, observations[0], self.clock + 1
        if self.greedy is not None:
            return learner.act(seen, self.clock)[None]
        if self.own is not None:
            return self.own()
        steps = self.steps or Excitation.at(learner.task, seen[0], self.in_force, self.earlier)
        self.steps = steps.after(learner.task, seen[0], learner.streams, self.clock)
        return self.steps.action[None, None]

    def applied(self, state: State, actions: Chosen) -> State:
        self.in_force = actions[0, 0]
        self.steps = self.steps and replace(self.steps, action=self.in_force)
        self.parts[0].applied(actions[0])
        return state

    def expected_next(self, observations: Observations, actions: Chosen, state: State) -> Any:
        greedy = self.greedy
        return greedy and greedy.expected_next(
            observations, actions, greedy.initial_state(observations)
        )

    def is_outside(self, observations: Observations) -> Tensor:
        return (self.greedy.is_outside if self.greedy else super().is_outside)(observations)

    def value(self, observations: Observations) -> Values:
        raise InputError("A trial that gathers data has no value. Ask `Rig.policy()`.")
