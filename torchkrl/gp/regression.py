"""Exact GP predictions from a cached Cholesky factor."""

import copy
import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchkrl.records import record

Inputs = Float[Tensor, "point input"]
Outputs = Float[Tensor, "point output"]
Weights = Float[Tensor, "point output train"]
Normals = Float[Tensor, "draw normal"]

# Queries times training points handled at once, to stay in the CPU's cache.
CHUNK_ENTRIES = 200_000
# Of the noise variance: it keeps the kept rows' kernel matrix invertible.
JITTER = 0.01


def trend_terms(inputs: Inputs, degree: int) -> Float[Tensor, "point term"]:
    """1, x and, for degree 2, x^2."""
    powers = [torch.ones_like(inputs[:, :1]), inputs, inputs * inputs]
    return torch.cat(powers[: degree + 1], -1)


def solve_each(matrices: Float[Tensor, "output row row"], rights: Tensor) -> Tensor:
    """One at a time: after `torch.set_num_threads`, MKL fails or hangs on a batch of large ones."""
    return torch.stack([torch.linalg.solve(*pair) for pair in zip(matrices, rights, strict=True)])


@record("hyperparameters")
class Hyperparameters:
    """k(x, x') = signal exp(-|(x - x') / lengths|^2 / 2) + sum_i trend_i t_i(x) t_i(x').

    The second part is a polynomial mean with a Gaussian prior, which extrapolates where the first
    would fall back to zero. All are in standardised units, and all but `lengths` are variances.
    `sensor` is the part of `noise` that comes from errors in the readings, where it is known.
    """

    lengths: Float[Tensor, "output input"]
    signal: Float[Tensor, "output"]
    trend: Float[Tensor, "output term"]
    noise: Float[Tensor, "output"]
    sensor: Float[Tensor, "output"] | None = None

    @property
    def degree(self) -> int:
        return (self.trend.shape[1] - 1) // self.lengths.shape[1]


