"""A tracking agent for a model: its objective, its horizon, and its tuning."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from torch import Tensor

from torchkrl.effort import effort
from torchkrl.envs import Transitions
from torchkrl.envs.base import Task
from torchkrl.models.learned import LearnedDynamics
from torchkrl.models.memory.free_run import step_responses
from torchkrl.models.observer import Observer
from torchkrl.objectives.cost_term import StateCost
from torchkrl.objectives.limits import Limits
from torchkrl.objectives.tracking import Setpoints, TrackingObjective
from torchkrl.planners.base import MDP
from torchkrl.planners.tracking import redundancy, uncertainty
from torchkrl.planners.tracking.tracker import MARGIN, Tracker
from torchkrl.policies.agent import Agent
from torchkrl.spaces import Space, tensor, varying
from torchkrl.tuning.envelope import Envelope, rests_across
from torchkrl.tuning.linear import Array, Rest
from torchkrl.tuning.plants import Plants, posterior_plants, timing_doubt
from torchkrl.tuning.search import Screened, Search, Tuning
from torchkrl.tuning.trackers import Trackers
from torchkrl.tuning.trials import Trials
from torchkrl.tuning.watch import watched

Seen = Float[Tensor, "row observed"]

# The horizon, past the dead time, is the time in which a step's response settles to this share.
SETTLED, SHORTEST_HORIZON = 0.1, 12
# A response that never settles counts until it has moved so many spreads.
RUNAWAY = 6.0
# Of a reading's spread. No real sensor is better, and the filter needs a scale.
LEAST_NOISE = 5e-4
# A longer horizon is taken if it divides a load's error by this.
FAR_BETTER = 1.5
# Slower filters are sought within this factor of the tuned bandwidth, at so many levels.
REACH, LEVELS = 10.0, 16


def _horizon(model: LearnedDynamics, middle: Tensor, spread: Tensor) -> int:
    dead_time, longest = model.longest_dead_time, effort().longest_horizon
    responses = step_responses(model, middle, dead_time + 2 * longest)[0] / spread
    within = (responses.abs() < RUNAWAY).all(2).all(0).cumprod(0).sum().clamp(min=1)
    responses = responses[:, :within]
    unsettled = (responses - responses[:, -1:]).abs() > SETTLED * responses.abs().amax((1, 2), True)
    steps = max(unsettled.any(2).any(0).nonzero()[:, 0].tolist(), default=0)
    return dead_time + min(max(steps - dead_time, SHORTEST_HORIZON), longest)


def _objective(model: LearnedDynamics, task: Task, seen: Seen, spread: Tensor) -> TrackingObjective:
    goal, device, weights = task.tracking, spread.device, 0 * spread
    assert goal is not None
    weights[goal.outputs] = tensor(goal.weights, device) / max(goal.weights)
    first = None if goal.setpoint is None else tensor([goal.setpoint], device)
    angles, (low, high) = list(model.encoding.space.angles), task.actions.bounds(device)
    # A little less, so that rounding the action to float32 cannot pass it.
    max_move = tensor(goal.max_move, device) - 3e-7 * low.abs().maximum(high.abs())
    return TrackingObjective(
        model.spaces()[0],
        Setpoints(list(goal.outputs), first, weights[None], spread, angles),
        limits=Limits.of(task.limits, len(spread), device),
        cost=task.cost and StateCost.of(task.cost, model, model.at_rest(seen)),
        max_move=max_move.clamp(min=0),
        move_weight=1.0,
        band=tensor(goal.band, device) if goal.band else None,
        prices=tensor(goal.prices, device).nan_to_num(0) if goal.prices else None,
        preferred=tensor(goal.preferred, device) if goal.preferred else None,
    )


def untuned(model: LearnedDynamics, task: Task, seen: Seen, horizon: int | None) -> Tracker:
    """`seen` holds the data's observations."""
    readings, middle, (low, high) = seen[:, : model.readings], seen.mean(0), seen.aminmax(dim=0)
    spread = readings.std(0).where(varying(readings), 1.0)
    objective = _objective(model, task, seen, spread)
    horizon = horizon or _horizon(model, middle, spread)
    reach = MARGIN * (high - low).where(varying(seen), 1e-3 * high.abs())
    reach[objective.reward.angles] = math.inf
    return Tracker(
        MDP(model, objective, 1.0),
        Space(task.observations.names, (low - reach).tolist(), (high + reach).tolist()),
        horizon,
        model.sensor.maximum((LEAST_NOISE * spread).square()),
        uncertainty.scenarios(model, middle, horizon, spread, objective.limits.limited),
        uncertainty.noise_variance(model, middle),
        *redundancy.spare_actions(model, objective, middle, horizon),
        doubt=uncertainty.doubt(model, middle, horizon),
    )


