"""Gathering transitions within each replica's budget."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from torchkrl.buffers import Growing
from torchkrl.envs import Environment, Instances, Transitions
from torchkrl.envs.base import Flags
from torchkrl.learners import Learner
from torchkrl.training.settings import Settings


class Source(Growing, ABC):
    """Counts what each replica has used."""

    transitions: Int[Tensor, "replica"]
    episodes: Int[Tensor, "replica"]
    return_sums: Float[Tensor, "replica"]  # Over all finished episodes.

    def __init__(self, env: Environment, learner: Learner, settings: Settings) -> None:
        super().__init__()
        self.env, self.settings = env, settings
        self.task, self.streams = learner.task, learner.streams
        counts = torch.zeros(learner.replicas, dtype=torch.int64, device=learner.device)
        self.keep(transitions=counts, episodes=counts.clone(), return_sums=counts.double())

    def spent(self) -> tuple[Int[Tensor, "replica"], int, str]:
        """The count that the budget limits, the limit, and its unit."""
        if self.settings.transitions is not None:
            return self.transitions, self.settings.transitions, "transition"
        assert self.settings.episodes is not None
        return self.episodes, self.settings.episodes, "episode"

    def within_budget(self) -> Flags:
        used, limit, _ = self.spent()
        return used < limit

    def finished(self) -> bool:
        return not self.within_budget().any()

    @abstractmethod
    def gather(self, learner: Learner, interrupted: Callable[[], bool]) -> Transitions | None:
        """The data for one update, or None if `interrupted` first."""

    def close(self) -> None:
        """Release the environment."""


class Rollouts(Source):
    """The learner acts. Steps that no update has seen yet are part of the state."""

    observations: Float[Tensor, "replica dim"]
    running: Flags
    ages: Int[Tensor, "replica"]
    returns: Float[Tensor, "replica"]

    def __init__(self, env: Environment, learner: Learner, settings: Settings) -> None:
        super().__init__(env, learner, settings)
        self.keep(
            observations=self.return_sums.new_zeros(len(self.streams), self.task.observations.size),
            running=self.episodes.bool(),
            ages=self.episodes.clone(),
            returns=self.return_sums.clone(),
        )
        self.clock = 0
        self.pending: list[Transitions] = []
        self._instances: Instances | None = None
        self._stored_instances: dict[str, Any] | None = None

    def finished(self) -> bool:
        return not self.pending and super().finished()

    def _opened(self) -> Instances:
        if self._instances is None:
            instances = self.env.open(self.streams)
            if self._stored_instances is not None:
                self.running = instances.restore(self._stored_instances, self.running)
                if self.pending:
                    last = self.pending[-1]
                    cut = last.truncated | ~self.running[:, None]
                    self.pending[-1] = last._replace(truncated=cut)
            self._instances = instances
        return self._instances

    def gather(self, learner: Learner, interrupted: Callable[[], bool]) -> Transitions | None:
        instances = self._opened()
        while len(self.pending) < learner.steps_per_update:
            if interrupted():
                return None
            active = self.within_budget()
            if not active.any():
                break
            with torch.inference_mode():  # A third less overhead on each small operation.
                self._step(instances, learner, active)
        gathered, self.pending = Transitions.join(self.pending), []
        return gathered

    def _step(self, instances: Instances, learner: Learner, active: Flags) -> None:
        starting = active & ~self.running
        if starting.any():
            self.observations = instances.reset(starting, self.episodes)
            self.ages.masked_fill_(starting, 0)
            self.returns.masked_fill_(starting, 0.0)
            self.running.logical_or_(starting)
        actions = learner.act(self.observations, self.clock)
        step = instances.step(active, actions)
        self.clock += 1
        self.transitions.add_(step.taken)
        self.ages.add_(step.taken)
        self.returns.addcmul_(step.rewards, step.taken)
        truncated = step.truncated
        if self.settings.max_episode_steps is not None:
            truncated = truncated | (self.ages >= self.settings.max_episode_steps)
        row = (self.observations, actions, step.rewards, step.observations, step.terminated)
        self.pending.append(Transitions(*(part[:, None] for part in (*row, truncated, step.taken))))
        ended = (step.terminated | truncated) & step.taken
        self.episodes.add_(ended)
        self.return_sums.addcmul_(self.returns, ended)
        self.running.masked_fill_(ended, False)
        self.observations = step.observations
        if step.failure is not None:
            raise step.failure

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "clock": self.clock,
            "pending": [step._asdict() for step in self.pending],
            "instances": self._instances.state() if self._instances else self._stored_instances,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.clock, self._stored_instances = state["clock"], state["instances"]
        self.pending = [Transitions(**step) for step in state["pending"]]

    def close(self) -> None:
        if self._instances is not None:
            self._stored_instances = self._instances.state()
            self._instances.close()
            self._instances = None


class Samples(Source):
    """Single steps of a simulator from uniform states. An episode counts as a horizon of them."""

    def gather(self, learner: Learner, interrupted: Callable[[], bool]) -> Transitions:
        model = self.task.model
        assert model is not None
        _, limit, unit = self.spent()
        used = int(self.transitions[0])
        count = min(
            learner.steps_per_update, limit * (model.horizon if unit == "episode" else 1) - used
        )
        self.transitions += count
        self.episodes = self.transitions // model.horizon
        return model.sample(self.streams, count, first=used)
