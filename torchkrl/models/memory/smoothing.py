"""Fitting a model's law and the true readings together: regression with errors in variables.

The readings y are the true ones x plus noise of variance R, and each step of x misses the law by
noise of variance Q. Linearised about x, the steps' errors have the covariance Q + B R B', which is
banded. So each Gauss-Newton iteration is generalised least squares, in time linear in the rows.
With a large Q this is the one-step fit, and with a small one the fit of a free run. No trajectory
is ever simulated, so none can diverge.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from scipy.linalg import lapack
from torch import Tensor
from torch.nn.functional import pad

from torchkrl.gp.regression import GaussianProcess, Weights
from torchkrl.models.gp_dynamics import unless_rare
from torchkrl.models.learned import LearnedDynamics
from torchkrl.models.memory.lags import Lags
from torchkrl.models.memory.series import Series

Signals = Float[Tensor, "row reading"]

# An iteration that moves the readings by less than this share of their noise ends the fit.
CONVERGED = 0.02
# Under a known law, so many iterations find the true readings.
SMOOTHINGS = 3
# Of a step's variance: below it, rounding would decide.
LEAST_NOISE = 1e-12
# The values of Q / R among which the likelihood chooses.
RATIOS = tuple(10.0**power for power in (4, 1, 0, -1, -2, -3, -4, -5, -6, -8))
# The prior deviation of a wrong start's effect, in steps.
START_SCALE = 3.0


class Estimate(NamedTuple):
    """True readings, the law's slopes at them, and the sum of Q and R."""

    readings: Signals
    slopes: Float[Tensor, "row reading measured"]
    noise: Float[Tensor, "reading"]

    @classmethod
    def first(cls, lags: Lags, series: Series) -> "Estimate":
        readings = series.readings
        noise = readings.diff(dim=0)[series.left[:-1] > 0].square().mean(0).clamp(min=1e-100)
        return cls(readings, readings.new_zeros(*readings.shape, lags.measured), noise)


class Errors:
    """The steps' errors, linearised about an estimate. Rows that are not `used` have none."""

    def __init__(self, lags: Lags, series: Series, estimate: Estimate, used: Tensor) -> None:
        self.lags, self.series, self.estimate, self.used = lags, series, estimate, used
        slopes = estimate.slopes.unflatten(2, (-1, lags.readings))
        identity = torch.ones_like(estimate.noise).diag()
        # Entry k is the derivative of row t's error by x[t + 1 - k].
        by_readings = -slopes
        by_readings[:, :, 0] -= identity
        by_readings[:, :, :-1] -= slopes[:, :, 1:]
        by_readings[:, :, 1:] += 2 * slopes[:, :, 1:]
        first = identity[:, None].expand(len(slopes), -1, -1, -1)
        self.blocks = torch.cat([first, by_readings], 2) * used[:, None, None, None]

    @cached_property
    def targets(self) -> Signals:
        """The changes that the law must explain, with the readings' noise put back."""
        true = self.estimate.readings
        noise = self.series.readings - true
        lagged = torch.stack([noise.roll(k - 1, 0) for k in range(self.blocks.shape[2])], 1)
        steps = (true.roll(-1, 0) - true) * self.used[:, None]
        return steps + (self.blocks * lagged[:, None]).sum((2, 3))

    def bands(self, sensor: Tensor) -> Float[Tensor, "row lag reading reading"]:
        """Entry [t, j] is the block of B R B' between rows t + j and t."""
        blocks, count = self.blocks, self.blocks.shape[2]
        weighted, later = blocks * sensor, pad(blocks, (0, 0, 0, 0, 0, 0, 0, count))
        return torch.stack(
            [
                later[j : j + len(blocks), :, j:].flatten(2)
                @ weighted[:, :, : count - j].flatten(2).mT
                for j in range(count)
            ],
            1,
        )

    def factor(self, process: Tensor, sensor: Tensor) -> np.ndarray:
        """The Cholesky factor of the errors' covariance, in LAPACK's banded form."""
        bands, size = self.bands(sensor), len(sensor)
        bands[:, 0] += process.where(self.used[:, None], 1.0).diag_embed()
        columns = pad(bands.flatten(1, 2), (0, 0, 0, size))
        width = bands.shape[1] * size
        banded = torch.stack([columns[:, i : i + width, i] for i in range(size)], 1).flatten(0, 1)
        factor, failed = lapack.dpbtrf(banded.cpu().numpy().T, lower=1)
        return factor * np.nan if failed else factor

    def true_readings(self, factor: np.ndarray, white: Tensor, sensor: Tensor) -> Signals:
        """The likeliest, given the whitened residuals."""
        forces = whitened(factor, white.reshape(-1, 1), "T").view_as(self.targets)
        pulls = (self.blocks * forces[..., None, None]).sum(1)
        total = sum(pulls[:, k].roll(1 - k, 0) for k in range(pulls.shape[1]))
        return self.series.readings - sensor * total


