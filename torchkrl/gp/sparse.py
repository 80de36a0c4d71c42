"""A GP on a few centres whose weights were fitted to many rows, and keep their covariance.

This is the projected process approximation, also called the deterministic training conditional.
"""

from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.gp.regression import GaussianProcess, Inputs, Normals, Outputs, Weights
from torchkrl.records import record


@record("sparse_gp")
class SparseGP(GaussianProcess):
    """The weights are those of the mean, plus `root` times a vector of standard normals.

    The outputs share that vector, so their errors can be correlated. The `inputs` are the centres,
    and the `targets` only carry the mean.
    """

    root: Float[Tensor, "output train normal"]

    @classmethod
    def of(cls, gp: GaussianProcess, root: Float[Tensor, "output train normal"]) -> "SparseGP":
        frame = gp.input_mean, gp.input_scale, gp.target_mean, gp.target_scale
        return cls(gp.inputs, gp.targets, *frame, gp.prior, root)

    @property
    def draw_size(self) -> int:
        return self.root.shape[2]

    def deviations(self, normals: Normals) -> Weights:
        return (self.root @ normals.T).permute(2, 0, 1)

    @cached_property
    def _factor(self) -> Float[Tensor, "output train train"]:
        return self.kernel_factor()

    def covariance_terms(
        self, covariance: Float[Tensor, "output point train"]
    ) -> tuple[Float[Tensor, "output point train"], Float[Tensor, "output point normal"]]:
        """F and G, such that the posterior covariance is the prior's - F F' + G G'."""
        spanned = torch.linalg.solve_triangular(self._factor, covariance.mT, upper=False).mT
        return spanned, covariance @ self.root

    def _variance(self, standardised: Inputs, covariance: Tensor) -> Outputs:
        spanned, unknown = (part.square().sum(2).T for part in self.covariance_terms(covariance))
        return (self.prior_variance(standardised) - spanned).clamp(min=0.0) + unknown
