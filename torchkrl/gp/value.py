"""The value GP: how values at the support points give the expected value of a Gaussian state."""

import dataclasses
import functools
import math
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.gp.minimise import minimise
from torchkrl.gp.support import Factors, States, Support, contract, dense, kronecker_times
from torchkrl.records import record

Values = Float[Tensor, "support"]

SMOOTHING = 0.5
PAPER_NOISE = 0.01**2
GRID_JITTER, SCATTERED_JITTER = 1e-4, 1e-2
# Past this length scale, an angle's kernel would need more than two periodic images.
LONGEST_ANGLE = 1.2


def paper_covariance(support: Support, lengths: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The eigenvalues of K, and the Kronecker factors of its eigenvectors."""
    values, vectors = zip(*map(torch.linalg.eigh, support.grams(lengths)), strict=True)
    return functools.reduce(torch.kron, values).clamp(min=0), list(vectors)


@record
class Interpolator:
    """E V(s') = contract(weights(s'), coefficients(V)), under one of three value steps.

    paper: W (K + jitter)^-1 V.
    stabilised: the state is blurred by half the spacing, and each row of weights sums to 1.
    safe: weights that are also never negative, so that evaluation cannot diverge.

    Between scattered points the sum of a row of W K^-1 can come near zero. There W and K are each
    divided by their own row sums, which are positive, and which has the same effect.
    """

    support: Support
    step: str
    lengths: Float[Tensor, "dim"]
    jitter: float

    @classmethod
    def initial(cls, support: Support, step: str) -> "Interpolator":
        jitter = GRID_JITTER if support.is_grid else SCATTERED_JITTER
        return cls(support, step, support.spacing.minimum(_longest(support)), jitter)

    @cached_property
    def _spectrum(self) -> tuple[Tensor, list[Tensor]]:
        return paper_covariance(self.support, self.lengths)

    @cached_property
    def _gram(self) -> Float[Tensor, "support support"]:
        """The map from coefficients to the values at the support points."""
        gram = functools.reduce(torch.kron, self.support.grams(self.lengths))
        if self.step == "paper" or self.support.is_grid:
            gram.diagonal().add_(self.jitter)
            return gram
        gram /= gram.sum(1, keepdim=True) * (1 + self.jitter)
        gram.diagonal().add_(self.jitter / (1 + self.jitter))
        return gram

    @cached_property
    def _lu(self) -> tuple[Tensor, Tensor]:
        return torch.linalg.lu_factor(self._gram)

    @cached_property
    def unit(self) -> Values:
        """The coefficients of V = 1."""
        return self.coefficients(torch.ones_like(self.support.points[:, 0]))

    @cached_property
    def axis_inverses(self) -> list[Tensor]:
        grams = self.support.grams(self.lengths)
        return [torch.linalg.inv(gram + self.jitter * gram.diag().diag()) for gram in grams]

    def coefficients(self, values: Values) -> Values:
        if self.step == "safe":
            return values
        if not self.support.is_grid:
            return torch.linalg.lu_solve(*self._lu, values[:, None])[:, 0]
        spectrum, vectors = self._spectrum
        rotated = kronecker_times([vector.T for vector in vectors], values)
        return kronecker_times(vectors, rotated / (spectrum + self.jitter))

    def weights(self, mean: States, variance: States) -> Factors:
        support = self.support
        mean = support.box.clamped(mean)
        if self.step == "paper":
            return support.expected_kernel(mean, variance, self.lengths)
        factors = support.expected_kernel(
            mean, variance + (SMOOTHING * support.spacing) ** 2, self.lengths
        )
        if support.is_grid and self.step == "stabilised":
            return [factors[0] / contract(factors, self.unit)[:, None], *factors[1:]]
        if support.is_grid:
            pairs = zip(factors, self.axis_inverses, strict=True)
            factors = [(factor @ inverse).clamp(min=0.0) for factor, inverse in pairs]
        return [factor / factor.sum(1, keepdim=True) for factor in factors]

    def evaluate(self, weights: Factors, discount: Values, rewards: Values) -> Values:
        """V = (I - discount W K^-1)^-1 R, as K (K - discount W)^-1 R, which spares a product."""
        system = dense([weights[0] * -discount[:, None], *weights[1:]])
        if self.step == "safe":
            system.diagonal().add_(1.0)
            return torch.linalg.solve_ex(system, rewards).result
        return self._gram @ torch.linalg.solve_ex(system.add_(self._gram), rewards).result

    def refitted(self, values: Values) -> "Interpolator":
        """The paper's refit of the length scales and signal variance by marginal likelihood."""
        support = self.support

        def loss(logs: Tensor) -> Tensor:
            lengths, signal = logs[0, :-1].exp(), logs[0, -1].exp()
            return _negative_log_likelihood(support.grams(lengths), signal, values)[None]

        low = torch.cat([support.spacing / 4, values.new_tensor([PAPER_NOISE])])
        high = torch.cat([_longest(support), values.square().max()[None] * 10 + PAPER_NOISE])
        start = torch.cat([self.lengths, values.new_tensor([PAPER_NOISE / self.jitter])])
        best = minimise(loss, start.log()[None], low.log(), high.log(), 20)[0][0].exp()
        return dataclasses.replace(self, lengths=best[:-1], jitter=PAPER_NOISE / float(best[-1]))


def _longest(support: Support) -> Tensor:
    box = support.box
    spans = [high - low for low, high in zip(box.low, box.high, strict=True)]
    longest = [LONGEST_ANGLE if dim in box.angles else span for dim, span in enumerate(spans)]
    return support.spacing.new_tensor(longest)


def _negative_log_likelihood(grams: list[Tensor], signal: Tensor, values: Values) -> Tensor:
    """Of values ~ N(0, signal K + noise), with the right gradient.

    Differentiating `eigh` fails on K's repeated eigenvalues, so the eigenvectors are held fixed:
    that is exact to first order for the determinant, and the data term is written at its optimum.
    """
    vectors = [torch.linalg.eigh(gram.detach()).eigenvectors for gram in grams]
    diagonals = [
        (vector * (gram @ vector)).sum(0) for gram, vector in zip(grams, vectors, strict=True)
    ]
    spectrum = signal * functools.reduce(torch.kron, diagonals).clamp(min=0) + PAPER_NOISE
    rotated = kronecker_times([vector.T for vector in vectors], values)
    weights = kronecker_times(vectors, rotated / spectrum.detach())
    covaried = signal * kronecker_times(grams, weights) + PAPER_NOISE * weights
    data_term = weights @ (2 * values - covaried)
    return (data_term + spectrum.log().sum() + len(values) * math.log(math.tau)) / 2


@record
class ValueFunction:
    interpolator: Interpolator
    values: Values

    @cached_property
    def coefficients(self) -> Values:
        return self.interpolator.coefficients(self.values)

    def expected(self, mean: States, variance: States) -> Float[Tensor, "query"]:
        return contract(self.interpolator.weights(mean, variance), self.coefficients)
