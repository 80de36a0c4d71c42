"""The greedy policy of a value function and a model."""

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.envs import Simulator
from torchkrl.kernels import KernelExpansion
from torchkrl.policies.controller import Chosen, Controller, Observations, State, Values


class Lookahead(Controller):
    """argmax_u r + gamma V(s'), the first option winning a tie."""

    options: Float[Tensor, "option action"]

    def __init__(
        self, model: Simulator, values: KernelExpansion, options: Tensor, gamma: float
    ) -> None:
        super().__init__()
        self.model, self.values, self.gamma = model, values, gamma
        self.register_buffer("options", options)

    def forward(self, observations: Observations) -> Chosen:
        next_states, rewards, terminated = self.model.step(observations[:, :, None], self.options)
        future = self.values(next_states.flatten(1, 2)).reshape(rewards.shape)
        action_values = torch.add(rewards, future.masked_fill(terminated, 0.0), alpha=self.gamma)
        return self.options[action_values.argmax(-1)]

    def expected_next(
        self, observations: Observations, actions: Chosen, state: State
    ) -> Observations:
        return self.model.move(observations, actions)

    def value(self, observations: Observations) -> Values:
        return self.values(observations)[..., 0]
