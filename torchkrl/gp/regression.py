"""Exact GP predictions from a cached Cholesky factor."""

from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.records import record

Inputs = Float[Tensor, "point input"]
Outputs = Float[Tensor, "point output"]

# Queries times training points handled at once, to stay in the CPU's cache.
CHUNK_ENTRIES = 200_000


def trend_terms(inputs: Inputs, degree: int) -> Float[Tensor, "point term"]:
    """1, x and, for degree 2, x^2."""
    powers = [torch.ones_like(inputs[:, :1]), inputs, inputs * inputs]
    return torch.cat(powers[: degree + 1], -1)


@record
class Hyperparameters:
    """k(x, x') = signal exp(-|(x - x') / lengths|^2 / 2) + sum_i trend_i t_i(x) t_i(x').

    The second part is a polynomial mean with a Gaussian prior, which extrapolates where the first
    would fall back to zero. All are in standardised units, and all but `lengths` are variances.
    """

    lengths: Float[Tensor, "output input"]
    signal: Float[Tensor, "output"]
    trend: Float[Tensor, "output term"]
    noise: Float[Tensor, "output"]

    @property
    def degree(self) -> int:
        return (self.trend.shape[1] - 1) // self.lengths.shape[1]


@record
class GaussianProcess:
    """Independent GPs, one per output, on the same inputs. Stored data is standardised."""

    inputs: Inputs
    targets: Outputs
    input_mean: Float[Tensor, "input"]
    input_scale: Float[Tensor, "input"]
    target_mean: Float[Tensor, "output"]
    target_scale: Float[Tensor, "output"]
    prior: Hyperparameters

    @cached_property
    def kernel_terms(self) -> tuple[Tensor, Tensor]:
        """The training side of the two matrix products that give a covariance."""
        prior = self.prior
        precision = prior.lengths[:, None] ** -2
        linear = precision * self.inputs
        constant = prior.signal.log()[:, None] - (linear * self.inputs).sum(-1) / 2
        exponent = torch.cat([constant[..., None], linear, precision.expand_as(linear) / -2], -1)
        trend = trend_terms(self.inputs, prior.degree) * prior.trend[:, None]
        return exponent.mT.contiguous(), trend.mT.contiguous()

    def covariance(self, standardised: Inputs) -> Float[Tensor, "output point train"]:
        exponent, trend = self.kernel_terms
        terms = trend_terms(standardised, 2).expand(len(trend), -1, -1)
        local = torch.bmm(terms, exponent).clamp_(min=-100.0).exp_()
        return torch.baddbmm(local, terms[..., : trend.shape[1]], trend)

    def prior_variance(self, standardised: Inputs) -> Outputs:
        prior = self.prior
        return trend_terms(standardised, prior.degree).square() @ prior.trend.T + prior.signal

    @cached_property
    def factors(self) -> tuple[Float[Tensor, "output train train"], Tensor]:
        """L'^-1 for the covariance L L' of the targets, and the weights of the mean."""
        gram = self.covariance(self.inputs)
        gram.diagonal(dim1=1, dim2=2).add_(self.prior.noise[:, None])
        lower = torch.linalg.cholesky(gram)
        identity = torch.eye(len(self.inputs), dtype=gram.dtype, device=gram.device)
        whitener = torch.linalg.solve_triangular(lower, identity, upper=False).mT.contiguous()
        return whitener, torch.cholesky_solve(self.targets.T[..., None], lower)

    @property
    def noise(self) -> Float[Tensor, "output"]:
        return self.prior.noise * self.target_scale.square()

    def _chunks(self, inputs: Inputs) -> tuple[Tensor, ...]:
        standardised = (inputs - self.input_mean) / self.input_scale
        if torch.compiler.is_compiling() or not inputs.is_cpu:
            return (standardised,)
        return standardised.split(max(CHUNK_ENTRIES // len(self.inputs), 256))

    def mean(self, inputs: Inputs) -> Outputs:
        means = [self.covariance(part) @ self.factors[1] for part in self._chunks(inputs)]
        return torch.cat(means, 1)[..., 0].T * self.target_scale + self.target_mean

    def predict(self, inputs: Inputs) -> tuple[Outputs, Outputs]:
        """The mean, and the variance of the function without the noise."""
        whitener, weights = self.factors
        means, variances = [], []
        for part in self._chunks(inputs):
            covariance = self.covariance(part)
            explained = torch.bmm(covariance, whitener).square_().sum(-1).T
            means.append(torch.bmm(covariance, weights)[..., 0].T)
            variances.append((self.prior_variance(part) - explained).clamp_(min=0.0))
        mean = torch.cat(means) * self.target_scale + self.target_mean
        return mean, torch.cat(variances) * self.target_scale.square()
