"""What every learner produces."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from torchkrl.errors import InputError

Observations = Float[Tensor, "replica point dim"]
Chosen = Float[Tensor, "replica point action"]
State = Float[Tensor, "replica point entry"]
Values = Float[Tensor, "replica point"]


class Controller(nn.Module, ABC):
    """A deterministic policy for each of its replicas, in the environment's own units.

    One that remembers keeps nothing in itself: `advance` takes its state and hands it back.
    `forward` is then the first action of an episode.
    """

    @abstractmethod
    def forward(self, observations: Observations) -> Chosen: ...

    @abstractmethod
    def value(self, observations: Observations) -> Values:
        """The learner's own estimate of the discounted return."""

    def initial_state(self, observations: Observations) -> State:
        return observations[..., :0]

    def advance(self, observations: Observations, state: State) -> tuple[Chosen, State]:
        return self(observations), state

    def bridged(
        self, observations: Observations, state: State, measured: Observations
    ) -> tuple[Chosen, State]:
        """`advance` on observations that are predictions wherever `measured` is no number."""
        return self.advance(observations, state)

    def stepper(self) -> Callable[..., Chosen]:
        """A function of observations that keeps the state, and resets it where `starting`."""
        state = None

        def step(observations: Observations, starting: Tensor | None = None) -> Chosen:
            nonlocal state
            if state is None:
                state = self.initial_state(observations)
            elif starting is not None:
                state = self.initial_state(observations).where(starting[..., None], state)
            actions, state = self.advance(observations, state)
            return actions

        return step

    def applied(self, state: State, actions: Chosen) -> State:
        """The state, had these been the last actions."""
        return state

    def aimed(self, state: State, setpoints: Tensor) -> State:
        """The state with new setpoints, for a controller that follows any."""
        return state

    def is_unreachable(self, state: State) -> Bool[Tensor, "replica point"]:
        """Where the last action was for a setpoint that is out of reach."""
        return state.new_zeros(state.shape[:2], dtype=torch.bool)

    def expected_next(
        self, observations: Observations, actions: Chosen, state: State
    ) -> Observations | None:
        """The next observations, if the controller has a model."""
        return None

    def is_outside(self, observations: Observations) -> Bool[Tensor, "replica point"]:
        """Where an observation is far from all that the controller learned from."""
        return torch.zeros_like(observations[..., 0], dtype=torch.bool)

    def return_moments(self, observations: Observations) -> Float[Tensor, "replica point 2"]:
        """The mean and the variance of the discounted return."""
        raise InputError("Only a trained gp_policy_iteration or gp_online has a return variance.")
