"""The value GP: how values at the support points give the expected value of a Gaussian state."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.planners.value.quadratic import Quadratic
from torchkrl.planners.value.refit import PAPER_NOISE, refit
from torchkrl.planners.value.support import (
    Factors,
    States,
    Support,
    contract,
    dense,
    kronecker_times,
)
from torchkrl.records import record
from torchkrl.spaces import embed_angles

Values = Float[Tensor, "support"]

VALUE_STEPS = ("paper", "stabilised", "safe")
# The paper's noise variance, for a signal variance of 1.
GRID_JITTER = 1e-4
# The prior variance of each quadratic term, over that of the kernel.
TREND_VARIANCE = 10.0
# Kernel lengths in spacings, each with its jitter: two for any task, and one beside a prior mean.
SHARP, SMOOTH, WITH_PRIOR = (0.8, 0.01), (1.5, 0.1), (3.0, 0.1)


@record("interpolator")
class Interpolator(ABC):
    """E V(s') = contract(weights(s'), coefficients(V)). Each subclass is one value step."""

    step: ClassVar[str]
    # Whether a policy's values come from one linear solve, or from sweeps held within bounds.
    direct: ClassVar[bool] = True

    support: Support
    lengths: Float[Tensor, "dim"]
    jitter: float

    @property
    def extrapolates(self) -> bool:
        """Whether values keep a slope outside the support's box."""
        return False

    @abstractmethod
    def weights(self, mean: States, variance: States) -> Factors: ...

    @cached_property
    def gram(self) -> Float[Tensor, "support support"]:
        """K + jitter, which maps coefficients to the values at the support points."""
        gram = functools.reduce(torch.kron, self.support.grams(self.lengths))
        gram.diagonal().add_(self.jitter)
        return gram

    @cached_property
    def spectrum(self) -> tuple[Tensor, list[Tensor]]:
        """The eigenvalues of `gram`, and the Kronecker factors of its eigenvectors."""
        values, vectors = zip(
            *map(torch.linalg.eigh, self.support.grams(self.lengths)), strict=True
        )
        return functools.reduce(torch.kron, values).clamp(min=0) + self.jitter, list(vectors)

    def coefficients(self, values: Values) -> Tensor:
        eigenvalues, vectors = self.spectrum
        rotated = kronecker_times([vector.T for vector in vectors], values)
        return kronecker_times(vectors, rotated / eigenvalues)

    def solve(self, weights: Factors, discount: Values, rewards: Values) -> Values:
        """V = (I - discount W K^-1)^-1 R, as K (K - discount W)^-1 R, which spares a product."""
        system = dense([weights[0] * -discount[:, None], *weights[1:]]).add_(self.gram)
        return self.gram @ torch.linalg.solve(system, rewards)

    def refitted(self, values: Values) -> "Interpolator":
        return self

    def _kernel(self, mean: States, variance: States) -> Factors:
        return self.support.expected_kernel(self.support.box.clamped(mean), variance, self.lengths)

    def _smoothed_kernel(self, mean: States, variance: States) -> Factors:
        return self._kernel(mean, variance + (self.support.spacing / 2).square())


@record("paper_step")
class PaperStep(Interpolator):
    """W K^-1 V as printed, with the kernel refitted to each new V."""

    step = "paper"

    def weights(self, mean: States, variance: States) -> Factors:
        return self._kernel(mean, variance)

    def refitted(self, values: Values) -> "PaperStep":
        lengths, signal = refit(self.support, self.lengths, PAPER_NOISE / self.jitter, values)
        return dataclasses.replace(self, lengths=lengths, jitter=PAPER_NOISE / signal)


@record("grid_step")
class GridStep(Interpolator):
    """A fixed kernel, a state smoothed by half the spacing, and rows of W K^-1 that sum to 1."""

    step = "stabilised"

    @cached_property
    def unit(self) -> Values:
        return self.coefficients(torch.ones_like(self.support.points[:, 0]))

    def weights(self, mean: States, variance: States) -> Factors:
        first, *others = factors = self._smoothed_kernel(mean, variance)
        return [first / contract(factors, self.unit)[:, None], *others]


