"""What every learner produces."""

from abc import ABC, abstractmethod

from jaxtyping import Float
from torch import Tensor, nn

from torchkrl.errors import InputError

Observations = Float[Tensor, "replica point dim"]
Chosen = Float[Tensor, "replica point action"]
Values = Float[Tensor, "replica point"]


class Controller(nn.Module, ABC):
    """A deterministic policy for each of its replicas, in the environment's own units."""

    @abstractmethod
    def forward(self, observations: Observations) -> Chosen: ...

    @abstractmethod
    def value(self, observations: Observations) -> Values:
        """The learner's own estimate of the discounted return."""

    def return_moments(self, observations: Observations) -> Float[Tensor, "replica point 2"]:
        """The mean and the variance of the discounted return."""
        raise InputError("Only a trained gp_policy_iteration or gp_online has a return variance.")
