"""The car on the hill of Rasmussen and Kuss (2003)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.dynamics import Controls, States
from torchkrl.effort import effort
from torchkrl.envs.base import Act, Measures
from torchkrl.envs.integrate import runge_kutta
from torchkrl.envs.rewards import GaussianReward
from torchkrl.envs.simulator import Simulator
from torchkrl.errors import InputError, check_choice, check_number
from torchkrl.spaces import Actions, Space, tensor

GRAVITY, STEP_SECONDS = 9.81, 0.3
START, GOAL, TARGET_RADIUS, PARKED_FROM_STEP = (-0.5, 0.0), (0.6, 0.0), 0.1, 10


def height(x: Tensor) -> Tensor:
    return torch.where(x < 0, x * x + x, x / (1 + 5 * x * x).sqrt())


@dataclass(eq=False)
class ParkOnHill(Simulator):
    """Park on a slope that is too steep to climb from rest.

    Args:
        equation: "moore", after Moore and Atkeson, or "ernst", which adds the curvature term.
        noise: the standard deviation of process noise, one number or one for x and for speed.
    """

    name = "park_on_hill"
    measures = ("eval_return", "parked")
    observations = Space(("x", "speed"), (-1.0, -2.0), (1.0, 2.0))
    actions = Actions(("force",), (-4.0,), (4.0,))
    discount = 0.8
    fenced = True
    state_reward = GaussianReward(GOAL, (0.05, 0.05))

    equation: str = "moore"
    noise: float | Sequence[float] = 0.0

    def __post_init__(self) -> None:
        check_choice("env.equation", self.equation, ["moore", "ernst"])
        given: Any = self.noise
        self._noise = list(given) if isinstance(given, list | tuple) else [given] * 2
        if len(self._noise) != 2:
            raise InputError(f"env.noise takes one number, or two for x and speed: {self.noise}.")
        for deviation in self._noise:
            check_number("env.noise", deviation, "[0, 1]")

    @property
    def process_noise(self) -> Sequence[float] | None:
        return self._noise if any(self._noise) else None

    def move(self, states: States, actions: Controls) -> States:
        force = actions[..., 0]

        def acceleration(x: Tensor, speed: Tensor) -> Tensor:
            root = (1 + 5 * x * x).rsqrt()
            slope = torch.where(x < 0, 2 * x + 1, root**3)
            stretch = 1 + slope * slope
            if self.equation == "moore":
                return force * stretch.rsqrt() - GRAVITY * slope / stretch
            curvature = torch.where(x < 0, 2.0, -15 * x * root**5)
            return (force - (GRAVITY + speed * speed * curvature) * slope) / stretch

        start = states[..., 0], states[..., 1]
        moved = runge_kutta(acceleration, *start, STEP_SECONDS, effort().hill_substeps)
        return torch.stack(moved, -1)

    def evaluation_starts(
        self, episodes: int, device: torch.device
    ) -> Float[Tensor, "episode dim"]:
        """Without noise every episode would be the same, so one is enough."""
        return tensor(START, device).repeat(episodes if self.process_noise else 1, 1)

    def evaluate(self, act: Act, replicas: int, episodes: int, device: torch.device) -> Measures:
        """`parked` is the share of episodes that stay in the target from step 10 on."""
        states, rewards, alive = self.rollout(act, replicas, episodes, device)
        inside = ((states - tensor(GOAL, device)).abs() <= TARGET_RADIUS).all(-1) & alive
        parked = inside[PARKED_FROM_STEP - 1 :].all(0)
        return {"eval_return": self.mean_return(rewards), "parked": parked.double().mean(1)}
