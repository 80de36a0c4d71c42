"""Gentle random steps for a plant of which nothing is known yet."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.envs import Task
from torchkrl.models.encoding import Encoding
from torchkrl.records import record
from torchkrl.spaces import tensor
from torchkrl.streams import Streams

# The levels span this share of each action's range, reached gradually over so many steps.
WIDTH, RAMP = 0.7, 30
# Each is held for a number of steps between these, evenly in its logarithm.
HOLDS = (3, 30)
# It turns back when a reading, carried on at its pace for so many steps, would cover this share of
# the way from its start to a limit. The pace is averaged over the third.
LOOK_AHEAD, CAUTION, PACE_STEPS = 15, 0.75, 4


@record("excitation")
class Excitation:
    """Steps about the action `home`, which it returns to near a limit, since that one was safe."""

    home: Float[Tensor, "action"]
    first: Float[Tensor, "observed"]
    average: Float[Tensor, "observed"]
    action: Float[Tensor, "action"]
    level: Float[Tensor, "action"]
    left: Float[Tensor, "action"]
    age: int = 0

    @classmethod
    def at(cls, task: Task, seen: Tensor, in_force: Tensor | None = None) -> "Excitation":
        if in_force is None:
            safe = task.safe_action
            in_force = task.actions.idle(seen.device) if safe is None else tensor(safe, seen.device)
        return cls(in_force, seen, seen, in_force, in_force, 0 * in_force)

    def after(self, task: Task, seen: Tensor, streams: Streams, clock: int) -> "Excitation":
        """One step on, with its `action`. `streams` is that of one replica."""
        actions, (low, high) = task.actions, task.actions.bounds(seen.device)
        level, hold = streams.uniform("excitation", clock, 2, actions.size)[0]
        if actions.choices is None:
            width = WIDTH * (high - low) * min((self.age + RAMP / 3) / RAMP, 1)
            level = (self.home - width / 2).clamp(low, high - width) + width * level
        else:
            level, hold = actions.spread(level), hold[:1].expand_as(hold)
        hold = HOLDS[0] * (math.log(HOLDS[1] / HOLDS[0]) * hold).exp()
        level, left = (
            level.where(self.left <= 0, self.level),
            hold.where(self.left <= 0, self.left - 1),
        )
        average, wanted = self.average.lerp(seen, 1 / PACE_STEPS), level
        if task.limits is not None:
            soon = seen + (seen - average) * LOOK_AHEAD / (PACE_STEPS - 1)
            least, most = (
                self.first + CAUTION * (end - self.first) for end in task.limits.bounds(seen.device)
            )
            if ((soon < least) | (soon > most)).any():
                wanted, left = self.home, torch.zeros_like(left)
        if task.tracking is not None:
            most = tensor(task.tracking.max_move, seen.device) * (1 - 1e-5)
            wanted = wanted.clamp(self.action - most, self.action + most)
        action = (
            wanted
            if actions.choices
            else Encoding(task.observations, actions).nearest_action(wanted)
        )
        return Excitation(self.home, self.first, average, action, level, left, self.age + 1)
