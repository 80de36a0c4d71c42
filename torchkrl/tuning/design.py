"""A tracking agent for a model: its objective, its horizon, and its tuning."""

import itertools
import math
from dataclasses import replace

from jaxtyping import Float
from torch import Tensor

from torchkrl.effort import effort
from torchkrl.envs.base import Task
from torchkrl.models.kalman import KalmanFilter, Load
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
from torchkrl.tuning.trials import Outcome, Plants, Trials, driven_by

Seen = Float[Tensor, "row observed"]

# The horizon, past the dead time, is the time in which a step's response settles to this share.
SETTLED, SHORTEST_HORIZON = 0.1, 12
# A response that never settles counts until it has moved so many spreads.
RUNAWAY = 6.0
# Of a reading's spread. No real sensor is better, and the filter needs a scale.
LEAST_NOISE = 5e-4
# How far from rest the plant is taken to be at the start, as a share of the data's. More would turn
# the noise of the first readings into a bump.
START_SPREAD = 0.03
# At rest, the mean move may be this share of the range.
MOST_CHATTER = 0.02
# Controllers are tuned on the model, on a stronger and later plant, and on a weaker one.
GAINS, LATE, SHARES = (1.0, 1.25, 0.8), (False, True, False), (0.7, 0.15, 0.15)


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
    )


def tuned(tracker: Tracker, observer: Observer, move_weight: float, load_steps: float) -> Agent:
    """Its load drifts so fast that it is told from the two noises in about `load_steps`."""
    model, objective = tracker.model, replace(tracker.objective, move_weight=move_weight)
    drift = tracker.sensor * load_steps ** (-2 * model.order - 4) + model.process / load_steps**2
    drift = drift + model.drift
    # No load moves a reading over the data's whole range in one step.
    kalman = KalmanFilter(
        model, [Load(drift)], False, START_SPREAD, tracker.data_range, tracker.sensor
    )
    return Agent(observer, replace(tracker, mdp=MDP(model, objective, 1.0)), kalman)


def perturbed(model: LearnedDynamics) -> Plants:
    mean = model.normals(0).expand(len(GAINS), -1)
    return Plants(mean, mean.new_tensor(GAINS), mean.new_tensor(LATE).bool())


def merits(trials: Trials, outcome: Outcome) -> Float[Tensor, "control"]:
    """The error on the `perturbed` plants, raised steeply for chatter. Less is better."""
    shares = outcome.errors.new_tensor(SHARES)
    chatter = trials.chatter(outcome).amax(2) @ shares
    if trials.tracker.model.encoding.actions.choices is not None:
        chatter = 0 * chatter  # A switch cannot rest.
    excess = (chatter / MOST_CHATTER).clamp(min=1)
    return (trials.error(outcome) @ shares * excess.square()).nan_to_num(math.inf)


def design(model: LearnedDynamics, task: Task, seen: Seen, horizon: int | None) -> Agent:
    """The tuning is for the least error, so it leaves a cost of the user's own aside."""
    assert task.tracking is not None
    tracker, observer = untuned(model, task, seen, horizon), Observer(task.observations, [])
    mdp = MDP(tracker.model.stand_in(), replace(tracker.objective, cost=None), 1.0)
    trials = Trials.of(tracker, seen)
    grid = list(itertools.product(effort().move_weights, effort().load_steps))
    agents = [tuned(replace(tracker, mdp=mdp), observer, *pair) for pair in grid]
    scores = merits(trials, trials.run(driven_by(*agents), len(grid), perturbed(model)))
    move_weight, load_steps = grid[int(scores.argmin())]
    return tuned(tracker, observer, move_weight * task.tracking.move_weight, load_steps)
