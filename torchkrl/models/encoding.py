"""States and actions as the inputs of a GP."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.dynamics import Controls, States
from torchkrl.gp.regression import Inputs
from torchkrl.records import record
from torchkrl.spaces import Actions, Space, embed_angles, tensor, varying


@record("encoding")
class Encoding:
    """The straight coordinates, the cosines and then the sines of the angles, and the action."""

    space: Space
    actions: Actions

    def __call__(self, states: States, actions: Controls) -> Inputs:
        return torch.cat([embed_angles(states, self.space.angles), self.of_actions(actions)], -1)

    @property
    def one_hot(self) -> bool:
        """Numbered actions have no order, so each is an input of its own."""
        return self.actions.array_shape == () and len(self.actions.choices or ()) > 2

    def of_actions(self, actions: Controls) -> Float[Tensor, "*batch input"]:
        """Actions that are inputs already, such as a planner's mix of choices, stay as they are."""
        if self.one_hot and actions.shape[-1] == 1:
            return (actions == tensor(self.actions.choices, actions.device)[:, 0]).double()
        return actions

    def nearest_action(self, inputs: Float[Tensor, "point input"]) -> Controls:
        if self.actions.choices is None:
            return inputs.clamp(*self.actions.bounds(inputs.device))
        choices = tensor(self.actions.choices, inputs.device)
        return choices[(inputs[:, None] - self.of_actions(choices)).norm(dim=2).argmin(1)]

    def scale(self, inputs: Inputs) -> Float[Tensor, "input"]:
        """The data's standard deviation, but for angles that of a full turn."""
        scale = inputs.std(0, correction=0).where(varying(inputs), 1.0)
        angles = len(self.space.angles)
        scale[self.space.size - angles : self.space.size + angles] = math.sqrt(0.5)
        return scale
