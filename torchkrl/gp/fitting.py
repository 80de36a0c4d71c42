"""Hyperparameters by the marginal likelihood of GPyTorch's exact GPs."""

import math
from functools import lru_cache

import gpytorch
import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import LinearKernel, RBFKernel, ScaleKernel
from jaxtyping import Float
from linear_operator import to_linear_operator
from linear_operator.operators import CholLinearOperator
from torch import Tensor, nn

from torchkrl.effort import effort
from torchkrl.gp.minimise import minimise
from torchkrl.gp.regression import GaussianProcess, Hyperparameters, Inputs, Outputs, trend_terms
from torchkrl.gp.sparse import SparseGP
from torchkrl.spaces import tensor

# Each tuple is for lengths, signal, trend and noise, in standardised units. Past the bounds, a
# parameter has no more effect and only harms the conditioning.
LEAST_SIGNAL, LEAST_TREND, HIGH = 1e-6, 1e-8, (100.0, 20.0, 20.0, 2.0)
# A weak log-normal prior settles what few points leave open.
PRIOR_MEDIAN, PRIOR_LOG_SD = (3.0, 0.1, 0.03, 1e-3), (1.5, 4.0, 4.0, 6.0)
# One start believes in a curved function, and one in a trend with noise.
STARTS = ((1.5, 1.0, 0.03, 1e-3), (4.0, 0.01, 0.3, 0.03))
# A fit ends when a step promises less log likelihood than this.
TOLERANCE = 0.005


class ExactModel(gpytorch.models.ExactGP):
    """A batch of GPs with the kernel of `Hyperparameters`, its raw parameters their logarithms."""

    def __init__(self, inputs: Inputs, targets: Float[Tensor, "batch point"], degree: int) -> None:
        def positive() -> Positive:
            return Positive(transform=torch.exp, inv_transform=torch.log)

        batch, self.degree = targets.shape[:1], degree
        likelihood = gpytorch.likelihoods.GaussianLikelihood(
            noise_constraint=positive(), batch_shape=batch
        )
        super().__init__(inputs, targets, likelihood)
        dims = inputs.shape[1]
        local = RBFKernel(dims, batch_shape=batch, lengthscale_constraint=positive())
        self.local = ScaleKernel(local, batch_shape=batch, outputscale_constraint=positive())
        self.trend = LinearKernel(1 + degree * dims, None, positive(), batch_shape=batch)

    def forward(self, inputs: Inputs) -> gpytorch.distributions.MultivariateNormal:
        terms = trend_terms(inputs, self.degree)
        covariance = self.local(inputs).to_dense() + self.trend(terms).to_dense()
        mean = covariance.new_zeros(covariance.shape[:-1])
        return gpytorch.distributions.MultivariateNormal(mean, to_linear_operator(covariance))


class FittedModel(ExactModel):
    """A `GaussianProcess` as GPyTorch's, with inputs and targets in their own units."""

    def __init__(self, gp: GaussianProcess) -> None:
        prior, self.gp = gp.prior, gp
        targets = gp.targets * gp.target_scale + gp.target_mean
        with gp.inputs.device:
            super().__init__(gp.inputs * gp.input_scale + gp.input_mean, targets.T, prior.degree)
        self.double().eval()
        self.variance = gp.target_scale.square().clamp(min=1e-100)[:, None]
        self.local.base_kernel.lengthscale = prior.lengths[:, None]
        self.local.outputscale = prior.signal * self.variance[:, 0]
        self.trend.variance = (prior.trend * self.variance)[:, None]
        self.likelihood.noise = prior.noise[:, None] * self.variance

    def forward(self, inputs: Inputs) -> gpytorch.distributions.MultivariateNormal:
        centred = super().forward((inputs - self.gp.input_mean) / self.gp.input_scale)
        return type(centred)(
            centred.mean + self.gp.target_mean[:, None], centred.lazy_covariance_matrix
        )

    def __call__(self, *inputs: Inputs) -> gpytorch.distributions.MultivariateNormal:
        with gpytorch.settings.fast_computations(False, False, False):
            found, gp = super().__call__(*inputs), self.gp
        if self.training or gpytorch.settings.prior_mode.on() or not isinstance(gp, SparseGP):
            return found
        # The centres are no observations, so the covariance comes from that of their weights.
        points = inputs[0].view(-1, 1) if inputs[0].ndim == 1 else inputs[0]
        centres, size = self.train_inputs[0].expand(*points.shape[:-2], -1, -1), len(gp.inputs)
        joint = self.forward(torch.cat([centres, points], -2))
        prior = joint.covariance_matrix / self.variance[..., None]
        spanned, unknown = gp.covariance_terms(prior[..., size:, :size])
        covariance = prior[..., size:, size:] - spanned @ spanned.mT + unknown @ unknown.mT
        return type(found)(found.mean, to_linear_operator(covariance * self.variance[..., None]))


