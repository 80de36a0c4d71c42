"""Gathering transitions within each replica's budget."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from torchkrl.buffers import Growing
from torchkrl.envs import Environment, Transitions
from torchkrl.envs.base import Flags, HeldOut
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

    def collect(self, learner: Learner, interrupted: Callable[[], bool]) -> None:
        """Take the steps that `gather` will hand over. Until then, they are part of the state."""

    @abstractmethod
    def gather(self, learner: Learner) -> Transitions:
        """The data for one update."""

    def try_policy(self, learner: Learner, updates: int, interrupted: Callable[[], bool]) -> bool:
        """Run a trial if one is due, and say whether the policy is the best so far."""
        return False

    def held_out(self, device: torch.device) -> HeldOut | None:
        """Transitions to test a model on, if the settings allow evaluation."""
        return self.env.held_out(device) if self.settings.eval_episodes else None

    def prepare(self, learner: Learner) -> None:
        """Read and check any further input, before training starts."""

    def check_pace(self) -> None:
        """Refuse a budget of episodes that is bound to pass the learner's limit."""

    def warnings(self) -> list[str]:
        return []

    def close(self) -> None:
        """Release the environment."""


class Samples(Source):
    """Single steps of a simulator from uniform states. An episode counts as a horizon of them."""

    def gather(self, learner: Learner) -> Transitions:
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