def whitened(factor: np.ndarray, columns: Tensor, transposed: str = "N") -> Tensor:
    solved = lapack.dtbtrs(factor, columns.cpu().numpy(), "L", transposed)[0]
    return torch.from_numpy(solved).to(columns.device)


class Fit:
    """The regression at one estimate, with Q = `ratio` R. `gp` gives the centres and the prior.

    Where hidden lags start is unknown, so each stretch gets terms of its own that decay as they do.
    """

    def __init__(
        self,
        lags: Lags,
        series: Series,
        gp: GaussianProcess,
        estimate: Estimate,
        ratio: float | Float[Tensor, "reading"],
        used: Bool[Tensor, "row"],
    ) -> None:
        self.lags, self.series, self.gp, self.estimate = lags, series, gp, estimate
        self.ratio, self.used = ratio, used
        self.process, self.sensor = (estimate.noise * x / (1 + ratio) for x in (ratio, 1))
        self.errors = Errors(lags, series, estimate, used)
        self.factor = self.errors.factor(self.process, self.sensor)

        self.inputs = lags.regressors(*lags.along(series._replace(readings=estimate.readings)))
        features, self._to_weights = gp.features((self.inputs - gp.input_mean) / gp.input_scale)
        size, rows = lags.readings, len(used)
        self._starts = _decays(lags, series)
        features = torch.cat([features, self._starts.expand(size, -1, -1)], 1)
        columns = features.new_zeros(size * features.shape[1] + 1, rows, size)
        for dim, block in enumerate(columns[:-1].chunk(size)):
            block[..., dim] = features[dim] * (gp.target_scale[dim] * used)
        columns[-1] = self.errors.targets - gp.target_mean * used[:, None]
        self.white = whitened(self.factor, columns.flatten(1).T)
        self.gram = self.white.T @ self.white
        self.coefficients = self._solve(self.gram)
        combination = pad(-self.coefficients, (0, 1), value=1.0)
        self.residuals = (combination @ columns.flatten(1)).view(rows, size)
        self.innovations = (self.white @ combination).view(rows, size)

    def _solve(self, gram: Tensor) -> Tensor:
        system = gram[:-1, :-1] + torch.ones_like(gram[0, 1:]).diag()
        return torch.linalg.solve_ex(system, gram[:-1, -1]).result

    def _weights(self, coefficients: Tensor) -> Float[Tensor, "reading centre"]:
        own = coefficients.view(self.lags.readings, -1, 1)[:, : len(self.gp.inputs)]
        return self._to_weights(own)

    @cached_property
    def weights(self) -> Float[Tensor, "reading centre"]:
        return self._weights(self.coefficients)

    def root(self) -> Float[Tensor, "reading centre normal"]:
        """A square root of the weights' posterior covariance."""
        size, centres = self.lags.readings, len(self.gp.inputs)
        # Where the data is exact, rounding can leave this matrix indefinite.
        values, vectors = torch.linalg.eigh(self.gram[:-1, :-1].nan_to_num(0, 0, 0))
        root = (vectors * (1 + values.clamp(min=0)).rsqrt()).unflatten(0, (size, -1))[:, :centres]
        square = torch.linalg.qr(root.flatten(0, 1).T, "r").R.T.unflatten(0, (size, centres))
        return torch.linalg.solve_triangular(self.gp.kernel_factor().mT, square, upper=True)

    def weights_without(self, folds: int) -> Weights:
        """With each of so many blocks of time left out, by one Newton step from the whole fit."""
        parts = self.white.unflatten(0, (-1, self.lags.readings)).tensor_split(folds)
        grams = (self.gram - part.flatten(0, 1).T @ part.flatten(0, 1) for part in parts)
        return torch.stack([self._weights(self._solve(gram)) for gram in grams])

    @property
    def targets(self) -> Signals:
        """What the law alone must explain."""
        starts = self.coefficients.view(self.lags.readings, -1)[:, len(self.gp.inputs) :]
        return self.errors.targets - (starts @ self._starts).T * self.gp.target_scale

    def _likelihood(self, factor: np.ndarray, innovations: Signals) -> tuple[Tensor, Tensor]:
        """For each reading: the factor that its noise lacks, and the deviance with that factor."""
        misfit = (innovations.square().sum(0) / self.used.sum()).clamp(min=1e-30)
        volume = innovations.new_tensor(np.log(factor[0])).view_as(innovations).sum(0)
        return misfit, (self.used.sum() * misfit.log() + 2 * volume).nan_to_num(torch.inf)

    @cached_property
    def misfit(self) -> Float[Tensor, "reading"]:
        return self._likelihood(self.factor, self.innovations)[0]

    @cached_property
    def deviance(self) -> float:
        """Minus twice the log likelihood."""
        return float(self._likelihood(self.factor, self.innovations)[1].sum())

    def likeliest_noise(self) -> tuple[Tensor, Tensor]:
        """Each reading's Q and R, given the law."""
        total, found = self.estimate.noise * self.misfit, []
        for ratio in RATIOS:
            shares = total.new_tensor([[ratio], [1.0]]) / (1 + ratio)
            factor = self.errors.factor(*(shares * total))
            innovations = whitened(factor, self.residuals.reshape(-1, 1)).view_as(self.residuals)
            misfit, deviance = self._likelihood(factor, innovations)
            found.append(torch.cat([deviance[None], shares * total * misfit]))
        table = torch.stack(found)
        _, process, sensor = table.take_along_dim(table[:, :1].argmin(0, keepdim=True), 0)[0]
        return process, sensor

    def improved(self) -> Estimate:
        lags, gp = self.lags, self.gp
        readings = self.errors.true_readings(self.factor, self.innovations, self.sensor)
        states, actions = lags.along(self.series._replace(readings=readings))
        slopes = gp.varied(self.weights[None]).mean_and_slopes(lags.regressors(states, actions))[1]
        least = LEAST_NOISE * gp.target_scale.square() + 1e-100
        noise = (self.estimate.noise * self.misfit).maximum(least)
        return Estimate(readings, lags.by_state(states, slopes)[..., : lags.measured], noise)

    def converged(self, iterations: int) -> "Fit":
        """After Gauss-Newton iterations, with a shorter step each time that one fits worse."""
        fit, length = self, 1.0
        for _ in range(iterations):
            old, new = fit.estimate, fit.improved()
            moved = ((new.readings - old.readings).square().mean(0) / new.noise).max().sqrt()
            readings, slopes = (a.lerp(b, length) for a, b in zip(old[:2], new[:2], strict=True))
            estimate = Estimate(readings, slopes, new.noise)
            tried = Fit(fit.lags, fit.series, fit.gp, estimate, fit.ratio, fit.used)
            if tried.deviance == torch.inf or not tried.misfit.isfinite().all():
                break
            settled = moved < CONVERGED and abs(tried.deviance - fit.deviance) < 1
            length = length / 2 if tried.deviance > fit.deviance + 1 else min(1.5 * length, 1.0)
            fit = tried
            if settled:
                break
        return fit


