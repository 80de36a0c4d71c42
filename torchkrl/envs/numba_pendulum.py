"""The pendulum's step as a compiled loop. `pendulum.py` is the reference."""

from typing import Any

import numpy as np
from jaxtyping import Float

from torchkrl.numba_math import compiled, cos, inlined, sin

Rows = Float[np.ndarray, "4 point"]  # The angle, the speed, the torque and the reward.


@inlined
def acceleration(plant: Any, angle: float, speed: float, torque: float) -> float:
    return torque + plant.gravity * sin(angle) - plant.friction * speed


@compiled(_nrt=False)
def step(plant: Any, rows: Rows) -> None:
    """Move each point, in place. `plant` is a `Physics`."""
    h = plant.seconds / plant.substeps
    angles, speeds, torques, rewards = rows[0], rows[1], rows[2], rows[3]
    for _ in range(plant.substeps):
        for i in range(len(angles)):
            angle, speed, torque = angles[i], speeds[i], torques[i]
            halfway, coasted = angle + h / 2 * speed, angle + h * speed
            first = acceleration(plant, angle, speed, torque)
            second = acceleration(plant, halfway, speed + h / 2 * first, torque)
            third = acceleration(plant, halfway + h * h / 4 * first, speed + h / 2 * second, torque)
            fourth = acceleration(plant, coasted + h * h / 2 * second, speed + h * third, torque)
            angles[i] = coasted + h * h / 6 * (first + second + third)
            speeds[i] = speed + h / 6 * (first + fourth + 2 * (second + third))
    for i in range(len(angles)):
        angles[i] -= 2 * np.pi * np.rint(angles[i] / (2 * np.pi))
        speeds[i] = min(max(speeds[i], -plant.max_speed), plant.max_speed)
        rewards[i] = cos(angles[i])
