"""Controllers that are one sparse kernel expansion, and need no model."""

from collections.abc import Sequence

from jaxtyping import Float
from torch import Tensor, nn

from torchkrl.errors import InputError
from torchkrl.kernels import KernelExpansion
from torchkrl.policies.controller import Chosen, Controller, Observations, Values
from torchkrl.spaces import wrap_axes


class GreedyQ(Controller):
    """argmax_a Q(s, a), the first option winning a tie."""

    options: Float[Tensor, "option action"]

    def __init__(self, expansion: KernelExpansion, options: Tensor) -> None:
        super().__init__()
        self.expansion = expansion
        self.register_buffer("options", options)

    def forward(self, observations: Observations) -> Chosen:
        return self.options[self.expansion(observations).argmax(-1)]

    def value(self, observations: Observations) -> Values:
        return self.expansion(observations).amax(-1)


class SparseActions(Controller):
    """Each output is an action, with -1 and 1 at its limits."""

    def __init__(self, expansion: KernelExpansion, low: Tensor, high: Tensor) -> None:
        super().__init__()
        self.expansion, self.low, self.high = expansion, low, high

    def forward(self, observations: Observations) -> Chosen:
        share = (self.expansion(observations) + 1) / 2
        return (self.low + (self.high - self.low) * share).clamp(self.low, self.high)

    def value(self, observations: Observations) -> Values:
        raise InputError("A shrunk policy has no value function. Load the run for that.")


class Bounds(nn.Module):
    """Moves a point to the nearest one in the box that holds `states`. `angles` wrap round."""

    def __init__(self, states: Float[Tensor, "state dim"], angles: Sequence[int]) -> None:
        super().__init__()
        low, high = states.aminmax(dim=0)
        self.middle, self.radius, self.angles = (low + high) / 2, (high - low) / 2, angles

    def forward(self, points: Float[Tensor, "*batch dim"]) -> Float[Tensor, "*batch dim"]:
        offsets = wrap_axes(points - self.middle, self.angles)
        return self.middle + offsets.minimum(self.radius).maximum(-self.radius)


class Confined(Controller):
    """Acts as `controller` does at the nearest state within `bounds`."""

    def __init__(self, controller: GreedyQ | SparseActions, bounds: Bounds) -> None:
        super().__init__()
        self.controller, self.bounds = controller, bounds

    def forward(self, observations: Observations) -> Chosen:
        return self.controller(self.bounds(observations))

    def value(self, observations: Observations) -> Values:
        return self.controller.value(self.bounds(observations))
