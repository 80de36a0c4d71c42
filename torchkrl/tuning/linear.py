"""A tracker and its plant about a rest, where no limit is active and both are linear.

Actions are the effects that the tracker moves there, as shares of their ranges.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float, Int
from torch import Tensor

from torchkrl.gp.regression import Normals
from torchkrl.models.description import LEAST_GROWTH
from torchkrl.models.kalman import KalmanFilter
from torchkrl.models.response import Linear
from torchkrl.planners.tracking.tracker import LEAST_SLOPE, Tracker
from torchkrl.spaces import as_array

Array = np.ndarray

# Each frequency is at most this factor above the last, and a dead time turns by at most this angle.
SPACING, TURN = 1.04, 0.4
# A pole beyond this radius gets frequencies of its own, or its peak could fall between two.
RINGING = 0.9
# The doubling algorithm covers two to this power of steps.
DOUBLINGS = 24
# An action within this share of its range from a bound rests on it.
ON_BOUND = 1e-3
# An unstable plant's distance from rest grows by at least this factor in a horizon.
RUNS_AWAY = 1.5


class Response(NamedTuple):
    """Of some plants.

    Attributes:
        phases: of each one's characteristic polynomial in 1 / z.
        spare: how many more unstable poles each has than the model's mean.
    """

    gains: Complex[Array, "plant frequency reading action"]
    phases: Complex[Array, "plant frequency"]
    spare: Int[Array, "plant"]


class Feedback(NamedTuple):
    """Some controllers, as own u = -answer y. Neither part has an unstable pole."""

    own: Complex[Array, "control frequency action action"]
    answer: Complex[Array, "control frequency action reading"]


def _riccati(moves: Array, information: Array, noises: Array) -> Array:
    """The steady covariance of a filter's prediction, by the structured doubling algorithm."""
    a, g, h = np.broadcast_arrays(moves.T, information, noises)
    for _ in range(DOUBLINGS):
        inverse = np.linalg.inv(np.eye(len(moves)) + g @ h)
        turned = a.swapaxes(1, 2)
        a, g, h = a @ inverse @ a, g + a @ inverse @ g @ turned, h + turned @ h @ inverse @ a
    return h