@record("gp")
class GaussianProcess:
    """Independent GPs, one per output, on the same inputs. Stored data is standardised."""

    inputs: Inputs
    targets: Outputs
    input_mean: Float[Tensor, "input"]
    input_scale: Float[Tensor, "input"]
    target_mean: Float[Tensor, "output"]
    target_scale: Float[Tensor, "output"]
    prior: Hyperparameters

    def _kernel_terms(self, spread: Float[Tensor, "input"]) -> tuple[Tensor, Tensor]:
        """The training side of the two matrix products that give the expected covariance.

        `spread` is the variance of the standardised queries.
        """
        prior = self.prior
        widening = 1 + spread / prior.lengths.square()
        precision = (prior.lengths**-2 / widening)[:, None]
        linear = precision * self.inputs
        height = prior.signal.log() - widening.log().sum(1) / 2
        constant = height[:, None] - (linear * self.inputs).sum(-1) / 2
        exponent = torch.cat([constant[..., None], linear, precision.expand_as(linear) / -2], -1)
        trend = trend_terms(self.inputs, prior.degree) * prior.trend[:, None]
        if prior.degree == 2:
            trend[..., 0] += trend[..., -len(spread) :] @ spread
        return exponent.mT.contiguous(), trend.mT.contiguous()

    @cached_property
    def kernel_terms(self) -> tuple[Tensor, Tensor]:
        return self._kernel_terms(torch.zeros_like(self.input_scale))

    def smoothed(self, variance: Float[Tensor, "leading"]) -> "GaussianProcess":
        """A copy whose `mean` is the average over this variance of the leading inputs."""
        variance = torch.nn.functional.pad(variance, (0, len(self.input_scale) - len(variance)))
        other = dataclasses.replace(self)
        terms = self._kernel_terms(variance / self.input_scale.square())
        vars(other).update(factors=self.factors, kernel_terms=terms)
        return other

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

    @cached_property
    def weights(self) -> Float[Tensor, "*point output train"]:
        """Of the kernels in the mean."""
        return self.factors[1][..., 0].clone()  # A view would not export.

    def varied(self, weights: Weights) -> Self:
        """A copy whose mean has other weights for each row of a batch."""
        other = copy.copy(self)
        vars(other)["weights"] = weights
        return other

    @property
    def draw_size(self) -> int:
        return self.targets.numel()

    def deviations(self, normals: Normals) -> Weights:
        """Of the weights from their mean, in a draw from the posterior for each row of normals."""
        lower, solve = self.kernel_factor(), torch.linalg.solve_triangular
        precision = lower.mT @ lower / self.prior.noise[:, None, None]
        precision.diagonal(dim1=1, dim2=2).add_(1.0)
        white = normals.T.unflatten(0, self.targets.T.shape)
        coefficients = solve(torch.linalg.cholesky(precision).mT, white, upper=True)
        return solve(lower.mT, coefficients, upper=True).permute(2, 0, 1)

    @property
    def noise(self) -> Float[Tensor, "output"]:
        return self.prior.noise * self.target_scale.square()

    @cached_property
    def process_noise(self) -> Float[Tensor, "output"]:
        """The noise without the sensors' part."""
        sensor = 0.0 if self.prior.sensor is None else self.prior.sensor
        return (self.prior.noise - sensor) * self.target_scale.square()

    @property
    def sensor_noise(self) -> Float[Tensor, "output"]:
        """The variance of one reading's error, where the targets are changes between two."""
        return (self.noise - self.process_noise) / 2

    def kernel_factor(self) -> Float[Tensor, "output train train"]:
        """The Cholesky factor of the prior covariance at the rows kept."""
        gram = self.covariance(self.inputs)
        gram.diagonal(dim1=1, dim2=2).add_(JITTER * self.prior.noise[:, None] + 1e-9)
        return torch.linalg.cholesky(gram)

    def features(
        self, standardised: Inputs
    ) -> tuple[Float[Tensor, "output train point"], Callable[[Tensor], Tensor]]:
        """The kernels of the rows kept, combined so that their coefficients have a unit prior.

        With them any number of rows can be regressed. The function maps coefficients
        [output, train, 1] to the weights of the mean.
        """
        lower, solve = self.kernel_factor(), torch.linalg.solve_triangular
        features = solve(lower, self.covariance(standardised).mT, upper=False)
        return features, lambda coefficients: solve(lower.mT, coefficients, upper=True)[..., 0]

    def with_weights(self, weights: Float[Tensor, "output train"]) -> "GaussianProcess":
        """With the targets that give the mean these weights."""
        implied = (self.covariance(self.inputs) @ weights[..., None])[..., 0]
        implied = implied + self.prior.noise[:, None] * weights
        return dataclasses.replace(self, targets=implied.T.contiguous())

    def given(self, standardised: Inputs, targets: Outputs) -> "GaussianProcess":
        """With the mean that a regression of all these rows on the kept rows' kernels gives."""
        features, to_weights = self.features(standardised)
        gram = features @ features.mT
        gram.diagonal(dim1=1, dim2=2).add_(self.prior.noise[:, None])
        return self.with_weights(to_weights(solve_each(gram, features @ targets.T[..., None])))

    def where(self, outputs: Bool[Tensor, "output"], other: "GaussianProcess") -> "GaussianProcess":
        """This GP for these outputs, and for the others another on the same rows."""

        def chosen(name: str) -> Tensor:
            ours, theirs = getattr(self.prior, name), getattr(other.prior, name)
            mask = outputs.view(-1, *[1] * (ours.ndim - 1))
            return ours.where(mask, 0.0 if theirs is None else theirs)

        prior = {name: chosen(name) for name, part in vars(self.prior).items() if part is not None}
        targets = self.targets.where(outputs, other.targets)
        return dataclasses.replace(self, targets=targets, prior=Hyperparameters(**prior))

    def standardised(self, inputs: Inputs, targets: Outputs) -> tuple[Inputs, Outputs]:
        """A target that never varied becomes zero."""
        targets = ((targets - self.target_mean) / self.target_scale).where(self.target_scale > 0, 0)
        return (inputs - self.input_mean) / self.input_scale, targets

    def _chunks(self, inputs: Inputs) -> tuple[Tensor, ...]:
        standardised = (inputs - self.input_mean) / self.input_scale
        if torch.compiler.is_compiling() or not inputs.is_cpu:
            return (standardised,)
        return standardised.split(max(CHUNK_ENTRIES // len(self.inputs), 256))

    def mean(self, inputs: Inputs) -> Outputs:
        if self.weights.ndim == 3:
            covariance = self.covariance((inputs - self.input_mean) / self.input_scale)
            means = (covariance.transpose(0, 1) * self.weights).sum(2)
            return means * self.target_scale + self.target_mean
        parts = [self.covariance(part) @ self.factors[1] for part in self._chunks(inputs)]
        return torch.cat(parts, 1)[..., 0].T * self.target_scale + self.target_mean

    def mean_and_slopes(
        self, inputs: Inputs
    ) -> tuple[Outputs, Float[Tensor, "point output input"]]:
        """The mean, and its derivatives by the inputs. The trend must be linear."""
        exponent, trend = self.kernel_terms
        own = self.weights.transpose(0, 1) if self.weights.ndim == 3 else self.weights[:, None]
        standardised = (inputs - self.input_mean) / self.input_scale
        terms = trend_terms(standardised, 2)
        local, linear = (terms @ exponent).clamp_(min=-100.0).exp_() * own, own @ trend.mT
        total = local.sum(2, keepdim=True)
        slopes = (local @ self.inputs - total * standardised) / self.prior.lengths.square()[:, None]
        mean = total[..., 0] + (linear * terms[:, : trend.shape[1]]).sum(2)
        scale = self.target_scale[:, None] / self.input_scale
        slopes = (slopes + linear[..., 1:]).transpose(0, 1) * scale
        return mean.T * self.target_scale + self.target_mean, slopes

    def _variance(self, standardised: Inputs, covariance: Tensor) -> Outputs:
        explained = torch.bmm(covariance, self.factors[0]).square_().sum(-1).T
        return (self.prior_variance(standardised) - explained).clamp_(min=0.0)

    def predict(self, inputs: Inputs) -> tuple[Outputs, Outputs]:
        """The posterior mean, and the variance of the function without the noise."""
        means, variances = [], []
        for part in self._chunks(inputs):
            covariance = self.covariance(part)
            means.append(torch.bmm(covariance, self.factors[1])[..., 0].T)
            variances.append(self._variance(part, covariance))
        mean = torch.cat(means) * self.target_scale + self.target_mean
        return mean, torch.cat(variances) * self.target_scale.square()
