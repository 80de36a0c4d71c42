"""Stability and margins of linear loops, which are opened at the actions."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Complex, Float, Int

from torchkrl.tuning.linear import Array, Feedback, Response

# A margin is sought among these factors on the gain, and these added dead times in steps.
FACTORS, DELAYS = np.geomspace(1, 1000, 25), np.r_[0, np.geomspace(0.25, 1000, 30)]
BISECTIONS = 7


def product(left: Array, right: Array) -> Array:
    """Of many matrices. For the smallest, `@` would spend its time on each call to BLAS."""
    if left.shape[-1] > 3:
        return left @ right
    total = left[..., :1] * right[..., :1, :]
    for k in range(1, left.shape[-1]):
        total += left[..., k, None] * right[..., k, None, :]
    return total


def inverses(matrices: Array) -> Array:
    return 1 / matrices if matrices.shape[-1] == 1 else np.linalg.inv(matrices)


def determinants(matrices: Array) -> Array:
    return matrices[..., 0, 0] if matrices.shape[-1] == 1 else np.linalg.det(matrices)


def largest_singular_values(matrices: Array) -> Array:
    if matrices.shape[-1] == 1:
        return abs(matrices[..., 0, 0])
    return np.linalg.eigvalsh(matrices @ matrices.conj().swapaxes(-1, -2))[..., -1] ** 0.5


def _peaks(matrices: Complex[Array, "*loop frequency row column"]) -> Float[Array, "*loop"]:
    """Sums of the singular values' powers bound the largest, which rules out most frequencies."""
    if matrices.shape[-1] == 1:
        return abs(matrices).max((-1, -2, -3))
    squares = product(matrices, matrices.conj().swapaxes(-1, -2))
    fourth, second = (abs(squares) ** 2).sum((-1, -2)), squares.trace(0, -1, -2).real
    rivals = fourth**0.5 >= (fourth / second).max(-1, keepdims=True) * (1 - 1e-9)
    sizes = np.zeros(rivals.shape)
    sizes[rivals] = largest_singular_values(matrices[rivals])
    return sizes.max(-1)


def _balanced(matrices: Complex[Array, "*loop row column"]) -> Complex[Array, "*loop row column"]:
    """Under the diagonal scaling of Osborne's method, which brings the largest singular value near
    to the structured one. That still covers a change in any one action, or in several."""
    size = matrices.shape[-1]
    squares, scales = abs(matrices) ** 2 * (1 - np.eye(size)) + 1e-12, np.ones(matrices.shape[:-1])
    for i in [*range(size)] * (size - 1):
        column, row = (squares[..., i] * scales).sum(-1), (squares[..., i, :] / scales).sum(-1)
        scales[..., i] = (column / row) ** 0.5
    return matrices * (scales[..., :, None] / scales[..., None, :]) ** 0.5


def is_stable(
    polynomial: Complex[Array, "*loop frequency"], spare: Int[Array, "*#loop"]
) -> Bool[Array, "*loop"]:
    """Nyquist's criterion: the characteristic polynomial in 1 / z does not wind round zero.

    A draw may have `spare` unstable poles that its zeros all but cancel. No controller could have
    held such a plant while it was logged, so they count as stable.
    """
    turns = np.angle(polynomial[..., 1:] * polynomial[..., :-1].conj()).sum(-1)
    roots = np.round(abs(turns) / np.pi)
    return (roots == 0) | (roots == spare)


class Closed:
    """Each controller on each plant. Results are [control, plant, ...]."""

    def __init__(self, feedback: Feedback, response: Response) -> None:
        self.own, self.answer, self.response = *(x[:, None] for x in feedback), response
        self.around = product(self.answer, response.gains)
        self.difference = self.own + self.around
        self.stable = is_stable(determinants(self.difference) * response.phases, response.spare)

    @cached_property
    def inverse(self) -> Complex[Array, "control plant frequency action action"]:
        return inverses(self.difference)

    @cached_property
    def sensitivity(self) -> Complex[Array, "control plant frequency action action"]:
        return product(self.inverse, self.own)

    @cached_property
    def scaled(self) -> Complex[Array, "control plant frequency action action"]:
        """With actions to spare, the sensitivity's size would depend on their ranges."""
        spare = self.answer.shape[-2] > self.answer.shape[-1]
        return _balanced(self.sensitivity) if spare else self.sensitivity

    def peaks(self) -> Float[Array, "control plant"]:
        """Of the sensitivity's largest singular value. An unstable loop's is infinite."""
        return np.where(self.stable, _peaks(self.scaled), np.inf)

    def _first_unstable(self, changes: Array, factor: Callable[[Array], Array]) -> Array:
        """The least change whose `factor` on all actions makes each loop unstable."""
        loci = np.linalg.eigvals(product(inverses(self.own), self.around))
        open_loop = determinants(self.own) * self.response.phases

        def holds(change: Array) -> Array:
            return is_stable(
                open_loop * (1 + factor(change)[..., None] * loci).prod(-1), self.response.spare
            )

        lost = np.array([~holds(np.array([change])) for change in changes])
        first = lost.argmax(0)
        low, high = changes[(first - 1).clip(0)], changes[first]
        for _ in range(BISECTIONS):
            held = holds((middle := (low + high) / 2)[..., None])
            low, high = np.where(held, middle, low), np.where(held, high, middle)
        return np.where(lost.any(0), low, np.inf)

    def margins(self, back: Complex[Array, "frequency"]) -> dict[str, Array]:
        def delayed(steps: Array) -> Array:
            whole, part = np.divmod(steps, 1)
            return np.exp(whole * np.log(back)) * (1 - part + part * back)

        return {
            "sensitivity_peak": self.peaks(),
            "gain_margin": self._first_unstable(FACTORS, lambda gain: gain),
            "lower_gain_margin": 1 / self._first_unstable(FACTORS, lambda gain: 1 / gain),
            "delay_margin_steps": self._first_unstable(DELAYS, delayed),
        }