class Evidence(nn.Module):
    """The log marginal likelihood of each GP in a batch.

    With a `correlation` between the rows, there is a second kind of noise that has it.
    """

    RAW = (
        "model.local.base_kernel.raw_lengthscale",
        "model.local.raw_outputscale",
        "model.trend.raw_variance",
        "model.likelihood.noise_covar.raw_noise",
    )

    def __init__(
        self, inputs: Inputs, targets: Tensor, degree: int, correlation: Tensor | None = None
    ) -> None:
        super().__init__()
        self.correlation = correlation
        # GPyTorch makes its parameters on the default device.
        with inputs.device:
            self.model = ExactModel(inputs, targets, degree).double()

    def forward(self, log_sensor: Tensor | None = None) -> Float[Tensor, "batch"]:
        model = self.model
        prior = model.likelihood(model(*model.train_inputs))
        covariance, targets = prior.covariance_matrix, model.train_targets
        if log_sensor is not None and self.correlation is not None:
            covariance = covariance + log_sensor.exp()[..., None] * self.correlation
        with torch.no_grad():
            # Given no factor, GPyTorch would silently turn to approximate solves above 800 points.
            factor = to_linear_operator(covariance.detach()).cholesky()
            value = type(prior)(prior.mean, CholLinearOperator(factor)).log_prob(targets)
            inverse = torch.cholesky_inverse(factor.to_dense())
            weights = inverse @ targets[..., None]
            slope = torch.baddbmm(inverse, weights, weights.mT, beta=-0.5, alpha=0.5)
        # The gradient is known in closed form, at a third of the cost of autograd through a factor.
        change = (slope.mT.flatten(1)[:, None] @ covariance.flatten(1)[..., None])[:, 0, 0]
        return value + (change - change.detach())

    def at(self, logs: tuple[Tensor, ...]) -> Float[Tensor, "batch"]:
        raw = {
            name: part.reshape(self.get_parameter(name).shape)
            for name, part in zip(self.RAW, logs, strict=False)
        }
        return torch.func.functional_call(self, raw, logs[len(raw) :])


def fit_hyperparameters(
    inputs: Inputs,
    targets: Outputs,
    degree: int,
    least_length: float,
    least_noise: float,
    warm: Hyperparameters | None,
    restart: bool,
    correlation: Float[Tensor, "point point"] | None = None,
) -> Hyperparameters:
    """The best of the fits from `warm` and, with `restart`, from fixed starts.

    `correlation` is that of the sensors' errors, if they are to be fitted too.
    """
    dims, outputs = inputs.shape[1], targets.shape[1]
    sizes = [dims, 1, 1 + degree * dims, 1] + [1] * (correlation is not None)

    def per_parameter(values: tuple[float, ...]) -> Tensor:
        pairs = zip((*values, values[-1]), sizes, strict=False)  # Both noises are treated alike.
        repeated = [value for value, size in pairs for _ in range(size)]
        return tensor(repeated, inputs.device)

    starts = [per_parameter(start).expand(outputs, -1) for start in STARTS] if restart else []
    if warm is not None:
        noises = [warm.noise] if correlation is None else [warm.noise / 10, warm.noise]
        starts.append(torch.column_stack([warm.lengths, warm.signal, warm.trend, *noises]))
    centre, deviation = per_parameter(PRIOR_MEDIAN).log(), per_parameter(PRIOR_LOG_SD)

    @lru_cache(1)
    def evidence_of(*problems: int) -> Evidence:
        own = [problem % outputs for problem in problems]
        errors = None if correlation is None else correlation.expand(outputs, -1, -1)[own]
        return Evidence(inputs, targets.T[own], degree, errors)

    def loss(logs: Tensor, problems: Tensor) -> Tensor:
        evidence = evidence_of(*problems.tolist())
        return ((logs - centre) / deviation).square().sum(1) / 2 - evidence.at(logs.split(sizes, 1))

    low = least_length, LEAST_SIGNAL, LEAST_TREND, least_noise
    bounds = per_parameter(low).log(), per_parameter(HIGH).log()
    rounds = effort().fit_rounds if restart else effort().warm_fit_rounds
    logs, losses = minimise(loss, torch.cat(starts).log(), *bounds, rounds, TOLERANCE)
    best = losses.nan_to_num(math.inf).view(-1, outputs).argmin(0)
    chosen = logs.view(len(starts), outputs, -1).take_along_dim(best[None, :, None], 0)[0]
    lengths, signal, trend, noise, *extra = (part.clone() for part in chosen.exp().split(sizes, 1))
    sensor = extra[0][:, 0] if extra else None
    return Hyperparameters(lengths, signal[:, 0], trend, sum(extra, noise)[:, 0], sensor)