@record("scattered_step")
class ScatteredStep(Interpolator):
    """A fixed kernel, plus a quadratic trend that is read at the state's mean.

    Irregular points bend a kernel's interpolant by more than a short step moves the state. The
    trend makes the slope right, and the slope is what the greedy action follows.
    """

    step = "stabilised"
    direct = False

    prior: Quadratic | None  # The GP's prior mean.

    @property
    def extrapolates(self) -> bool:
        return self.prior is not None

    @cached_property
    def frame(self) -> tuple[Tensor, Tensor]:
        embedded = embed_angles(self.support.points, self.support.box.angles)
        return embedded.mean(0), embedded.std(0).clamp(min=1e-300)

    def _trend(self, states: States) -> Float[Tensor, "query term"]:
        middle, deviation = self.frame
        linear = (embed_angles(states, self.support.box.angles) - middle) / deviation
        products = [linear[:, i:] * linear[:, i, None] for i in range(linear.shape[1])]
        return torch.cat([torch.ones_like(linear[:, :1]), linear, *products], 1)

    @cached_property
    def prior_values(self) -> Values:
        assert self.prior is not None
        return self.prior(self.support.points)

    @cached_property
    def solver(self) -> Float[Tensor, "coefficient support"]:
        trend = self._trend(self.support.points)
        covariance = torch.addmm(self.gram, trend, trend.T, alpha=TREND_VARIANCE)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
        return torch.cat([inverse, TREND_VARIANCE * trend.T @ inverse])

    def coefficients(self, values: Values) -> Tensor:
        if self.prior is None:
            return self.solver @ values
        return torch.cat([self.solver @ (values - self.prior_values), torch.ones_like(values[:1])])

    def weights(self, mean: States, variance: States) -> Factors:
        trend = self._trend(self.support.box.clamped(mean))
        guess = [] if self.prior is None else [self.prior(mean)[:, None]]
        return [torch.cat([*self._kernel(mean, variance), trend, *guess], 1)]


@record("quadratic_step")
class QuadraticStep(Interpolator):
    """The value GP's prior mean alone."""

    step = "stabilised"
    direct = False

    prior: Quadratic

    @property
    def extrapolates(self) -> bool:
        return True

    def coefficients(self, values: Values) -> Tensor:
        return torch.ones_like(values[:1])

    def weights(self, mean: States, variance: States) -> Factors:
        return [self.prior(mean)[:, None]]


@record("safe_step")
class SafeStep(Interpolator):
    """Weights that sum to 1 and are never negative, so that evaluation cannot diverge."""

    step = "safe"

    @cached_property
    def gram(self) -> Tensor:
        return torch.ones_like(self.support.points[:, 0]).diag()

    @cached_property
    def inverses(self) -> list[Tensor]:
        grams = self.support.grams(self.lengths)
        return [torch.linalg.inv(gram + self.jitter * gram.diag().diag()) for gram in grams]

    def coefficients(self, values: Values) -> Tensor:
        return values

    def weights(self, mean: States, variance: States) -> Factors:
        factors = self._smoothed_kernel(mean, variance)
        if self.support.is_grid:
            pairs = zip(factors, self.inverses, strict=True)
            factors = [(factor @ inverse).clamp(min=0.0) for factor, inverse in pairs]
        return [factor / factor.sum(1, keepdim=True) for factor in factors]


def interpolators(
    support: Support, step: str, guesses: Sequence[Quadratic] = ()
) -> list[Interpolator]:
    """The ways to take a value step on this support, of which the planner keeps the best."""
    if step == "paper":
        return [PaperStep(support, support.lengths(1.0), GRID_JITTER)]
    if step == "safe":
        return [SafeStep(support, support.lengths(1.0 if support.is_grid else 0.3), GRID_JITTER)]
    if support.is_grid:
        return [GridStep(support, support.lengths(1.0), GRID_JITTER)]
    kernels = [(*SHARP, None), (*SMOOTH, None), *((*WITH_PRIOR, prior) for prior in guesses[:1])]
    return [
        *(
            ScatteredStep(support, support.lengths(n), jitter, prior)
            for n, jitter, prior in kernels
        ),
        *(QuadraticStep(support, support.spacing, 0.0, prior) for prior in guesses),
    ]


@record("value_function")
class ValueFunction:
    """Values at the support points, and the way to interpolate them."""

    interpolator: Interpolator
    values: Values

    @cached_property
    def coefficients(self) -> Tensor:
        return self.interpolator.coefficients(self.values)

    def expected(self, mean: States, variance: States) -> Float[Tensor, "query"]:
        return contract(self.interpolator.weights(mean, variance), self.coefficients)
