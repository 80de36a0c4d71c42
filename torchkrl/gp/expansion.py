"""Gaussians plus a quadratic form: the one shape that the compiled planner gives every function."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from torchkrl.gp.regression import GaussianProcess, Inputs, Outputs
from torchkrl.records import record

# It keeps the weights small, so that novelty does not ripple between the centres.
NOVELTY_NOISE = 0.01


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

    def plus_novelty(self, precisions: Float[Tensor, "input"], weight: float) -> "Expansion":
        """With one more output, which is 0 among the centres and `weight` far from them.

        It is 1 less the GP interpolant of 1. That rises with the variance, and costs only a mean.
        """
        scaled = self.centres * precisions.sqrt()
        gram = (torch.cdist(scaled, scaled).square() / -2).exp()
        gram.diagonal().add_(NOVELTY_NOISE)
        weights = torch.linalg.solve(gram, torch.full_like(gram[0], -weight))
        form = torch.zeros_like(self.forms[0])
        form[0, 0] = weight
        old, new = (self.precisions, self.weights, self.forms), (precisions, weights, form)
        parts = (torch.cat([a, b[None]]) for a, b in zip(old, new, strict=True))
        return Expansion(self.mean, self.scale, self.centres, *parts)

    def __call__(self, inputs: Inputs) -> Outputs:
        z = (inputs - self.mean) / self.scale
        distances = (z[:, None] - self.centres).square() @ self.precisions.T
        local = ((distances / -2).exp() * self.weights.T).sum(1)
        return local + ((lifted(z) @ self.forms) * lifted(z)).sum(-1).T
