"""What every kernel set provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from jaxtyping import Float, Int
from torch import Tensor

from torchkrl.components import Component
from torchkrl.kernels.scaling import Scaling

Basis = Callable[[Float[Tensor, "replica point dim"]], Float[Tensor, "replica point feature"]]


@dataclass(eq=False)
class KernelSet(Component, ABC):
    """Several kinds of kernel. A feature is one kind, centred on one state.

    The LASSO only needs columns, so the kernels need not be positive definite.
    """

    def kinds(self, dims: int) -> int:
        """How many kinds there are on states of `dims` coordinates."""
        return 1

    @property
    def even(self) -> bool:
        """Whether every feature has the same value at s and -s."""
        return False

    @abstractmethod
    def bind(
        self,
        centres: Float[Tensor, "replica feature dim"],
        kinds: Int[Tensor, "replica feature"],
        scaling: Scaling,
    ) -> Basis:
        """The function from states to these features' values, both in the environment's units."""
