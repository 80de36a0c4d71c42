"""Gaussians plus a quadratic form: the one shape that the compiled planner gives every function."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from torchkrl.gp.regression import GaussianProcess, Inputs, Outputs
from torchkrl.records import record


def lifted(inputs: Inputs) -> Float[Tensor, "*batch term"]:
    return pad(inputs, (1, 0), value=1.0)


@record("expansion")
class Expansion:
    """A function for each output, of z = (inputs - mean) / scale.

    f(z) = sum_j weights_j exp(-sum_d precisions_d (z_d - centres_jd)^2 / 2) + (1, z) forms (1, z)'
    """

    mean: Float[Tensor, "input"]
    scale: Float[Tensor, "input"]
    centres: Float[Tensor, "centre input"]
    precisions: Float[Tensor, "output input"]
    weights: Float[Tensor, "output centre"]
    forms: Float[Tensor, "output term term"]

    @classmethod
    def quadratic(cls, mean: Tensor, scale: Tensor, forms: Tensor) -> "Expansion":
        return cls(mean, scale, mean[None][:0], forms[:, 0, 1:] * 0, forms[:, 0, :0], forms)

    @classmethod
    def of_mean(cls, gp: GaussianProcess) -> "Expansion":
        prior, size = gp.prior, gp.inputs.shape[1]
        weights = gp.weights[..., None] * gp.target_scale[:, None, None]
        trend = (gp.kernel_terms[1] @ weights)[..., 0]
        trend = pad(trend, (0, 1 + 2 * size - trend.shape[1]))
        forms = torch.cat(
            [trend[:, :1] + gp.target_mean[:, None], trend[:, -size:]], 1
        ).diag_embed()
        forms[:, 0, 1:] = forms[:, 1:, 0] = trend[:, 1:-size] / 2
        local = weights[..., 0] * prior.signal[:, None]
        return cls(gp.input_mean, gp.input_scale, gp.inputs, prior.lengths**-2, local, forms)

    def rescaled(self, mean: Tensor, scale: Tensor) -> "Expansion":
        """The same functions, in another z."""
        shift, factor = (mean - self.mean) / self.scale, scale / self.scale
        to_own = lifted(factor).diag()
        to_own[1:, 0] = shift
        centres, precisions = (self.centres - shift) / factor, self.precisions * factor.square()
        forms = to_own.T @ self.forms @ to_own
        return Expansion(mean, scale, centres, precisions, self.weights, forms)

    def __call__(self, inputs: Inputs) -> Outputs:
        z = (inputs - self.mean) / self.scale
        distances = (z[:, None] - self.centres).square() @ self.precisions.T
        local = ((distances / -2).exp() * self.weights.T).sum(1)
        return local + ((lifted(z) @ self.forms) * lifted(z)).sum(-1).T
