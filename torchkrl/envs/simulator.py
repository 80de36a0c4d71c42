"""Environments written as batched torch functions, which also serve as a learner's model."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from torchkrl.envs.base import Act, Environment, Flags, Instances, Measures, Step, Task
from torchkrl.spaces import Actions, Space, tensor
from torchkrl.streams import Streams

States = Float[Tensor, "*batch dim"]
Controls = Float[Tensor, "*batch action"]
Rewards = Float[Tensor, "*batch"]

# States given to a controller at once, so that its kernel matrices stay in the CPU's cache.
CPU_CHUNK = 1000
GPU_CHUNK = 200_000
EVALUATION_SEED = 12345


@dataclass(eq=False)
class Simulator(Environment):
    """Subclasses set the spaces, and give `move` and `reward` for batches that broadcast.

    Attributes:
        observations: the states, in a finite box.
        horizon: steps in an episode.
        discount: applied to the return that evaluation reports.
        symmetric: whether the optimal value is the same at s and -s.
    """

    observations: ClassVar[Space]
    actions: ClassVar[Actions]
    horizon: ClassVar[int] = 40
    discount: ClassVar[float] = 1.0
    symmetric: ClassVar[bool] = False

    @abstractmethod
    def move(self, states: States, actions: Controls) -> States:
        """The next states, without noise."""

    @abstractmethod
    def reward(self, states: States, actions: Controls, next_states: States) -> Rewards: ...

    def terminal(self, states: States) -> Bool[Tensor, "*batch"]:
        return torch.zeros_like(states[..., 0], dtype=torch.bool)

    @property
    def process_noise(self) -> Sequence[float] | None:
        """The standard deviation of Gaussian noise on each coordinate of the next state."""
        return None

    def evaluation_starts(
        self, episodes: int, device: torch.device
    ) -> Float[Tensor, "episode dim"]:
        streams = Streams.seeded(EVALUATION_SEED, episodes, device)
        return self.observations.spread(streams.uniform("start", 0, self.observations.size))

    def step(
        self, states: States, actions: Controls, normal: States | None = None
    ) -> tuple[States, Rewards, Bool[Tensor, "*batch"]]:
        """Next states, rewards and termination. `normal` draws the process noise, if any."""
        next_states = self.move(states, actions)
        if normal is not None:
            next_states = next_states + normal * tensor(self.process_noise, states.device)
        return next_states, self.reward(states, actions, next_states), self.terminal(next_states)

    def noise(self, streams: Streams, counter: Any, *shape: int) -> Tensor | None:
        if self.process_noise is None:
            return None
        return streams.normal("process", counter, *shape, self.observations.size)

    def task(self) -> Task:
        return Task(self.observations, self.actions, self)

    def task_from(self, observations: Space, actions: Actions) -> Task:
        return self.task()

    def open(self, streams: Streams) -> Instances:
        return SimulatorInstances(self, streams)

    def rollout(
        self, act: Act, starts: Float[Tensor, "replica episode dim"]
    ) -> Iterator[tuple[States, Rewards, Bool[Tensor, "replica episode"]]]:
        """For each step: the new states, the rewards, and which episodes go on."""
        replicas, episodes, _ = starts.shape
        streams = Streams.seeded(EVALUATION_SEED, episodes, starts.device)
        chunk = max((CPU_CHUNK if starts.is_cpu else GPU_CHUNK) // replicas, 1)
        states, alive = starts, torch.ones_like(starts[..., 0], dtype=torch.bool)
        for time in range(self.horizon):
            actions = torch.cat([act(part) for part in states.split(chunk, 1)], 1)
            moved, rewards, terminated = self.step(states, actions, self.noise(streams, time))
            states = torch.where(alive[..., None], moved, states)
            rewards, alive = rewards * alive, alive & ~terminated
            yield states, rewards, alive

    def evaluate(self, act: Act, replicas: int, episodes: int, device: torch.device) -> Measures:
        starts = self.evaluation_starts(episodes, device).expand(replicas, -1, -1)
        returns = starts.new_zeros(replicas)
        for time, (_, rewards, _) in enumerate(self.rollout(act, starts)):
            returns += self.discount**time * rewards.mean(1)
        return {"eval_return": returns}


class SimulatorInstances(Instances):
    """Episodes from uniform starts."""

    def __init__(self, simulator: Simulator, streams: Streams) -> None:
        self.simulator, self.streams = simulator, streams
        self.states = tensor(simulator.observations.low, streams.device).repeat(len(streams), 1)
        self.ages = torch.zeros(len(streams), dtype=torch.int64, device=streams.device)
        self.clock = 0

    def reset(self, which: Flags, episodes: Int[Tensor, "replica"]) -> Float[Tensor, "replica dim"]:
        space = self.simulator.observations
        starts = space.spread(self.streams.uniform("start", episodes.cpu().numpy(), space.size))
        self.states = torch.where(which[:, None], starts, self.states)
        self.ages = self.ages.masked_fill(which, 0)
        return self.states

    def step(self, which: Flags, actions: Float[Tensor, "replica action"]) -> Step:
        normal = self.simulator.noise(self.streams, self.clock)
        moved, rewards, terminated = self.simulator.step(self.states, actions, normal)
        self.states = torch.where(which[:, None], moved, self.states)
        self.ages = self.ages + which
        self.clock += 1
        return Step(self.states, rewards, terminated, self.ages >= self.simulator.horizon, which)

    def state(self) -> dict[str, Any]:
        return {"states": self.states, "ages": self.ages, "clock": self.clock}

    def restore(self, state: dict[str, Any], running: Flags) -> Flags:
        self.states, self.ages, self.clock = state["states"], state["ages"], state["clock"]
        return running
