"""The swing-up task of Loth, Davy and Preux (2007), with Doya's equation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from torchkrl.dynamics import Controls, States
from torchkrl.envs.base import Act, Measures
from torchkrl.envs.integrate import runge_kutta
from torchkrl.envs.rewards import CosineReward
from torchkrl.envs.simulator import EVALUATION_SEED, Simulator
from torchkrl.errors import check_count, check_flag
from torchkrl.spaces import Actions, Space, tensor, wrap

GRAVITY, FRICTION, MAX_SPEED, STEP_SECONDS, SUBSTEPS = 9.81, 0.01, 10.0, 0.1, 2
# Mean returns on the 100 standard starts: random torques, and dynamic programming on 600 x 601.
RANDOM_RETURN, OPTIMAL_RETURN = -0.95, 31.24
STANDARD_STARTS = 100
UPRIGHT = CosineReward(0)


class Physics(NamedTuple):
    """The equation's constants, for its compiled form."""

    gravity: float
    friction: float
    max_speed: float
    seconds: float
    substeps: int


@dataclass(eq=False)
class Pendulum(Simulator):
    """angle'' = 9.81 sin(angle) - 0.01 speed + torque, with angle 0 upright and reward cos.

    `distractors` adds coordinates of pure noise, drawn anew at every step. With `from_rest`,
    episodes start at speed zero.
    """

    name = "pendulum"
    measures = ("eval_return", "score")
    observations = Space(("angle", "speed"), (-math.pi, -MAX_SPEED), (math.pi, MAX_SPEED), (0,))
    actions = Actions(("torque",), (-5.0,), (5.0,), choices=((0.0,), (-5.0,), (5.0,)))
    symmetric = True
    state_reward = UPRIGHT

    distractors: int = 0
    from_rest: bool = False

    def __post_init__(self) -> None:
        check_count("env.distractors", self.distractors, 0, 18)
        check_flag("env.from_rest", self.from_rest)
        own, ones = Pendulum.observations, [1.0] * self.distractors
        names = [*own.names, *(f"noise{index}" for index in range(self.distractors))]
        low, high = [*own.low, *(-one for one in ones)], [*own.high, *ones]
        self.observations = Space(names, low, high, own.angles)  # type: ignore[misc]

    @property
    def process_noise(self) -> Sequence[float] | None:
        return [0.0, 0.0, *[3**-0.5] * self.distractors] if self.distractors else None

    def physics(self) -> Physics:
        return Physics(GRAVITY, FRICTION, MAX_SPEED, STEP_SECONDS, SUBSTEPS)

    def is_unchanged(self) -> bool:
        methods = self.move, self.reward, self.step, self.terminal
        own = all(getattr(method, "__module__", "").startswith("torchkrl.") for method in methods)
        return own and super().is_unchanged() and self.state_reward is UPRIGHT and not self.fenced

    def move(self, states: States, actions: Controls) -> States:
        torque = actions[..., 0]

        def acceleration(angle: Tensor, speed: Tensor) -> Tensor:
            return torque.add(angle.sin(), alpha=GRAVITY).add(speed, alpha=-FRICTION)

        start = states[..., 0], states[..., 1]
        angle, speed = runge_kutta(acceleration, *start, STEP_SECONDS, SUBSTEPS)
        moved = torch.stack([wrap(angle), speed.clamp(-MAX_SPEED, MAX_SPEED)], -1)
        return pad(moved, (0, self.distractors)) if self.distractors else moved

    def spread_starts(self, uniform: States) -> States:
        return self._released(super().spread_starts(uniform))

    def _released(self, starts: States) -> States:
        if self.from_rest:
            starts[..., 1] = 0.0
        return starts

    def evaluation_starts(
        self, episodes: int, device: torch.device
    ) -> Float[Tensor, "episode dim"]:
        """In blocks of 100 angles and then 100 speeds; the first block is the standard set."""
        blocks = math.ceil(episodes / STANDARD_STARTS)
        draws = np.random.default_rng(EVALUATION_SEED).random((blocks, 2, STANDARD_STARTS))
        starts = Pendulum.observations.spread(tensor(draws, device).mT.flatten(0, 1)[:episodes])
        return torch.cat(
            [self._released(starts), super().evaluation_starts(episodes, device)[:, 2:]], 1
        )

    def evaluate(self, act: Act, replicas: int, episodes: int, device: torch.device) -> Measures:
        returns = super().evaluate(act, replicas, episodes, device)["eval_return"]
        score = (returns - RANDOM_RETURN) / (OPTIMAL_RETURN - RANDOM_RETURN)
        # The two reference returns hold for the standard starts alone.
        known = episodes == STANDARD_STARTS and not self.from_rest
        return {"eval_return": returns, "score": score if known else score * math.nan}
