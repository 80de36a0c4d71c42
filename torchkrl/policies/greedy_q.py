"""The greedy policy of a sparse function with one output for each action."""

from jaxtyping import Float
from torch import Tensor

from torchkrl.kernels import KernelExpansion
from torchkrl.policies.controller import Chosen, Controller, Observations, Values


class GreedyQ(Controller):
    """argmax_a Q(s, a), the first option winning a tie."""

    options: Float[Tensor, "option action"]

    def __init__(self, worths: KernelExpansion, options: Tensor) -> None:
        super().__init__()
        self.worths = worths
        self.register_buffer("options", options)

    def forward(self, observations: Observations) -> Chosen:
        return self.options[self.worths(observations).argmax(-1)]

    def value(self, observations: Observations) -> Values:
        return self.worths(observations).amax(-1)
