"""Gentle random steps for a plant of which nothing is known yet."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.envs import Task
from torchkrl.learners.forecast import MOST_ROWS
from torchkrl.learners.safety_filter import Action, Rows, SafetyFilter
from torchkrl.records import record
from torchkrl.spaces import tensor
from torchkrl.streams import Streams

# The levels span this share of each action's range, reached gradually over so many steps.
WIDTH, RAMP = 0.7, 30
# Each is held for a number of steps between these, evenly in its logarithm.
HOLDS = (3, 30)
# Under limits, the first action holds for so many steps, which tell a drift from a response. The
# span then starts at this share of the range, and doubles in so many steps.
WATCH, FIRST_WIDTH, DOUBLING = 3, 0.15, 15
# To find a retreat it steps between the ends of at least this span, with these holds.
PROBE_WIDTH, PROBE_HOLDS = 0.3, (7, 12)
# At each step of a retreat, `home` moves this share of the way to the action.
FOLLOW = 0.2


def resting_action(task: Task, device: torch.device) -> Action:
    """The safe action, or else the one nearest to doing nothing."""
    safe = task.safe_action
    return task.actions.idle(device) if safe is None else tensor(safe, device)


@record("excitation")
class Excitation:
    """Random steps about the action `home`. Under limits they pass through a safety filter.

    Attributes:
        left: the steps for which each action's `level` still holds.
        rows: the last steps, from which the filter learns which way the actions push.
    """

    home: Action
    action: Action
    level: Action
    left: Float[Tensor, "action"]
    age: int = 0
    rows: Rows | None = None

    @classmethod
    def at(
        cls, task: Task, seen: Tensor, in_force: Action | None = None, rows: Rows | None = None
    ) -> "Excitation":
        """Before the first step. `rows` are those of earlier trials."""
        if in_force is None:
            in_force = resting_action(task, seen.device)
        return cls(in_force, in_force, in_force, 0 * in_force, rows=rows)

    def _drawn(
        self, task: Task, draws: Float[Tensor, "2 action"], share: float, probing: bool = False
    ) -> tuple[Action, Tensor]:
        """The next `level` and `left`, within this share of the range."""
        actions, (low, high), (level, hold) = task.actions, task.actions.bounds(draws.device), draws
        if actions.choices is None:
            width = share * (high - low)
            least = (self.home - width / 2).clamp(low, high - width)
            level = least + width * (self.level < least + width / 2 if probing else level)
        else:
            level, hold = actions.spread(level), hold[:1].expand_as(hold)
        shortest, longest = PROBE_HOLDS if probing else HOLDS
        hold, due = shortest * (math.log(longest / shortest) * hold).exp(), self.left <= 0
        return level.where(due, self.level), hold.where(due, self.left - 1).clamp(max=longest)

    def _filtered(self, task: Task, draws: Tensor, rows: Rows) -> tuple[Action, Action, Tensor]:
        """The next `home`, `level` and `left`."""
        if len(rows) <= WATCH:
            return self.home, self.home, 0 * self.left
        safety = SafetyFilter(task, rows)
        share = min(FIRST_WIDTH * 2 ** ((len(rows) - WATCH) / DOUBLING), WIDTH)
        if probing := safety.has_no_retreat:
            share = max(share, PROBE_WIDTH)
        level, left = self._drawn(task, draws, share, probing)
        safe = safety.nearest(level)
        return self.home.lerp(safe, FOLLOW * (safe != level).double()), safe, left

    def after(self, task: Task, seen: Tensor, streams: Streams, clock: int) -> "Excitation":
        """One step on, with its `action`. `streams` is that of one replica."""
        draws = streams.uniform("excitation", clock, 2, task.actions.size)[0]
        home, rows = self.home, self.rows
        if task.limits is None:
            level, left = self._drawn(task, draws, WIDTH * min((self.age + RAMP / 3) / RAMP, 1))
        else:
            row = torch.cat([seen, self.action, seen.new_tensor([self.age])])[None]
            rows = row if rows is None else torch.cat([rows[1 - MOST_ROWS :], row])
            home, level, left = self._filtered(task, draws, rows)
        action = level
        if task.tracking is not None:
            most = tensor(task.tracking.max_move, seen.device) * (1 - 1e-5)
            action = action.clamp(self.action - most, self.action + most)
        return Excitation(home, task.actions.nearest(action), level, left, self.age + 1, rows)