@dataclass(frozen=True)
class Rest:
    """The readings and disturbances in `seen`, held by `actions`."""

    tracker: Tracker
    seen: Float[Tensor, "observed"]
    actions: Float[Tensor, "action"]

    @cached_property
    def moved(self) -> Array:
        """Neither a held action, nor one that is off because another opposes it."""
        tracker, shares = self.tracker, self.tracker.shares(self.actions[None])[0]
        off = (tracker.trades != 0).any(0) & ((shares - 0.5).abs() > 0.5 - ON_BOUND)
        if (~tracker.held & ~off).sum() < len(tracker.objective.reward.outputs):
            off = off & False
        return np.flatnonzero(as_array(~tracker.held & ~off))

    @cached_property
    def spans(self) -> Float[Array, "action"]:
        low, high = self.tracker.bounds
        return as_array(high - low)[self.moved]

    @cached_property
    def slopes(self) -> Float[Array, "action"]:
        """Of the effects by the plant's actions."""
        (low, high), effects = self.tracker.bounds, self.tracker.model.effects
        step = ON_BOUND * (high - low)
        ends = (self.actions - step).maximum(low), (self.actions + step).minimum(high)
        change = effects(ends[1][None]) - effects(ends[0][None])
        return as_array(change[0] / (ends[1] - ends[0]))[self.moved]

    def _linear(self, normals: Normals) -> tuple[Array, Array]:
        """A and B of `Linear`, for each draw."""
        model = self.tracker.model
        effects = model.effects(self.actions[None]).expand(len(normals), -1)
        states = model.at_rest(self.seen.expand(len(normals), -1), effects)
        a, b = Linear.of(model.drawn(normals) if normals.any() else model, states, effects)
        return as_array(a), as_array(b)[..., self.moved] * self.spans

    @cached_property
    def _mean(self) -> tuple[Array, Array]:
        """With the load appended to the state."""
        model = self.tracker.model
        (a,), (b,) = self._linear(model.normals(0))
        entering, size = as_array(KalmanFilter(model).entering), model.readings
        moves = np.block([[a, entering], [0 * entering.T, np.eye(size)]])
        return moves, np.pad(b, ((0, 0), (0, size), (0, 0)))

    @cached_property
    def _poles(self) -> Complex[Array, "entry"]:
        return np.linalg.eigvals(self._mean[0])

    @property
    def radius(self) -> float:
        """Of the mean's largest pole."""
        size = self.tracker.model.readings
        return float(abs(np.linalg.eigvals(self._mean[0][:-size, :-size])).max())

    @cached_property
    def is_unstable(self) -> bool:
        """Whether the mean runs away from here within the horizon."""
        return bool(self.radius**self.tracker.horizon > RUNS_AWAY)

    @cached_property
    def frequencies(self) -> Float[Array, "frequency"]:
        """In radians a step, from 0 to pi."""
        widest = min(TURN / len(self._mean[1]), 0.05)
        steps = np.log(widest / (SPACING - 1) / 0.01) / np.log(SPACING)
        middle = 0.01 * SPACING ** np.arange(max(steps, 1))
        poles = self._poles
        ringing = poles[(abs(poles) > RINGING) & (poles.imag > 0), None]
        around = np.angle(ringing) + (1 - abs(ringing)) * np.linspace(-3, 3, 13)
        parts = np.geomspace(2e-5, 0.01, 30), middle, np.arange(middle[-1], np.pi, widest)
        return np.unique(np.r_[0, *parts, around.ravel(), np.pi].clip(0, np.pi))

    @cached_property
    def back(self) -> Complex[Array, "frequency"]:
        """1 / z, just off the unit circle, so that an integrator is finite and counts as stable."""
        return np.exp(-LEAST_GROWTH - 1j * self.frequencies)

    def _delayed(self, by_lag: Array) -> Array:
        """From [..., lag, row, column] to [..., frequency, row, column]."""
        powers = self.back[:, None] ** np.arange(by_lag.shape[-3])
        flat = powers @ by_lag.reshape(*by_lag.shape[:-2], -1)
        return flat.reshape(*flat.shape[:-1], *by_lag.shape[-2:])

    def _settled(self, moves: Array, pushes: Array) -> Array:
        """x in x = moves x / z + pushes, at each frequency."""
        system = np.eye(moves.shape[-1]) - moves * self.back[:, None, None]
        return np.linalg.solve(
            system, np.broadcast_to(pushes, (*system.shape[:2], pushes.shape[-1]))
        )

    def response(self, normals: Normals) -> Response:
        gains, poles, back = [], [], self.back[:, None]
        for a, b in zip(*self._linear(normals), strict=True):
            states = self._settled(a, self._delayed(b) * back[..., None])
            gains.append(states[:, : self.tracker.model.readings])
            poles.append(np.linalg.eigvals(a))
        phases = np.exp(1j * np.array([np.angle(1 - own * back).sum(1) for own in poles]))
        own, usual = ((abs(x * back[0]) > 1).sum(-1) for x in (np.array(poles), self._poles))
        return Response(np.array(gains), phases, own - usual)

    @cached_property
    def of_changes(self) -> Complex[Array, "frequency reading reading"]:
        """The mean's response to a term in each reading's change."""
        moves, size = self._mean[0], self.tracker.model.readings
        return self._settled(moves[:-size, :-size], moves[:-size, -size:])[:, :size]

    @property
    def upsets(self) -> Float[Array, "frequency reading"]:
        """The spectrum of what the fitted process noise and load add to each change."""
        model = self.tracker.model
        drift, kept = (as_array(0 * model.sensor + x) for x in (model.drift, model.persistence))
        return as_array(model.process) + drift / abs(1 - kept * self.back[:, None]) ** 2

    @property
    def pushes(self) -> Float[Array, "reading action"]:
        """What a held action adds to each reading's change."""
        (moves, pushes), size = self._mean, self.tracker.model.readings
        # A hidden lag is an entry that no reading moves. It passes on what it is given.
        hidden = np.flatnonzero(~moves[:-size, -size:].any(1) & (moves.diagonal()[:-size] != 0))
        settled = pushes.sum(0)[hidden] / (1 - moves.diagonal()[hidden, None])
        return pushes.sum(0)[:size] + moves[:size, hidden] @ settled

    def step_responses(self, steps: int) -> Float[Array, "step reading action"]:
        """Of the mean, to a step of each action's whole range."""
        (moves, pushes), states = self._mean, [0 * self._mean[1][0]]
        for time in range(steps):
            states.append(moves @ states[-1] + pushes[: time + 1].sum(0))
        return np.array(states)[1:, : self.tracker.model.readings]

    def steady_filters(
        self,
        process: Float[Array, "filter reading"],
        drift: Float[Array, "filter reading"],
        correlation: Float[Array, "reading reading"],
    ) -> tuple[Float[Array, "filter entry reading"], Float[Array, "filter entry entry"]]:
        """The Kalman gains for these noises, and the estimates' covariances."""
        moves, sensor = self._mean[0], as_array(self.tracker.sensor)
        size, identity = len(sensor), np.eye(len(moves))
        entering = moves[:, -size:] - identity[:, -size:], identity[:, -size:]
        roots = [
            way * np.sqrt(x)[:, None] for way, x in zip(entering, (process, drift), strict=True)
        ]
        noises = np.sum([root @ correlation @ root.swapaxes(1, 2) for root in roots], 0)
        covariances = _riccati(moves, identity[:size].T / sensor @ identity[:size], noises)
        total = covariances[:, :size, :size] + np.diag(sensor)
        gains = np.linalg.solve(total, covariances[:, :size]).swapaxes(1, 2)
        after = covariances - gains @ covariances[:, :size]
        return gains, (after + after.swapaxes(1, 2)) / 2

    @cached_property
    def _costs(self) -> tuple[Array, Array]:
        """Of the errors and of the moves, as quadratic forms in the state and load, the past
        actions from old to new, and the plan's blocks."""
        (moves, pushes), problem, count = self._mean, self.tracker.problem, len(self.moved)
        past, blocks = len(pushes), len(problem.ramps)
        units = np.eye(len(moves) + (past + blocks) * count)
        state, taken = units[: len(moves)], units[len(moves) :].reshape(past + blocks, count, -1)
        inputs, errors = taken[np.r_[:past, past + problem.block_of]], []
        weights = dict(zip(problem.sample_times, problem.sample_weights, strict=True))
        for time in range(len(problem.block_of)):
            state = moves @ state + (pushes[::-1] @ inputs[time + 1 : time + 1 + past]).sum(0)
            prices = problem.error_weights[min(time + 1, len(problem.error_weights) - 1)]
            scales = np.sqrt(weights.get(time, 0) * prices) / problem.spread
            errors.append(scales[:, None] * state[: len(scales)])
        scales = np.outer(problem.ramps**0.5, self.slopes.clip(LEAST_SLOPE))[..., None]
        steps = np.diff(taken[past - 1 :], axis=0) / scales
        parts = np.concatenate(errors), steps.reshape(-1, len(units))
        return parts[0].T @ parts[0], parts[1].T @ parts[1]

    @property
    def step_cost(self) -> float:
        """Of the errors that a whole step of an action leaves, for each step of the horizon."""
        count, blocks = len(self.moved), len(self.tracker.problem.ramps)
        own = self._costs[0][-blocks * count :, -blocks * count :]
        by_action = own.reshape(blocks, count, blocks, count).sum((0, 2))
        return float(by_action.trace() / count / self.tracker.horizon)

    def _first_move(self, move_weight: float) -> tuple[Array, Array]:
        """The plan's gains on the state and load, and on the actions from now backwards."""
        (errors, moves), count, size = self._costs, len(self.moved), len(self._mean[0])
        cost, known = errors + move_weight * moves, size + len(self._mean[1]) * count
        gains = np.linalg.solve(cost[known:, known:], cost[known:, :known])[:count]
        by_lag = gains[:, size:].reshape(count, -1, count).swapaxes(0, 1)[::-1]
        return gains[:, :size], np.r_[np.eye(count)[None], by_lag]

    def feedback(
        self, move_weights: Float[Array, "control"], gains: Float[Array, "control entry reading"]
    ) -> Feedback:
        """Of plans with these weights, on the estimates of filters with these gains."""
        moves, found = self._mean[0], []
        pushes = self._delayed(self._mean[1]) * self.back[:, None, None]
        for weight, gain in zip(move_weights, gains, strict=True):
            on_state, on_actions = self._first_move(weight)
            kept = np.eye(len(moves)) - gain @ np.eye(*gain.T.shape)
            on_news = self._settled((kept @ moves).T, on_state.T).swapaxes(1, 2)
            found.append((self._delayed(on_actions) + on_news @ kept @ pushes, on_news @ gain))
        return Feedback._make(map(np.array, zip(*found, strict=True)))
