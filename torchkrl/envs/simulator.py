"""Environments written as batched torch functions, which also serve as a learner's model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from torchkrl.dynamics import Controls, Dynamics, Numbers, Prediction, States, Trajectory, rollout
from torchkrl.envs.base import (
    Act,
    Environment,
    Flags,
    HeldOut,
    Instances,
    Measures,
    Step,
    Task,
    stepper,
)
from torchkrl.envs.rewards import StateReward
from torchkrl.envs.transitions import Transitions
from torchkrl.errors import InputError
from torchkrl.spaces import Actions, Space, tensor
from torchkrl.streams import Streams

# States given to a controller at once, so that its kernel matrices stay in the CPU's cache.
CPU_CHUNK = 1000
GPU_CHUNK = 200_000
EVALUATION_SEED = 12345
HELD_OUT, HELD_OUT_SEED = 1000, 2**63  # Past the seeds that a run accepts.


class Rollout(NamedTuple):
    """The evaluation episodes, after each step."""

    states: Float[Tensor, "step replica episode dim"]
    rewards: Float[Tensor, "step replica episode"]
    alive: Bool[Tensor, "step replica episode"]


@runtime_checkable
class Follower(Protocol):
    """A policy that can take many steps in one call, in some simulators that never terminate."""

    def follows(self, simulator: "Simulator") -> bool: ...

    def follow(self, starts: States, steps: int, noise: Tensor | None) -> Trajectory: ...


@dataclass(eq=False)
class Simulator(Environment, Dynamics):
    """A plant's equations in torch. Subclasses give the spaces, and `move` and `reward` on batches.

    Attributes:
        observations: the states, in a finite box.
        horizon: steps in an episode.
        discount: applied to the return that evaluation reports.
        symmetric: whether the optimal value is the same at s and -s.
        fenced: whether leaving the box ends the episode, with no reward.
        state_reward: the reward as a closed form in the next state, in place of `reward`.
    """

    observations: ClassVar[Space]
    actions: ClassVar[Actions]
    horizon: ClassVar[int] = 40
    discount: ClassVar[float] = 1.0
    symmetric: ClassVar[bool] = False
    fenced: ClassVar[bool] = False
    state_reward: ClassVar[StateReward | None] = None

    def spaces(self) -> tuple[Space, Actions]:
        return self.observations, self.actions

    def predict(self, states: States, actions: Controls, epistemic: bool = True) -> Prediction:
        exact, noise = super().predict(states, actions), self.process_noise or 0.0
        return exact._replace(variance=exact.variance + tensor(noise, states.device).square())

    def reward(self, states: States, actions: Controls, next_states: States) -> Numbers:
        if self.state_reward is None:
            raise InputError(f"{self.name} needs a `reward` method or a `state_reward`.")
        rewards = self.state_reward(next_states)
        return rewards.masked_fill(self.terminal(next_states), 0.0) if self.fenced else rewards

    def terminal(self, states: States) -> Bool[Tensor, "*batch"]:
        if not self.fenced:
            return torch.zeros_like(states[..., 0], dtype=torch.bool)
        low, high = self.observations.bounds(states.device)
        return ((states < low) | (states > high)).any(-1)

    @property
    def process_noise(self) -> Sequence[float] | None:
        """The standard deviation of Gaussian noise on each coordinate of the next state."""
        return None

    def spread_starts(self, uniform: States) -> States:
        """Where episodes start, given uniform points of the unit cube."""
        return self.observations.spread(uniform)

    def evaluation_starts(
        self, episodes: int, device: torch.device
    ) -> Float[Tensor, "episode dim"]:
        streams = Streams.seeded(EVALUATION_SEED, episodes, device)
        return self.spread_starts(streams.uniform("start", 0, self.observations.size))

    def step(
        self, states: States, actions: Controls, normal: States | None = None
    ) -> tuple[States, Numbers, Bool[Tensor, "*batch"]]:
        """Next states, rewards and termination. `normal` draws the process noise, if any."""
        next_states = self.move(states, actions)
        if normal is not None:
            next_states = next_states + normal * tensor(self.process_noise, states.device)
        return next_states, self.reward(states, actions, next_states), self.terminal(next_states)

    def draw_noise(
        self, streams: Streams, counter: int, *shape: int, skip: int = 0
    ) -> Tensor | None:
        if self.process_noise is None:
            return None
        return streams.normal("process", counter, *shape, self.observations.size, skip=skip)

    def noise_over(self, streams: Streams, times: range) -> Float[Tensor, "step stream dim"] | None:
        """The process noise of these steps."""
        if self.process_noise is None:
            return None
        normals = [streams.normal("process", time, self.observations.size) for time in times]
        return torch.stack(normals) * tensor(self.process_noise, streams.device)

    def sample(self, streams: Streams, count: int, first: int = 0) -> Transitions:
        """Single steps from uniform states and actions: `count` of a list, from `first`."""
        states, actions = (
            space.spread(streams.uniform(purpose, 0, count, space.size, skip=first))
            for purpose, space in (("state", self.observations), ("action", self.actions))
        )
        normal = self.draw_noise(streams, 0, count, skip=first)
        next_states, rewards, terminated = self.step(states, actions, normal)
        always = torch.ones_like(terminated)
        return Transitions(states, actions, rewards, next_states, terminated, always, always)

    def held_out(self, device: torch.device) -> HeldOut:
        return HeldOut(self.sample(Streams.seeded(HELD_OUT_SEED, 1, device), HELD_OUT).replica(0))

    def task(self) -> Task:
        return Task(self.observations, self.actions, self, self.state_reward)

    def time_limit(self) -> int:
        return self.horizon

    def task_from(self, observations: Space, actions: Actions) -> Task:
        return self.task()

    def open(self, streams: Streams) -> Instances:
        return SimulatorInstances(self, streams)

    def rollout(self, act: Act, replicas: int, episodes: int, device: torch.device) -> Rollout:
        """The evaluation episodes. An episode that has ended keeps its state and earns nothing."""
        starts = self.evaluation_starts(episodes, device).expand(replicas, -1, -1)
        streams = Streams.seeded(EVALUATION_SEED, starts.shape[1], device)
        if isinstance(act, Follower) and act.follows(self):
            noise = self.noise_over(streams, range(self.horizon))
            path = act.follow(starts, self.horizon, None if noise is None else noise[:, None])
        else:
            path = self._step_through(act, starts, streams)
        states, alive = path.states[1:], ~self.terminal(path.states[1:])
        rewards = self.reward(path.states[:-1], path.actions, states)
        return Rollout(states, torch.cat([rewards[:1], rewards[1:] * alive[:-1]]), alive)

    def _step_through(self, act: Act, starts: States, streams: Streams) -> Trajectory:
        chunk = max((CPU_CHUNK if starts.is_cpu else GPU_CHUNK) // len(starts), 1)
        steppers = [stepper(act) for _ in starts.split(chunk, 1)]

        def policy(states: States, time: int) -> Controls:
            parts = zip(steppers, states.split(chunk, 1), strict=True)
            return torch.cat([step(part) for step, part in parts], 1)

        def adjust(states: States, moved: States, time: int) -> States:
            if (normal := self.draw_noise(streams, time)) is not None:
                moved = moved + normal * tensor(self.process_noise, starts.device)
            return states.where(self.terminal(states)[..., None], moved) if time else moved

        return rollout(self.move, policy, starts, self.horizon, adjust)

    def mean_return(self, rewards: Float[Tensor, "step replica episode"]) -> Tensor:
        times = torch.arange(len(rewards), dtype=rewards.dtype, device=rewards.device)
        return self.discount**times @ rewards.mean(-1)

    def evaluate(self, act: Act, replicas: int, episodes: int, device: torch.device) -> Measures:
        rewards = self.rollout(act, replicas, episodes, device).rewards
        return {"eval_return": self.mean_return(rewards)}


class SimulatorInstances(Instances):
    """Episodes from uniform starts."""

    def __init__(self, simulator: Simulator, streams: Streams) -> None:
        self.simulator, self.streams = simulator, streams
        self.states = tensor(simulator.observations.low, streams.device).repeat(len(streams), 1)
        self.ages = torch.zeros(len(streams), dtype=torch.int64, device=streams.device)
        self.clock = 0

    def reset(self, which: Flags, episodes: Int[Tensor, "replica"]) -> Float[Tensor, "replica dim"]:
        size = self.simulator.observations.size
        starts = self.simulator.spread_starts(
            self.streams.uniform("start", episodes.cpu().numpy(), size)
        )
        self.states = torch.where(which[:, None], starts, self.states)
        self.ages = self.ages.masked_fill(which, 0)
        return self.states

    def step(self, which: Flags, actions: Float[Tensor, "replica action"]) -> Step:
        normal = self.simulator.draw_noise(self.streams, self.clock)
        moved, rewards, terminated = self.simulator.step(self.states, actions, normal)
        self.states = torch.where(which[:, None], moved, self.states)
        self.ages = self.ages + which
        self.clock += 1
        return Step(self.states, rewards, terminated, self.ages >= self.simulator.horizon, which)

    def follow(self, which: Flags, policy: Follower, steps: int) -> Transitions:
        """So many calls of `step`, of which only the last may end an episode."""
        simulator, taken = self.simulator, which[:, None].repeat(1, steps)
        noise = simulator.noise_over(self.streams, range(self.clock, self.clock + steps))
        path = policy.follow(
            self.states[:, None], steps, None if noise is None else noise[:, :, None]
        )
        states, actions = (part[:, :, 0].transpose(0, 1) for part in path)
        states = states.where(which[:, None, None], states[:, :1])
        now, later = states[:, :-1].contiguous(), states[:, 1:].contiguous()
        truncated = self.ages[:, None] + taken.cumsum(1) >= simulator.horizon
        self.states, self.ages = states[:, -1].clone(), self.ages + steps * which
        self.clock += steps
        rewards, ended = simulator.reward(now, actions, later), torch.zeros_like(taken)
        return Transitions(now, actions, rewards, later, ended, truncated, taken)

    def state(self) -> dict[str, Any]:
        return {"states": self.states, "ages": self.ages, "clock": self.clock}

    def restore(self, state: dict[str, Any], running: Flags) -> Flags:
        self.states, self.ages, self.clock = state["states"], state["ages"], state["clock"]
        return running
