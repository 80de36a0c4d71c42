"""The trackers among which tuning chooses: a weight on the moves, and a Kalman filter."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.effort import effort
from torchkrl.models.kalman import KalmanFilter, Load
from torchkrl.models.observer import Observer
from torchkrl.planners.base import MDP
from torchkrl.planners.tracking.tracker import Tracker
from torchkrl.policies.agent import Agent
from torchkrl.spaces import as_array
from torchkrl.tuning.envelope import Envelope, Linearised, rests_across
from torchkrl.tuning.linear import Array, Rest
from torchkrl.tuning.plants import posterior_plants
from torchkrl.tuning.search import Family, Settings, grid_of
from torchkrl.tuning.trials import Start, driven_by

# The grid's ends. The slowest bandwidth is in radians a horizon, and the fastest in radians a step.
WEIGHTS, INTEGRAL_TIMES, SLOWEST, FASTEST = (1e-4, 100.0), (0.3, 20.0), 0.15, 3.0
# This share of each reading's load is taken to come from loads on the actions.
ON_ACTIONS = 0.9
# A plan that meets its bounds acts as one with these weights does.
SATURATED_WEIGHTS = (0.02, 0.15)


def peak_of(agent: Agent, seen: Float[Tensor, "row observed"]) -> float:
    """The sensitivity peak of any tracking agent, in its model's mean at the worst rest."""
    tracker, kalman = agent.planner, agent.filter
    assert isinstance(tracker, Tracker) and kalman is not None
    noises = (as_array(x)[None] for x in (kalman.process.diagonal(), kalman.walks[0].drift))
    given = *noises, as_array(kalman.covariance_of(torch.ones_like(tracker.sensor)))
    weights = np.array([tracker.objective.move_weight])
    envelope = Envelope(rests_across(tracker, seen), posterior_plants(tracker.model, 0))
    found = envelope.nominal(lambda rest: rest.feedback(weights, rest.steady_filters(*given)[0]))
    return float(found.peak[0])


def without_own_parts(agent: Agent) -> Agent:
    """With no cost of the user's, and a likeness of the user's model, so that it runs compiled."""
    tracker, kalman = agent.planner, agent.filter
    assert isinstance(tracker, Tracker) and kalman is not None
    model = tracker.model.stand_in()
    planner = replace(tracker, mdp=MDP(model, replace(tracker.objective, cost=None), 1.0))
    return replace(agent, planner=planner, filter=replace(kalman, model=model))


@dataclass(frozen=True)
class Trackers(Family):
    """The settings are the weight over `Rest.step_cost`, an integral time, and a bandwidth for each
    reading. They fix the two noises for which the filter is optimal.

    Below its bandwidth, those outweigh a reading's own noise. The load outweighs the process noise
    below the bandwidth over the integral time.
    """

    rest: Rest

    tries = 10

    def _shared(self, *levels: Array) -> Array:
        return grid_of(*levels)[..., [0, 1] + [2] * self.rest.tracker.model.readings]

    def grid(self) -> Float[Array, "group control setting"]:
        count, slowest = effort().tuning_levels, SLOWEST / self.rest.tracker.horizon
        return self._shared(
            np.geomspace(*WEIGHTS, count // 2),
            np.geomspace(*INTEGRAL_TIMES, -(-count // 4)),
            np.geomspace(slowest, FASTEST, count),
        )

    def probe(self) -> Settings:
        """A quick plan behind a calm filter."""
        return self._shared(*np.array([[10 * WEIGHTS[0]], [1], [3 / self.rest.tracker.horizon]]))[0]

    @cached_property
    def _correlation(self) -> Float[Array, "reading reading"]:
        """Mostly that of loads on the actions, which keeps the sensitivity there low."""
        pushes = self.rest.pushes
        pushes = pushes / (np.linalg.norm(pushes, axis=1, keepdims=True) + 1e-300)
        return np.where(np.eye(len(pushes)), 1, ON_ACTIONS * pushes @ pushes.T)

    def around(self, settings: Float[Array, "setting"], factors: Array) -> Settings:
        """With these factors on the bandwidths, and the same or a longer integral time."""
        return settings + self._shared(np.ones(1), np.geomspace(1, 16, 3), factors)[0]

    def _noises(self, settings: Settings) -> tuple[Array, Array, Array]:
        """The variances of the process noise and of the load's steps, and their correlation."""
        rest, bandwidths = self.rest, np.exp(settings[:, 2:])
        own = abs(rest.of_changes.diagonal(0, 1, 2)) ** 2
        own = np.maximum.accumulate(own[::-1])[::-1]  # Below a resonance, its peak counts.
        powers = [
            np.interp(at, rest.frequencies, x) for at, x in zip(bandwidths.T, own.T, strict=True)
        ]
        totals = as_array(rest.tracker.sensor) / np.transpose(powers)
        shares = 1 / (1 + np.exp(2 * settings[:, 1:2]))
        return (1 - shares) * totals, shares * totals * bandwidths**2, self._correlation

    def _weights(self, settings: Settings) -> Array:
        return self.rest.step_cost * np.exp(settings[:, 0])

    def linearised(self, settings: Settings) -> Linearised:
        noises, weights = self._noises(settings), self._weights(settings)
        return lambda rest: rest.feedback(weights, rest.steady_filters(*noises)[0])

    def saturated(self, settings: Settings) -> list[Linearised]:
        """A plan that meets a bound is slow, as one with dear moves is, but its filter is not.

        An unstable plant has none, since a slower filter would only lose it sooner.
        """
        if self.rest.is_unstable:
            return []
        weights = (settings[:, :1].clip(np.log(least)) for least in SATURATED_WEIGHTS)
        return [self.linearised(np.c_[weight, settings[:, 1:]]) for weight in weights]

    def agent(self, settings: Float[Array, "setting"]) -> Agent:
        tracker, noises = self.rest.tracker, self._noises(settings[None])
        parts = *noises[:2], self.rest.steady_filters(*noises)[1]
        process, drift, steady = (tracker.sensor.new_tensor(part[0]) for part in parts)
        model, weight = tracker.model, float(self._weights(settings[None])[0])
        objective = replace(tracker.objective, move_weight=weight)
        kalman = KalmanFilter(
            model,
            [Load(drift)],
            jump=tracker.data_range,  # No load moves a reading that far in one step.
            least_sensor=tracker.sensor,
            tuned_process=process,
            correlation=process.new_tensor(self._correlation),
            steady=steady,
        )
        planner = replace(tracker, mdp=MDP(model, objective, 1.0))
        return Agent(Observer(tracker.known, []), planner, kalman)

    def start(self, settings: Settings) -> Start:
        return driven_by(*(without_own_parts(self.agent(each)) for each in settings))
