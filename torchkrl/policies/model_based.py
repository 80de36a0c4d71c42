"""The controller of the GP learners."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from torchkrl.policies.controller import Chosen, Controller, Observations, State, Values


class ModelBased(Controller):
    """An agent for each replica. One that has seen no data yet takes the `idle` action."""

    def __init__(self, agents: Sequence[Any], idle: Float[Tensor, "... action"]) -> None:
        super().__init__()
        self.agents, self.idle = agents, idle

    def _each(self, method: str, otherwise: Any, *arguments: Tensor) -> list[Any]:
        """Each agent's answer on its own replica's rows."""
        rows = zip(self.agents, otherwise, *arguments, strict=True)
        return [getattr(agent, method)(*own) if agent else idle for agent, idle, *own in rows]

    def initial_state(self, observations: Observations) -> State:
        """Replicas may need states of different sizes, so each is padded to the largest."""
        each = self._each("initial_state", observations[..., :0], observations)
        size = max(state.shape[1] for state in each)
        return torch.stack([pad(state, (0, size - state.shape[1])) for state in each])

    def _advanced(self, observations: Observations, *more: Tensor) -> tuple[Chosen, State]:
        idle = zip(self.idle.expand(*observations.shape[:2], -1), more[0], strict=True)
        actions, states = zip(*self._each("advance", idle, observations, *more), strict=True)
        return torch.stack(actions), torch.stack(states)

    def advance(self, observations: Observations, state: State) -> tuple[Chosen, State]:
        return self._advanced(observations, state)

    def bridged(
        self, observations: Observations, state: State, measured: Observations
    ) -> tuple[Chosen, State]:
        return self._advanced(observations, state, measured)

    def applied(self, state: State, actions: Chosen) -> State:
        return torch.stack(self._each("applied", state, state, actions))

    def aimed(self, state: State, setpoints: Tensor) -> State:
        return torch.stack(self._each("aimed", state, state, setpoints))

    def is_unreachable(self, state: State) -> Bool[Tensor, "replica point"]:
        return torch.stack(self._each("is_unreachable", super().is_unreachable(state), state))

    def forward(self, observations: Observations) -> Chosen:
        return self.advance(observations, self.initial_state(observations))[0]

    def value(self, observations: Observations) -> Values:
        return torch.stack(self._each("value", 0 * observations[..., 0], observations))

    def is_outside(self, observations: Observations) -> Bool[Tensor, "replica point"]:
        return torch.stack(self._each("is_outside", super().is_outside(observations), observations))

    def return_moments(self, observations: Observations) -> Float[Tensor, "replica point 2"]:
        if not all(self.agents):
            return super().return_moments(observations)
        return torch.stack(self._each("return_moments", observations, observations))

    def expected_next(
        self, observations: Observations, actions: Chosen, state: State
    ) -> Observations | None:
        if not all(self.agents):
            return None
        return torch.stack(self._each("expected_next", state, observations, actions, state))
