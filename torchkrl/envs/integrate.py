"""Runge-Kutta integration of a second-order system, in as few tensor operations as it takes."""

from collections.abc import Callable

from torch import Tensor


def runge_kutta(
    acceleration: Callable[[Tensor, Tensor], Tensor],
    position: Tensor,
    speed: Tensor,
    duration: float,
    substeps: int,
) -> tuple[Tensor, Tensor]:
    """The classical fourth-order method for position'' = acceleration(position, speed)."""
    step = duration / substeps
    for _ in range(substeps):
        halfway, coasted = position.add(speed, alpha=step / 2), position.add(speed, alpha=step)
        first = acceleration(position, speed)
        second = acceleration(halfway, speed.add(first, alpha=step / 2))
        third = acceleration(
            halfway.add(first, alpha=step**2 / 4), speed.add(second, alpha=step / 2)
        )
        fourth = acceleration(coasted.add(second, alpha=step**2 / 2), speed.add(third, alpha=step))
        inner = second + third
        position = coasted.add(first + inner, alpha=step**2 / 6)
        speed = speed.add((first + fourth).add(inner, alpha=2), alpha=step / 6)
    return position, speed
