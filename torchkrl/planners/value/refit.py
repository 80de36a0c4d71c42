"""The paper's refit of the value GP by marginal likelihood, using its Kronecker structure."""

import functools
import math

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.gp.minimise import minimise
from torchkrl.planners.value.support import Support, kronecker_times

PAPER_NOISE = 0.01**2
# Each refit starts from the last, so it needs few.
ROUNDS = 20


def negative_log_likelihood(
    grams: list[Tensor], signal: Tensor, values: Float[Tensor, "support"]
) -> Float[Tensor, ""]:
    """Of values ~ N(0, signal K + noise), for K the Kronecker product of `grams`.

    Differentiating `eigh` fails on repeated eigenvalues, so the eigenvectors are held fixed. That
    leaves the determinant's gradient exact, and the data term is written so that its is too.
    """
    vectors = [torch.linalg.eigh(gram.detach()).eigenvectors for gram in grams]
    diagonals = [(v * (gram @ v)).sum(0) for gram, v in zip(grams, vectors, strict=True)]
    spectrum = signal * functools.reduce(torch.kron, diagonals).clamp(min=0) + PAPER_NOISE
    rotated = kronecker_times([vector.T for vector in vectors], values)
    weights = kronecker_times(vectors, rotated / spectrum.detach())
    covaried = signal * kronecker_times(grams, weights) + PAPER_NOISE * weights
    data_term = weights @ (2 * values - covaried)
    return (data_term + spectrum.log().sum() + len(values) * math.log(math.tau)) / 2


def refit(
    support: Support, lengths: Float[Tensor, "dim"], signal: float, values: Float[Tensor, "support"]
) -> tuple[Float[Tensor, "dim"], float]:
    """The best length scales and signal variance, starting from these."""

    def loss(logs: Tensor, _: Tensor) -> Tensor:
        grams = support.grams(logs[0, :-1].exp())
        return negative_log_likelihood(grams, logs[0, -1].exp(), values)[None]

    def logs(lengths: Tensor, signal: float) -> Tensor:
        return torch.cat([lengths, lengths.new_tensor([signal])]).log()

    low = logs(support.lengths(0.25), PAPER_NOISE)
    high = logs(support.lengths(20.0), 10 * float(values.square().max()) + PAPER_NOISE)
    best = minimise(loss, logs(lengths, signal)[None], low, high, ROUNDS)[0][0].exp()
    return best[:-1].clone(), float(best[-1])
