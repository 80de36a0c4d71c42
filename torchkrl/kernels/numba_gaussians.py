"""Gaussian features of one replica as compiled loops. `gaussians.py` is the reference."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from torchkrl.kernels.expansion import KernelExpansion
from torchkrl.kernels.gaussians import LEAST_EXPONENT, Gaussians
from torchkrl.numba_math import compiled, exp, sin
from torchkrl.spaces import as_array

Points = Float[np.ndarray, "point dim"]
Scaled = Float[np.ndarray, "image scaled point"]
Vector = Float[np.ndarray, "feature"]
Bound = Float[np.ndarray, "2 scaled feature"]  # The centres, then -1 / (2 width^2).


class Metric(NamedTuple):
    """A set of `Gaussians` and its `Scaling`. Symmetric kernels see two images of a point."""

    sources: Int[np.ndarray, "scaled"]
    angles: int
    shift: Float[np.ndarray, "replica scaled"]
    divisor: Float[np.ndarray, "replica scaled"]
    precisions: Float[np.ndarray, "kind scaled"]
    images: int
    least_exponent: float

    @classmethod
    def of(cls, expansion: KernelExpansion) -> "Metric":
        kernel, scaling = expansion.kernel, expansion.scaling
        assert isinstance(kernel, Gaussians)
        tables = scaling.shift[:, 0], scaling.divisor[:, 0], kernel.precisions(scaling)
        shift, divisor, precisions = map(as_array, tables)
        sources, angles = np.array(scaling.sources), len(scaling.angles)
        return cls(sources, angles, shift, divisor, precisions, 1 + kernel.even, LEAST_EXPONENT)


@compiled
def scale(metric: Any, replica: int, points: Points) -> Scaled:
    size = len(metric.sources)
    scaled = np.empty((metric.images, size, len(points)))
    for image in range(metric.images):
        for e in range(size):
            out, source = scaled[image, e], metric.sources[e]
            for i in range(len(out)):
                out[i] = (1 - 2 * image) * points[i, source]
            if e >= size - 2 * metric.angles:
                quarter = np.pi / 2 * (e < size - metric.angles)  # Cosines come before sines.
                for i in range(len(out)):
                    out[i] = sin(out[i] + quarter)
            shift, divisor = metric.shift[replica, e], metric.divisor[replica, e]
            for i in range(len(out)):
                out[i] = (out[i] - shift) / divisor
    return scaled


@compiled
def bind(metric: Any, replica: int, centres: Points, kinds: Int[np.ndarray, "feature"]) -> Bound:
    scaled = scale(metric, replica, centres)
    bound = np.empty((2, scaled.shape[1], len(centres)))
    for e in range(scaled.shape[1]):
        for j in range(len(centres)):
            bound[0, e, j], bound[1, e, j] = scaled[0, e, j], metric.precisions[kinds[j], e] / -2
    return bound


@compiled(_nrt=False)
def features_at(
    out: Vector, bound: Bound, scaled: Scaled, point: int, least: float, exponents: Vector
) -> None:
    """Write every feature's value at one point. `exponents` is room to work in."""
    for image in range(len(scaled)):
        for e in range(scaled.shape[1]):
            x = scaled[image, e, point]
            for j in range(len(out)):
                gap = x - bound[0, e, j]
                exponents[j] = bound[1, e, j] * gap * gap + (exponents[j] if e else 0.0)
        for j in range(len(out)):
            value = exp(least if exponents[j] < least else exponents[j])
            out[j] = out[j] + value if image else value
