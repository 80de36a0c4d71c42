"""Closed-loop trials in the model: a step of each output's setpoint, and then a load."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchkrl.dynamics import Controls, States
from torchkrl.models.memory.narx import Narx, Weights
from torchkrl.planners.tracking.loop import TrackingLoop
from torchkrl.planners.tracking.tracker import Tracker
from torchkrl.spaces import wrap_axes
from torchkrl.streams import Streams

# From the readings with any disturbances, and the setpoints of all readings.
Control = Callable[[States, Tensor], Controls]

# The load is this share of each action's range.
LOAD = 0.08
# A run that has diverged is held this many spreads away.
FARTHEST = 1e3


class Plants(NamedTuple):
    """Variants of a model: other weights, a factor on the actions, and a step more of delay."""

    weights: Weights
    gains: Float[Tensor, "plant"]
    late: Bool[Tensor, "plant"]


def plausible(model: Narx) -> Plants:
    """The model, and then those that the data would allow as well."""
    own = model.gp.factors[1][None, ..., 0]
    weights = own if model.variants is None else torch.cat([own, model.variants])
    ones = torch.ones_like(weights[:, 0, 0])
    return Plants(weights, ones, ones < 0)


class Outcome(NamedTuple):
    """The true readings less their setpoints, and the actions."""

    errors: Float[Tensor, "step control plant output reading"]
    actions: Float[Tensor, "step control plant output action"]


@dataclass(frozen=True)
class Trials:
    """Each output starts at rest in `starts`. After half a `segment` its setpoint steps to `goal`,
    and a segment later a load acts for one more."""

    tracker: Tracker
    starts: Float[Tensor, "output observed"]
    goal: Float[Tensor, "reading"]
    segment: int

    @property
    def stepped(self) -> slice:
        return slice(self.segment // 2, self.segment // 2 + self.segment)

    def run(
        self,
        control: Callable[[Controls], Control],
        controls: int,
        plants: Plants,
        noise: bool = True,
    ) -> Outcome:
        """`control` gets the actions in force, with a row for each control, plant and output."""
        model, (low, high), size = self.tracker.model, self.tracker.bounds, len(self.goal)
        lags, shape = model.lags, (controls, len(plants.gains), len(self.starts))
        starts = self.starts.repeat(shape[0] * shape[1], 1)
        weights, gains, late = (
            part.repeat_interleave(shape[2], 0).repeat(controls, *[1] * (part.ndim - 1))
            for part in plants
        )
        typical = model.typical_actions.expand(len(starts), -1)
        actions = self.tracker.holding(lags.at_rest(starts, typical))
        act, first = control(actions), lags.effects(actions)
        states, before, errors, taken = lags.at_rest(starts, first), first, [], []
        steps = self.stepped.stop + self.segment
        draws = Streams.seeded(0, 1, low.device).normal("trial", 0, steps, size)[0]
        draws = torch.nn.functional.pad(
            noise * draws * model.sensor.sqrt(), (0, starts.shape[1] - size)
        )
        # Towards the middle, where the actuator has room to answer.
        load = LOAD * (high - low) * (2.0 * (first > (low + high) / 2) - 1)
        far = FARTHEST * self.tracker.spread
        for time in range(steps):
            wanted = (
                starts[:, :size] if time < self.stepped.start else self.goal.expand(len(starts), -1)
            )
            errors.append(wrap_axes(states[:, :size] - wanted, lags.encoding.space.angles))
            taken.append(act(lags.seen(states) + draws[time], wanted))
            effects = first + gains[:, None] * (lags.effects(taken[-1]) - first)
            effects, before = before.where(late[:, None], effects), effects
            effects = effects + load * (time >= self.stepped.stop)
            change = model.gp.mean_with(lags.regressors(states, effects), weights).nan_to_num(0)
            change = (errors[-1] + change).clamp(-far, far) - errors[-1]
            states = model.after(states, effects, change)
        return Outcome(*(torch.stack(rows).unflatten(1, shape) for rows in (errors, taken)))

    def error(self, outcome: Outcome) -> Float[Tensor, "control plant"]:
        """The mean absolute error from the step on, in spreads."""
        weights = self.tracker.weights.sqrt()
        errors = outcome.errors[self.stepped.start :].abs().mean((0, 3))
        return errors @ (weights / weights.sum() / self.tracker.spread)

    def chatter(self, outcome: Outcome) -> Float[Tensor, "control plant action"]:
        """The mean move as a share of the range, while the loop should be at rest."""
        (low, high), half = self.tracker.bounds, self.segment // 2
        moves = outcome.actions.diff(dim=0).abs() / (high - low)
        calm = moves[half // 2 : half - 1], moves[self.stepped.stop - half // 2 : self.stepped.stop]
        return torch.cat([*calm, moves[-half // 2 :]]).mean((0, 3))


def driven_by(loop: TrackingLoop) -> Callable[[Controls], Control]:
    def start(actions: Controls) -> Control:
        memory = loop.applied(loop.initial_state(actions), actions)

        def act(seen: States, wanted: Tensor) -> Controls:
            nonlocal memory
            chosen, memory = loop.advance(seen, loop.aimed(memory, wanted[:, loop.outputs]))
            return chosen

        return act

    return start
