"""The swing-up task of Loth, Davy and Preux (2007), with Doya's equation."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.envs.base import Act, Measures
from torchkrl.envs.integrate import runge_kutta
from torchkrl.envs.rewards import CosineReward
from torchkrl.envs.simulator import EVALUATION_SEED, Controls, Simulator, States
from torchkrl.spaces import Actions, Space, tensor, wrap

GRAVITY, FRICTION, MAX_SPEED, STEP_SECONDS = 9.81, 0.01, 10.0, 0.1
# Mean returns on the 100 standard starts: random torques, and dynamic programming on 600 x 601.
RANDOM_RETURN, OPTIMAL_RETURN = -0.95, 31.24
STANDARD_STARTS = 100


@dataclass(eq=False)
class Pendulum(Simulator):
    """angle'' = 9.81 sin(angle) - 0.01 speed + torque, with angle 0 upright and reward cos."""

    name = "pendulum"
    measures = ("eval_return", "score")
    observations = Space(("angle", "speed"), (-math.pi, -MAX_SPEED), (math.pi, MAX_SPEED), (0,))
    actions = Actions(("torque",), (-5.0,), (5.0,), choices=((0.0,), (-5.0,), (5.0,)))
    symmetric = True
    state_reward = CosineReward(0)

    def move(self, states: States, actions: Controls) -> States:
        torque = actions[..., 0]

        def acceleration(angle: Tensor, speed: Tensor) -> Tensor:
            return torque.add(angle.sin(), alpha=GRAVITY).add(speed, alpha=-FRICTION)

        angle, speed = runge_kutta(acceleration, states[..., 0], states[..., 1], STEP_SECONDS, 2)
        return torch.stack([wrap(angle), speed.clamp(-MAX_SPEED, MAX_SPEED)], -1)

    def evaluation_starts(
        self, episodes: int, device: torch.device
    ) -> Float[Tensor, "episode dim"]:
        """In blocks of 100 angles and then 100 speeds; the first block is the standard set."""
        blocks = math.ceil(episodes / STANDARD_STARTS)
        draws = np.random.default_rng(EVALUATION_SEED).random((blocks, 2, STANDARD_STARTS))
        return self.observations.spread(tensor(draws, device).mT.flatten(0, 1)[:episodes])

    def evaluate(self, act: Act, replicas: int, episodes: int, device: torch.device) -> Measures:
        returns = super().evaluate(act, replicas, episodes, device)["eval_return"]
        score = (returns - RANDOM_RETURN) / (OPTIMAL_RETURN - RANDOM_RETURN)
        # The two reference returns hold for the standard starts alone.
        known = episodes == STANDARD_STARTS
        return {"eval_return": returns, "score": score if known else score * math.nan}
