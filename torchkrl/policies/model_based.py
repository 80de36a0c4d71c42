"""The controller of the GP learners."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from torchkrl.models.observer import Observer
from torchkrl.planners.base import Planner
from torchkrl.policies.controller import Chosen, Controller, Observations, State, Values
from torchkrl.records import record


@record("agent")
class Agent:
    """One replica's controller: an observer, and a planner on its states."""

    observer: Observer
    planner: Planner


class ModelBased(Controller):
    """An agent for each replica. One that has seen no data yet takes the `idle` action."""

    def __init__(self, agents: Sequence[Agent | None], idle: Float[Tensor, "... action"]) -> None:
        super().__init__()
        self.agents, self.idle = agents, idle

    def _each(
        self, observations: Observations, answer: Callable[[Planner, Tensor], Tensor], idle: Tensor
    ) -> list[Tensor]:
        return [
            answer(agent.planner, agent.observer.states(seen)) if agent else otherwise
            for agent, seen, otherwise in zip(self.agents, observations, idle, strict=True)
        ]

    def initial_state(self, observations: Observations) -> State:
        """Replicas may need states of different sizes, so each is padded to the largest."""
        each = self._each(observations, lambda p, s: p.initial_state(s), observations[..., :0])
        size = max(state.shape[1] for state in each)
        return torch.stack([pad(state, (0, size - state.shape[1])) for state in each])

    def advance(self, observations: Observations, state: State) -> tuple[Chosen, State]:
        steps = [
            agent.planner.act(agent.observer.states(seen), own)
            if agent
            else (self.idle.expand(len(seen), -1), own)
            for agent, seen, own in zip(self.agents, observations, state, strict=True)
        ]
        actions, states = zip(*steps, strict=True)
        return torch.stack(actions), torch.stack(states)

    def forward(self, observations: Observations) -> Chosen:
        idle = self.idle.expand(*observations.shape[:2], -1)
        return torch.stack(self._each(observations, lambda p, s: p.policy()(s, 0), idle))

    def value(self, observations: Observations) -> Values:
        idle = 0 * observations[..., 0]
        return torch.stack(self._each(observations, lambda p, s: p.value(s), idle))

    def is_outside(self, observations: Observations) -> Bool[Tensor, "replica point"]:
        idle = super().is_outside(observations)
        return torch.stack(self._each(observations, lambda p, s: p.is_outside(s), idle))

    def return_moments(self, observations: Observations) -> Float[Tensor, "replica point 2"]:
        if not all(self.agents):
            return super().return_moments(observations)
        return torch.stack(self._each(observations, lambda p, s: p.return_moments(s), observations))

    def expected_next(self, observations: Observations, actions: Chosen) -> Observations | None:
        moved = [
            agent.observer.observe(agent.planner.mdp(agent.observer.states(seen), taken).mean)
            for agent, seen, taken in zip(self.agents, observations, actions, strict=True)
            if agent
        ]
        return torch.stack(moved) if all(self.agents) else None