def _lengthened(rests: list[Rest], plants: Plants) -> Envelope:
    """With twice the horizon, if that rejects a load far better.

    A plan that cannot see past a slow inverse response cancels it, and its actions then run away.
    """
    tracker = replace(rests[0].tracker, horizon=2 * rests[0].tracker.horizon)
    both = Envelope(rests, plants), Envelope([replace(x, tracker=tracker) for x in rests], plants)
    probe = Trackers(rests[0]).probe()
    own, longer = (each.nominal(Trackers(rests[0]).linearised(probe)) for each in both)
    errors = [np.where(each.peak < np.inf, each.load_error, np.inf)[0] for each in (own, longer)]
    return both[int(FAR_BETTER * errors[1] < errors[0])]


def _reweighted(search: Search, trackers: Trackers, tuning: Tuning, factor: float) -> Tuning:
    """With that factor on the move weight. The filter slows down if the bound needs it."""
    settings = tuning.settings + np.log(factor) * np.eye(len(tuning.settings))[0]
    tried = trackers.around(settings, np.geomspace(1, 1 / REACH, LEVELS))
    found = search.envelope.nominal(trackers.linearised(tried))
    found.load_error[0] = 1e-300  # The same filter comes first.
    return search.surest(trackers, tried, found, tuning.bound)


def _sure_error(search: Search, trackers: Trackers, screened: Screened) -> float:
    """What `search.errors` could be, were the model's mean known to be right."""
    plants = posterior_plants(trackers.rest.tracker.model, effort().tuning_trials, "tuning")
    sure = Envelope(search.envelope.rests, plants._replace(normals=0 * plants.normals))
    return replace(search, envelope=sure).best_of(trackers, screened)[1]


def _with_loop_variance(agent: Agent, variance: Float[Array, "reading"]) -> Agent:
    """A calm loop wanders further than feedback would have to let it, so its limits need more room.

    A reading with no setpoint is left alone until it nears its limit, so `variance` is not its own.
    """
    tracker, kalman = agent.planner, agent.filter
    assert isinstance(tracker, Tracker) and kalman is not None and kalman.steady is not None
    more = tracker.sensor.new_tensor(variance) - kalman.steady.diagonal()[: len(variance)]
    more = more * tracker.objective.reward.weights.any(0)
    return replace(
        agent, planner=replace(tracker, noise_variance=tracker.noise_variance.maximum(more))
    )


class Design(NamedTuple):
    """An agent, the search that tuned it, and where that ended.

    `caution` is the factor by which doubt about the model raises its expected error, and
    `timing` is its `timing_doubt`.
    """

    agent: Agent
    search: Search
    tuning: Tuning
    caution: float
    timing: Float[Tensor, "action"]


def design(model: LearnedDynamics, task: Task, data: Transitions, horizon: int | None) -> Design:
    """The tuning is for the least error, so it leaves a cost of the user's own aside."""
    assert task.tracking is not None
    seen = data.visited
    rests = rests_across(untuned(model, task, seen, horizon), seen)
    timing = timing_doubt(rests[0], data.actions)
    plants = posterior_plants(model, effort().tuning_draws, "tuning", timing)
    envelope = Envelope(rests, plants) if horizon else _lengthened(rests, plants)
    trackers = Trackers(envelope.rests[0])
    trials = Trials.across(trackers.rest.tracker, seen, effort().tuning_trials)
    search = Search(envelope, trials, task.tracking.max_sensitivity)
    tuning, error = search.best(trackers, screened := search.screened(trackers))
    caution = float(np.exp(np.clip(error - _sure_error(search, trackers, screened), 0, 9)))
    if task.tracking.move_weight != 1:
        tuning = _reweighted(search, trackers, tuning, task.tracking.move_weight)
    agent = replace(trackers.agent(tuning.settings), observer=Observer(task.observations, []))
    agent = _with_loop_variance(
        agent, envelope.variance(trackers.linearised(tuning.settings[None]))
    )
    agent = watched(agent, envelope.rests[0], seen, task.tracking.adapt)
    return Design(agent, search, tuning, caution, timing)
