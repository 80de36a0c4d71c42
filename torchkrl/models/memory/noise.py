"""What a law leaves unexplained: the sensors' noise, white process noise, and a wandering load."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchkrl.models.memory.likelihood import LEAST, MOST, Array, Equation, Law, Shape

# Errors below this share of a typical step are all as good as none.
NEGLIGIBLE = 0.003


class Noise(NamedTuple):
    """Variances for each reading. At each step the load shrinks to `persistence` of itself, and
    takes a random step of variance `drift`."""

    process: Float[Tensor, "reading"]
    sensor: Float[Tensor, "reading"]
    drift: Float[Tensor, "reading"]
    persistence: Float[Tensor, "reading"]

    @classmethod
    def of(cls, laws: Sequence[Law], device: torch.device) -> "Noise":
        process, drift = np.exp([law.noise[:2] for law in laws]).T
        sensor = np.array([law.sensor for law in laws]) + 1e-100
        parts = process * sensor, sensor, drift * sensor, [law.persistence for law in laws]
        return cls._make(torch.tensor(np.array(parts), device=device))

    def scaled(self, factor: Float[Tensor, "reading"]) -> "Noise":
        return Noise._make([*(variance * factor for variance in self[:3]), self.persistence])

    def logarithms(self) -> Array:
        """[reading, 3], as a `Law` takes them."""
        parts = self.process / self.sensor, self.drift / self.sensor, -1 / self.persistence.log()
        return torch.stack(parts, 1).log().cpu().numpy().clip(LEAST, MOST)


def white_noise(laws: Sequence[Law], device: torch.device) -> Noise:
    """The likeliest for these laws, if there is no load."""

    def likeliest(law: Law) -> Law:
        each = (law.at(law.slopes, np.r_[ratio, LEAST[1:]]) for ratio in np.arange(-22.0, 11, 2))
        return min(each, key=lambda law: law.variance)

    return Noise.of(list(map(likeliest, laws)), device)


def steps_left(used: Bool[Tensor, "row"]) -> Array:
    """For each used step, how many follow it without a break."""
    rows = used.nonzero()[:, 0].cpu().numpy()
    stretch = rows - np.arange(len(rows))
    return np.searchsorted(stretch, stretch, "right") - 1 - np.arange(len(rows))


def error_laws(
    errors: Float[Tensor, "row reading"],
    slopes: Float[Tensor, "row reading measured"],
    noise: Noise,
    used: Bool[Tensor, "row"],
) -> list[Law]:
    """For each reading of any law, a linear one with the same errors and its mean own slopes."""
    size, left, laws = errors.shape[1], steps_left(used), []
    own = slopes[used].mean(0).unflatten(1, (-1, size)).diagonal(0, 0, 2).T.cpu().numpy()
    shape = Shape(own.shape[1] - 1, False, (0,))
    for column, slope, logs in zip(
        errors[used].T.cpu().numpy(), own, noise.logarithms(), strict=True
    ):
        lagged = np.outer(column, np.eye(shape.order + 2)[0])
        laws.append(
            Law(Equation(lagged, np.ones((len(left), 1)), left, 1e-100), shape, slope, logs)
        )
    return laws
