"""The greedy policy of a value function and a model."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from torchkrl.components import is_built_in
from torchkrl.dynamics import Trajectory
from torchkrl.envs import Pendulum, Simulator
from torchkrl.kernels import KernelExpansion
from torchkrl.policies.controller import Chosen, Controller, Observations, State, Values
from torchkrl.spaces import as_array


class Lookahead(Controller):
    """argmax_u r + gamma V(s'), the first option winning a tie.

    If it may be `compiled`, it runs whole episodes of the built-in pendulum in one call.
    """

    options: Float[Tensor, "option action"]

    def __init__(
        self,
        model: Simulator,
        values: KernelExpansion,
        options: Tensor,
        gamma: float,
        compiled: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.values, self.gamma, self.compiled = model, values, gamma, compiled
        self.register_buffer("options", options)

    def forward(self, observations: Observations) -> Chosen:
        next_states, rewards, terminated = self.model.step(observations[:, :, None], self.options)
        future = self.values(next_states.flatten(1, 2)).reshape(rewards.shape)
        action_values = torch.add(rewards, future.masked_fill(terminated, 0.0), alpha=self.gamma)
        return self.options[action_values.argmax(-1)]

    def follows(self, simulator: Simulator) -> bool:
        """Whether `follow` gives the paths that this policy takes in a simulator."""
        plants = [plant for plant in (self.model, simulator) if isinstance(plant, Pendulum)]
        known = len(plants) == 2 and all(plant.is_unchanged() for plant in plants)
        alike = self.model.observations.size == simulator.observations.size
        plain = self.compiled and all(map(is_built_in, (self, self.values, self.values.kernel)))
        return plain and known and alike and self.options.is_cpu

    def follow(
        self,
        starts: Observations,
        steps: int,
        noise: Float[Tensor, "step #replica point dim"] | None,
    ) -> Trajectory:
        """The greedy paths, with `noise` added to the states after each step."""
        from torchkrl.kernels.numba_gaussians import Metric  # Importing Numba is slow.
        from torchkrl.numba_math import over_replicas
        from torchkrl.policies.numba_lookahead import LANES, follow

        assert isinstance(self.model, Pendulum)
        values = self.values
        states = np.empty((steps + 1, *starts.shape))
        states[0], actions = starts.numpy(), np.empty((steps, *starts.shape[:2], 1))
        spare = -values.weights.shape[1] % LANES
        given = (
            self.model.physics(),
            Metric.of(values),
            as_array(pad(values.centres, (0, 0, 0, spare))),
            *(as_array(pad(part, (0, spare))) for part in (values.kinds, values.weights)),
            float(self.gamma),
            as_array(self.options[:, 0]),
            states[:0] if noise is None else as_array(noise),
        )
        over_replicas(follow, (*given, states, actions), len(starts))
        return Trajectory(torch.from_numpy(states), torch.from_numpy(actions))

    def expected_next(
        self, observations: Observations, actions: Chosen, state: State
    ) -> Observations:
        return self.model.move(observations, actions)

    def value(self, observations: Observations) -> Values:
        return self.values(observations)[..., 0]
