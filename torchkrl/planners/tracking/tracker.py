"""The tracking planner: from an estimated state, a load and a setpoint to the next action."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchkrl.dynamics import Controls, States
from torchkrl.models.memory.curve import Curve
from torchkrl.models.memory.kalman import Belief
from torchkrl.models.memory.narx import Narx
from torchkrl.models.memory.priors import NO_SIGNAL
from torchkrl.planners.tracking import redundancy
from torchkrl.planners.trajectory.expansion import Expansion
from torchkrl.records import record
from torchkrl.spaces import Space, as_array, embedded_dims, wrap_axes

Readings = Float[Tensor, "point reading"]

# Each block of the plan is about this much longer than the last, and there are at most so many.
GROWTH, MOST_BLOCKS = 1.7, 8
# A setpoint is out of reach if the plant must stay this share of its spread away, beyond its noise.
OUT_OF_REACH = 0.03
# Where a curve is flatter than this, a move of the action is taken to have this much effect.
LEAST_SLOPE = 0.2
# Each linearises the law and the cost anew. Later steps go on from where these end.
ITERATIONS = 2


class Decision(NamedTuple):
    """`plan` holds each block's effects as shares of their ranges, and `rest` is the best
    equilibrium: readings, and then such shares."""

    actions: Controls
    plan: Float[Tensor, "point entry"]
    rest: Float[Tensor, "point reading_and_action"]
    unreachable: Bool[Tensor, "point"]
    path: Float[Tensor, "point step reading"]


def _interpolated(points: np.ndarray, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    return np.stack([np.interp(points[..., i], xs[i], ys[i]) for i in range(len(xs))], -1)


def law_of(model: Narx) -> Any:
    """As arrays, for a compiled solver."""
    from torchkrl.planners.tracking import numba_solver as solver

    gp, lags = model.gp, model.lags
    law, angles, count = Expansion.of_mean(gp), lags.encoding.space.angles, len(lags.dead_times)
    centres = len(law.centres) * bool(gp.prior.signal.max() > NO_SIGNAL)
    trend = torch.cat([law.forms[:, 0, :1], 2 * law.forms[:, 0, 1:]], 1)
    shapes = law.centres[:centres].T, law.precisions, law.weights[:, :centres], trend
    sources = [*embedded_dims(lags.readings, angles), *range(lags.readings, lags.uncertain)]
    functions, lines = np.full(len(sources), solver.STRAIGHT), lags.readings - len(angles)
    functions[lines : lags.readings] = solver.COSINE
    functions[lags.readings : lags.readings + len(angles)] = solver.SINE
    delays, inputs = np.divmod(lags.tapped, count)
    numbers: list[Any] = [*map(as_array, (law.mean, law.scale, *shapes)), np.array(sources)]
    numbers += [functions, inputs, delays, np.array(lags.poles, float), lags.measured, count]
    return solver.Law(*numbers)


@record("tracker")
class Tracker:
    """Minimises squared errors, in units of `spread`, plus `move_weight` times squared moves.

    Attributes:
        weights: of each reading's error. A free one has 0.
        limits: that a plan keeps the readings within.
        max_move: of each action in a step.
        firmness: of the limits at each step of a plan, up to 1.
        held: the actions with no effect, whose `max_move` is then 0.
        trades: see `redundancy.trades`. Both follow from the model unless they are given.
    """

    model: Narx
    horizon: int
    spread: Float[Tensor, "reading"]
    weights: Float[Tensor, "reading"]
    limits: Space
    max_move: Float[Tensor, "action"]
    move_weight: Float[Tensor, "*point"]
    firmness: Float[Tensor, "step reading"]
    blocks: int = MOST_BLOCKS
    held: Bool[Tensor, "action"] = None  # type: ignore[assignment]
    trades: Float[Tensor, "trade action"] = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.held is not None:
            return
        held, trades = self.max_move < 0, self.max_move.new_zeros(0, len(self.max_move))
        if len(held) > 1:
            gains = redundancy.action_gains(self.model, self.horizon) / self.spread[:, None]
            limited = torch.stack(self.limits.bounds(held.device)).isfinite().any(0)
            held = redundancy.ineffective(gains, self.weights > 0, limited)
            trades = redundancy.trades(gains[0, -1, self.weights > 0], held)
        vars(self).update(held=held, trades=trades, max_move=self.max_move.masked_fill(held, 0))

    @cached_property
    def ends(self) -> np.ndarray:
        """Of the blocks. Actions that the dead time keeps from acting are not planned."""
        last = max((self.horizon - max(self.model.lags.dead_times)) // 2, 1)
        count = min(int(np.log(last) / np.log(GROWTH)) + 1, self.blocks - 1)
        ends = np.maximum(np.geomspace(1, last, count).round(), np.arange(count) + 1)
        return np.append(ends[ends < self.horizon], self.horizon).astype(np.int64)

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor]:
        return self.model.lags.encoding.actions.bounds(self.spread.device)

    @cached_property
    def idle(self) -> Float[Tensor, "action"]:
        """The share of each effect when its action is nearest to zero."""
        return self.shares((0 * self.bounds[0]).clamp(*self.bounds))

    @cached_property
    def first_guess(self) -> Float[Tensor, "action"]:
        """Of the shares in force when nobody has said. Actions that are to spare are off."""
        typical = self.shares(self.model.lags.causes(self.model.typical_actions))
        return self.idle.where(self.held | (self.trades != 0).any(0), typical)

    @cached_property
    def aims(self) -> tuple[Tensor, Tensor]:
        """The bounds of setpoints. On a limit itself, noise would keep pushing the plant away."""
        least, most = self.limits.bounds(self.spread.device)
        margin = self.model.sensor.sqrt().minimum((most - least) / 4)
        return least + margin, most - margin

    @cached_property
    def arrays(self) -> tuple[Any, Any]:
        """The law and the goal, for the compiled solver."""
        from torchkrl.planners.tracking import numba_solver as solver

        scale, (low, high) = self.model.gp.target_scale, self.bounds
        by_reading = self.spread, self.weights, *self.limits.bounds(low.device)
        arrays = map(
            as_array, (low, high - low, *by_reading, scale.where(scale > 0, 1.0), self.firmness)
        )
        goal: list[Any] = [self.ends, *arrays, *map(as_array, (self.idle, self.trades)), ITERATIONS]
        return law_of(self.model), solver.Goal(*goal)

    @cached_property
    def shifted(self) -> np.ndarray:
        """The block of the last plan that each block starts in, one step on."""
        starts = np.append(0, self.ends[:-1])
        return np.searchsorted(self.ends, starts + 1, "right").clip(max=len(starts) - 1)

    @cached_property
    def _numbers(self) -> list[np.ndarray]:
        """The curves' knots and values, the largest moves, their weight, and `aims`."""
        curve = self.model.lags.curve or Curve(torch.stack(self.bounds, 1))
        parts = curve.knots, curve.values, self.max_move, self.move_weight[..., None], *self.aims
        return list(map(as_array, parts))

    def effects(self, actions: np.ndarray) -> np.ndarray:
        return (
            actions if self.model.lags.curve is None else _interpolated(actions, *self._numbers[:2])
        )

    def shares(self, actions: Controls) -> Controls:
        low, high = self.bounds
        return (self.model.lags.effects(actions) - low) / (high - low)

    def actions(self, shares: Controls) -> Controls:
        low, high = self.bounds
        return self.model.lags.causes(low.lerp(high, shares)).clamp(low, high)

    def holding(self, states: States) -> Controls:
        """The actions that come nearest to holding the readings of these states."""
        from torchkrl.planners.tracking import numba_solver as solver

        (law, goal), size = self.arrays, len(self.spread)
        rests = as_array(torch.cat([states[:, :size], self.first_guess.expand(len(states), -1)], 1))
        readings, free = rests[:, :size].copy(), np.full(size, np.inf)
        goal = goal._replace(least=-free, most=free, iterations=3 * goal.iterations)
        solver.equilibria(law, goal, as_array(states), 0 * readings, readings, np.ones(size), rests)
        shares = states.new_tensor(rests[:, size:]).nan_to_num(0.5)
        return self.actions(self.first_guess.where(self.held, shares))

    def _towards(self, shares: np.ndarray, preferred: np.ndarray) -> np.ndarray:
        """A little nearer to the preferred shares, by trades that make no actions cancel."""
        now, wanted, idle, trades = map(
            torch.from_numpy, (shares, preferred, self.arrays[1].idle, self.arrays[1].trades)
        )
        for trade in trades:
            move = ((wanted - now) @ trade)[:, None] * trade / self.horizon
            room = ((1 - now).where(move > 0, now) / move.abs()).where(move != 0, 1.0)
            moved = now + move * room.amin(1, keepdim=True).clamp(0, 1)
            now = moved.where(redundancy.cancelled(moved - idle, trade) == 0, now)
        return now.numpy()

    def decide(
        self,
        belief: Belief,
        setpoints: Readings,
        last: Controls,
        plan: Tensor,
        rest: Tensor,
        preferred: Controls,
    ) -> Decision:
        """From the `last` actions, and the plan and the equilibrium of the step before.

        Where the outputs leave the actions free, they return to those that are `preferred`.
        """
        from torchkrl.planners.tracking import numba_solver as solver

        # In NumPy, since torch's overhead on arrays this small would be most of a step's time.
        (law, goal), lags = self.arrays, self.model.lags
        (knots, values, max_move, move_weight, *aims), low, size = (
            self._numbers,
            goal.low,
            lags.readings,
        )
        if angles := lags.encoding.space.angles:
            setpoints = belief.states[:, :size] + wrap_axes(
                setpoints - belief.states[:, :size], angles
            )
        states, loads, asked, rests, before = map(as_array, (*belief[:2], setpoints, rest, last))
        least, most = ((before + move).clip(low, knots[:, -1]) for move in (-max_move, max_move))
        segments = (before[..., None] > knots[:, 1:-1]).sum(2)
        slopes = (np.diff(values) / np.diff(knots))[range(len(low)), segments].clip(LEAST_SLOPE)
        shares = (self.effects(np.array([before, least, most])) - low) / goal.span
        if len(goal.trades):  # Moves count from there, so the return costs no error.
            shares[0] = self._towards(shares[0], as_array(self.shares(preferred)))
        moves = np.stack([*shares, max_move * slopes / goal.span, move_weight / slopes**2], 2)
        wanted = asked.clip(*aims)
        plans = as_array(plan).reshape(len(plan), len(self.ends), -1)[:, self.shifted]
        plans = np.ascontiguousarray(plans).reshape(len(plan), -1)
        paths = solver.optimise(law, goal, states, loads, wanted, moves, plans)
        drifts = solver.equilibria(law, goal, states, loads, wanted, goal.weights, rests)
        lost = ~np.isfinite(rests).all(1, keepdims=True)
        rests = np.where(lost, np.hstack([wanted, plans[:, : len(low)]]), rests)

        # A noisy load estimate can spoil either test, but seldom both.
        misses = np.abs(np.stack([rests[:, :size], paths[:, -1]]) - asked) > self.tolerance
        short, still = (misses & (goal.weights > 0)).any(2)
        unreachable = (short | (drifts > OUT_OF_REACH)) & still
        effects = low + goal.span * plans[:, : len(low)]
        actions = _interpolated(effects, values, knots).clip(least, most)
        parts = actions, plans, rests, unreachable, paths
        return Decision(*(torch.as_tensor(part, device=last.device) for part in parts))

    @cached_property
    def tolerance(self) -> np.ndarray:
        return as_array(OUT_OF_REACH * self.spread + 2 * self.model.sensor.sqrt())
