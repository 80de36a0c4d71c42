"""A filter and a tracker joined into one controller, whose memory is a row of numbers."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from torchkrl.dynamics import Controls, States
from torchkrl.errors import InputError
from torchkrl.models.memory.kalman import DISPROOF, KalmanFilter
from torchkrl.planners.tracking.tracker import Tracker
from torchkrl.records import record
from torchkrl.spaces import Space, as_array

Memory = Float[Tensor, "point entry"]

# Readings this share of their range beyond those seen are far from the data.
MARGIN = 1.0
# To keep the arithmetic sound, readings count up to so many ranges beyond that. Setpoints count
# half as far, so that feedback never ends.
FARTHEST = 1000.0
# An applied action was put there by someone else if it is this share of its range from ours.
OVERRIDDEN = 0.02
# How far from rest the plant is taken to be at the start, as a share of the data's unrest. More
# would turn the noise of the first readings into a bump.
UNREST = 0.03


class Parts(NamedTuple):
    """A memory. `told` says whether `action` is known to be in force.

    An action with levels follows a continuous `wish`, and `owed` is what rounding has left over.
    A setpoint of NaN stands for the first reading. `preferred` is where the actions were last put.
    """

    begun: Float[Tensor, "point 1"]
    told: Float[Tensor, "point 1"]
    unreachable: Float[Tensor, "point 1"]
    action: Controls
    wish: Controls
    owed: Controls
    preferred: Controls
    setpoints: Float[Tensor, "point reading"]
    rest: Tensor
    plan: Tensor
    belief: Tensor

    def joined(self) -> Memory:
        return torch.cat(self, 1)


@record("tracking_loop")
class TrackingLoop:
    """One replica's tracking controller. Beyond `known`, a reading is far from the data."""

    filter: KalmanFilter
    tracker: Tracker
    known: Space
    outputs: list[int]
    setpoints: Float[Tensor, "reading"]

    @cached_property
    def _sizes(self) -> list[int]:
        actions, readings = len(self.tracker.max_move), len(self.setpoints)
        plan = len(self.tracker.ends) * actions
        return [1, 1, 1, *[actions] * 4, readings, readings + actions, plan, self.filter.size]

    @cached_property
    def _box(self) -> tuple[Tensor, Tensor]:
        return self.known.bounds(self.setpoints.device)

    @cached_property
    def jump(self) -> Float[Tensor, "reading"]:
        """Each reading's range in the data. No load moves it that far in one step."""
        low, high = self._box
        return ((high - low) / (1 + 2 * MARGIN))[: len(self.setpoints)].clamp(min=1e-100)

    @cached_property
    def observation_bounds(self) -> tuple[Tensor, Tensor]:
        """Past `known`, the load estimate takes over from the model of a disturbance."""
        (low, high), measured = self._box, self.known.size - len(self.jump)
        reach = pad(FARTHEST * self.jump, (0, measured))
        return low - reach, high + reach

    @cached_property
    def setpoint_bounds(self) -> tuple[Tensor, Tensor]:
        low, high = (end[: len(self.jump)] for end in self._box)
        return low - FARTHEST / 2 * self.jump, high + FARTHEST / 2 * self.jump

    @cached_property
    def _aimed_entries(self) -> Tensor:
        first = sum(self._sizes[: Parts._fields.index("setpoints")])
        return torch.tensor(self.outputs, device=self.setpoints.device) + first

    def parts(self, memory: Memory) -> Parts:
        return Parts(*memory[:, : sum(self._sizes)].split(self._sizes, 1))

    def _stored(self, parts: Parts, like: Memory) -> Memory:
        return torch.cat([*parts, like[:, sum(self._sizes) :]], 1)

    def initial_state(self, observations: States) -> Memory:
        memory = observations.new_zeros(len(observations), sum(self._sizes))
        self.parts(memory).setpoints.copy_(self.setpoints)
        return memory

    def applied(self, memory: Memory, actions: Controls) -> Memory:
        parts = self.parts(memory := memory.clone())
        parts.wish.copy_(parts.wish.where((actions == parts.action) & (parts.told > 0), actions))
        low, high = self.tracker.bounds
        put = (actions - parts.action).abs() > OVERRIDDEN * (high - low)
        parts.preferred.copy_(actions.where(put, parts.preferred))
        parts.action.copy_(actions)
        parts.told.fill_(1.0)
        return memory

    def aimed(self, memory: Memory, setpoints: Float[Tensor, "point output"]) -> Memory:
        return memory.index_copy(1, self._aimed_entries, setpoints)

    def _started(self, parts: Parts, seen: States) -> Parts:
        """At rest under the action in force, with whatever load that takes. So there is no bump."""
        model, tracker = self.filter.model, self.tracker
        lags, readings = model.lags, seen[:, : len(self.setpoints)]
        holding = tracker.holding(lags.at_rest(seen, model.typical_actions.expand(len(seen), -1)))
        action = parts.action.where(parts.told > 0, holding)
        states = lags.at_rest(seen, effects := lags.effects(action))
        load = -model.change(states, effects)[0]
        variance = load.square() + (UNREST * model.gp.target_scale).square()
        belief = self.filter.start(states, load, variance, UNREST)
        shares = tracker.shares(action).clamp(0, 1)
        return parts._replace(
            action=action,
            wish=action,
            preferred=action,
            setpoints=parts.setpoints.where(parts.setpoints.isfinite(), readings),
            rest=torch.cat([readings, shares], 1),
            plan=shares.repeat(1, len(tracker.ends)),
            belief=belief.flattened(),
        )

    @cached_property
    def _noise(self) -> tuple[np.ndarray, np.ndarray]:
        model, drift = self.filter.model, self.filter.drift
        assert drift is not None
        rows = torch.stack(
            [model.process, model.sensor, *model.ends, DISPROOF * model.sensor.sqrt()]
        )
        return as_array(rows), as_array(drift.view(-1, len(self.setpoints)))

    def _believed(self, parts: Parts, seen: States) -> Tensor:
        from torchkrl.planners.tracking import numba_solver as solver

        kalman, law = self.filter, self.tracker.arrays[0]
        beliefs, effects = as_array(parts.belief), self.tracker.effects(as_array(parts.action))
        innovations = solver.estimate(law, *self._noise, beliefs, effects, as_array(seen))
        belief = torch.as_tensor(beliefs, device=seen.device)
        jumped = (seen.new_tensor(innovations).abs() > self.jump).any(1, keepdim=True)
        if not (jumped & (parts.begun > 0)).any():
            return belief
        taken = seen.new_tensor(effects)
        expected = kalman.predict(kalman.unflattened(parts.belief), taken)
        rebased = kalman.correct(kalman.rebased(expected, taken, seen, self.jump), seen)
        return rebased.flattened().where(jumped, belief)

    def advance(self, observations: States, memory: Memory) -> tuple[Controls, Memory]:
        parts, tracker = self.parts(memory), self.tracker
        seen = self.filter.model.lags.wrapped(observations).clamp(*self.observation_bounds)
        parts = parts._replace(belief=self._believed(parts, seen))
        new = (parts.begun == 0) | ~parts.belief.isfinite().all(1, keepdim=True)
        if new.any():
            parts = self.parts(self._started(parts, seen).joined().where(new, parts.joined()))
        belief = self.filter.unflattened(parts.belief)
        wanted = parts.setpoints.clamp(*self.setpoint_bounds)
        decision = tracker.decide(
            belief, wanted, parts.wish, parts.plan, parts.rest, parts.preferred
        )
        # From an action that was only guessed, any move might be too large.
        wish = decision.actions.where((parts.told > 0) | tracker.max_move.isinf(), parts.action)
        encoding, action, owed = self.filter.model.lags.encoding, wish, parts.owed
        if encoding.actions.choices is not None:
            action = encoding.nearest_action(wish + owed)
            owed = (owed + wish - action).clamp(
                -(span := tracker.bounds[1] - tracker.bounds[0]), span
            )
        beyond = ((wanted != parts.setpoints) & (tracker.weights > 0)).any(1)
        after = parts._replace(
            begun=torch.ones_like(parts.begun),
            told=torch.ones_like(parts.told),
            unreachable=(decision.unreachable | beyond)[:, None],
            action=action,
            wish=wish,
            owed=owed,
            rest=decision.rest,
            plan=decision.plan,
        )
        return action, self._stored(after, memory)

    def expected_next(self, observations: States, actions: Controls, memory: Memory) -> States:
        lags, belief = self.filter.model.lags, self.filter.unflattened(self.parts(memory).belief)
        return lags.seen(self.filter.predict(belief, lags.effects(actions)).states)

    def is_outside(self, observations: States) -> Bool[Tensor, "point"]:
        observations = self.filter.model.lags.wrapped(observations)
        return (observations.clamp(*self._box) != observations).any(1)

    def is_unreachable(self, memory: Memory) -> Bool[Tensor, "point"]:
        return memory[:, Parts._fields.index("unreachable")] > 0

    def value(self, observations: States) -> Tensor:
        raise InputError("A controller that follows a setpoint has no value or return to estimate.")

    return_moments = value
