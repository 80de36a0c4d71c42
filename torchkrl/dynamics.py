"""What follows a state and an action, and the one loop that follows it through time."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.spaces import Actions, Space

States = Float[Tensor, "*batch dim"]
Controls = Float[Tensor, "*batch action"]
Numbers = Float[Tensor, "*batch"]


class Prediction(NamedTuple):
    """The next state, N(mean, diag(variance)).

    `epistemic` is the model's own uncertainty in it, as a share of the variance of a step.
    """

    mean: States
    variance: States
    epistemic: Numbers


class Dynamics(ABC):
    """A model of a plant: its true equations, or what was learned of them."""

    @abstractmethod
    def spaces(self) -> tuple[Space, Actions]:
        """The states within their bounds, and the actions."""

    @abstractmethod
    def move(self, states: States, actions: Controls) -> States:
        """The next states, without noise."""

    def predict(self, states: States, actions: Controls, epistemic: bool = True) -> Prediction:
        """Without `epistemic`, the model's own uncertainty, which is most of the cost, is zero."""
        mean = self.move(states, actions)
        return Prediction(mean, torch.zeros_like(mean), torch.zeros_like(mean[..., 0]))

    def linearise(self, states: States, actions: Controls) -> Float[Tensor, "point dim both"]:
        """[A B]: the derivatives of `move` by the state and by the action, at each row."""
        dims = states.shape[1]
        points = torch.cat([states, actions], 1)
        return derivatives(lambda x: self.move(x[:, :dims], x[:, dims:]), points)[1]


@torch.enable_grad()
def derivatives(
    function: Callable[[Tensor], Tensor], points: Float[Tensor, "point input"]
) -> tuple[Float[Tensor, "point output"], Float[Tensor, "point output input"]]:
    """The values and the Jacobians of a function that treats each row on its own."""
    points = points.detach().requires_grad_()
    values = function(points) + 0 * points[:, :1]  # A constant has a derivative too.
    rows = [torch.autograd.grad(part.sum(), points, retain_graph=True)[0] for part in values.T]
    return values.detach(), torch.stack(rows, 1)


class Trajectory(NamedTuple):
    """`states` has the starts too, and so one more row than `actions`."""

    states: Float[Tensor, "time *batch dim"]
    actions: Float[Tensor, "step *batch action"]


def rollout(
    move: Callable[[States, Controls], States],
    policy: Callable[[States, int], Controls],
    starts: States,
    steps: int,
    adjust: Callable[[States, States, int], States] = lambda states, moved, time: moved,
) -> Trajectory:
    """Run a policy of the states and the time. `adjust` applies noise, limits or restarts."""
    states, actions = [starts], []
    for time in range(steps):
        actions.append(policy(states[-1], time))
        states.append(adjust(states[-1], move(states[-1], actions[-1]), time))
    return Trajectory(torch.stack(states), torch.stack(actions))
