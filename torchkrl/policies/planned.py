"""The controller of the GP learners."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.gp.agent import Agent
from torchkrl.policies.controller import Chosen, Controller, Observations, Values


class Planned(Controller):
    """Each replica's agent. One that has seen no data yet takes the `idle` action."""

    def __init__(self, agents: Sequence[Agent | None], idle: Float[Tensor, "action"]) -> None:
        super().__init__()
        self.agents, self.idle = agents, idle

    def forward(self, observations: Observations) -> Chosen:
        pairs = zip(self.agents, observations.unbind(), strict=True)
        return torch.stack(
            [agent.act(seen) if agent else self.idle.expand(len(seen), -1) for agent, seen in pairs]
        )

    def value(self, observations: Observations) -> Values:
        pairs = zip(self.agents, observations.unbind(), strict=True)
        return torch.stack(
            [agent.value(seen) if agent else 0 * seen[:, 0] for agent, seen in pairs]
        )

    def return_moments(self, observations: Observations) -> Float[Tensor, "replica point 2"]:
        if not all(self.agents):
            return super().return_moments(observations)
        pairs = zip(self.agents, observations.unbind(), strict=True)
        return torch.stack([agent.return_moments(seen) for agent, seen in pairs if agent])