def _decays(lags: Lags, series: Series) -> Float[Tensor, "term row"]:
    """For each stretch and each hidden lag, the way in which a wrong start dies away."""
    poles = series.readings.new_tensor(sorted(set(lags.poles)))
    if not len(poles):
        return series.readings.T[:0]
    stretch = (series.age == 0).cumsum(0) - 1
    own = stretch == stretch.unique()[:, None]
    return (START_SCALE * poles[:, None, None] ** series.age * own).flatten(0, 1)


def steps_used(lags: Lags, series: Series, first: int = 0) -> Bool[Tensor, "row"]:
    """Those with all their past and `first` rows behind them, and that do not end at a bound."""
    space = lags.encoding.space
    low, high = space.bounds(series.age.device)
    after = series.readings.roll(-1, 0)
    bounded = ((after == low) | (after == high)).any(1)
    return (series.age >= max(lags.rows, first)) & (series.left > 0) & unless_rare(~bounded)


def smoothed(model: LearnedDynamics, series: Series) -> Series:
    """With the likeliest true readings in place of the measured ones."""
    lags, true, used = model.lags, series, steps_used(model.lags, series)
    least = LEAST_NOISE * model.typical_change.square() + 1e-100
    for _ in range(SMOOTHINGS):
        change, slopes = model.change_and_slopes(*lags.along(true))
        estimate = Estimate(true.readings, slopes[..., : lags.measured], model.sensor)
        errors = Errors(lags, series, estimate, used)
        factor = errors.factor(model.process + least, model.sensor)
        white = whitened(factor, (errors.targets - change * used[:, None]).reshape(-1, 1))
        readings = errors.true_readings(factor, white, model.sensor)
        true = series._replace(readings=readings.where(readings.isfinite(), series.readings))
    return true
