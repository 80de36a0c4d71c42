"""A tracking controller's horizon and weights, chosen in the model."""

import math
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.effort import effort
from torchkrl.envs.base import Task
from torchkrl.models.memory.free_run import step_responses
from torchkrl.models.memory.kalman import KalmanFilter
from torchkrl.models.memory.narx import Narx
from torchkrl.planners.tracking.loop import MARGIN, TrackingLoop
from torchkrl.planners.tracking.tracker import Tracker
from torchkrl.planners.tracking.trials import Outcome, Plants, Trials, driven_by, plausible
from torchkrl.spaces import Space, tensor, varying

# The horizon, past the dead time, is the time in which a step's response settles to this share.
SETTLED, SHORTEST_HORIZON = 0.1, 12
# A response that never settles counts until it has moved so many spreads.
RUNAWAY = 6.0
# Of a reading's spread. No real sensor is better, and the filter needs a scale.
LEAST_NOISE = 5e-4
# A limit is firm once an action has had this share of its effect, or of a spread.
FIRM_SHARE, FIRM_SPREAD = 0.5, 0.25
# A trial's step is about so many times the noise, or its settling could not be seen.
STEP_NOISES = 100
# At rest, the mean move may be this share of the range.
MOST_CHATTER = 0.02
# Controllers are tuned on the model, on a stronger and later plant, and on a weaker one.
GAINS, LATE, SHARES = (1.0, 1.25, 0.8), (False, True, False), (0.7, 0.15, 0.15)


def _horizon(model: Narx, middle: Tensor, spread: Tensor) -> int:
    dead_time = max(model.lags.dead_times)
    responses = step_responses(model, middle, dead_time + 2 * effort().longest_horizon)[0] / spread
    within = (responses.abs() < RUNAWAY).all(2).all(0).cumprod(0).sum().clamp(min=1)
    responses = responses[:, :within]
    unsettled = (responses - responses[:, -1:]).abs() > SETTLED * responses.abs().amax((1, 2), True)
    steps = max(unsettled.any(2).any(0).nonzero()[:, 0].tolist(), default=0)
    return dead_time + min(max(steps - dead_time, SHORTEST_HORIZON), effort().longest_horizon)


def _firmness(
    model: Narx, middle: Tensor, spread: Tensor, horizon: int
) -> Float[Tensor, "step reading"]:
    """Low where an action has had little effect yet, since there noise would call for kicks."""
    effects = step_responses(model, middle, horizon).abs().amax((0, 1))
    enough = (FIRM_SHARE * effects.amax(0)).minimum(FIRM_SPREAD * spread)
    return (effects / (enough + 1e-300)).clamp(max=1) ** 4


def trials_for(loop: TrackingLoop, seen: Tensor) -> Trials:
    """Steps of one or two spreads, to the first setpoints from the side of the data's middle."""
    tracker, middle, size = loop.tracker, seen.mean(0), len(loop.setpoints)
    least, most = tracker.aims
    low, high = seen[:, :size].aminmax(dim=0)
    goal = loop.setpoints.where(loop.setpoints.isfinite(), middle[:size] + tracker.spread / 2)
    goal = goal.where(tracker.weights > 0, middle[:size]).clamp(low, high).clamp(least, most)
    starts = torch.cat([goal, middle[size:]]).repeat(len(loop.outputs), 1)
    sizes = (STEP_NOISES * tracker.model.sensor.sqrt()).clamp(tracker.spread, 2 * tracker.spread)
    angles = list(tracker.model.lags.encoding.space.angles)
    sizes[angles] = sizes[angles].clamp(max=math.pi / 2)  # Far from the other way round.
    for row, dim in enumerate(loop.outputs):
        options = goal[dim] + sizes[dim] * tensor([-1.0, 1.0], seen.device)
        options = options.clamp(low[dim], high[dim]).clamp(least[dim], most[dim])
        merit = (options - goal[dim]).abs() * 2 - (options - middle[dim]).abs()
        starts[row, dim] = options[merit.argmax()]
    return Trials(tracker, starts, goal, max(3 * tracker.horizon // 2, 40))


def perturbed(model: Narx) -> Plants:
    own = plausible(model).weights[:1]
    return Plants(
        own.expand(len(GAINS), -1, -1), own.new_tensor(GAINS), own.new_tensor(LATE).bool()
    )


def merits(trials: Trials, outcome: Outcome) -> Float[Tensor, "control"]:
    """The error on the `perturbed` plants, raised steeply for chatter. Less is better."""
    shares = outcome.errors.new_tensor(SHARES)
    chatter = trials.chatter(outcome).amax(2) @ shares
    if trials.tracker.model.lags.encoding.actions.choices is not None:
        chatter = 0 * chatter  # A switch cannot rest.
    excess = (chatter / MOST_CHATTER).clamp(min=1)
    return (trials.error(outcome) @ shares * excess.square()).nan_to_num(math.inf)


def design(
    model: Narx, task: Task, seen: Tensor, horizon: int | None
) -> tuple[TrackingLoop, Trials]:
    """The controller, and the trials that it was tuned on. `seen` holds the data's observations."""
    goal, lags, device = task.tracking, model.lags, seen.device
    assert goal is not None
    size, space = lags.readings, lags.encoding.space
    spread = seen[:, :size].std(0).where(varying(seen[:, :size]), 1.0)
    model = replace(model, sensor=model.sensor.maximum((LEAST_NOISE * spread).square()))
    far = tensor([math.inf] * size, device)
    least, most = (end[:size] for end in task.limits.bounds(device)) if task.limits else (-far, far)
    weights, setpoints = 0 * spread, math.nan * spread
    weights[goal.outputs] = tensor(goal.weights, device)
    # A reading with a setpoint gets this margin through that. See `Tracker.aims`.
    margin = model.sensor.sqrt().minimum((most - least) / 4) * (weights == 0)
    limits = Space(space.names, (least + margin).tolist(), (most - margin).tolist())
    if goal.setpoint is not None:
        setpoints[goal.outputs] = tensor(goal.setpoint, device)
    low, high = task.actions.bounds(device)
    # A little less, so that rounding the action to float32 cannot pass it.
    max_move = (tensor(goal.max_move, device) - 3e-7 * low.abs().maximum(high.abs())).clamp(min=0)
    horizon = horizon or _horizon(model, seen.mean(0), spread)
    tracker = Tracker(
        model,
        horizon,
        spread,
        weights / weights.max(),
        limits,
        max_move,
        spread[0],
        _firmness(model, seen.mean(0), spread, horizon),
    )

    low, high = seen.aminmax(dim=0)
    reach = MARGIN * (high - low).where(varying(seen), 1e-3 * high.abs())
    reach[list(space.angles)] = math.inf
    known = Space(task.observations.names, (low - reach).tolist(), (high + reach).tolist())
    loop = TrackingLoop(KalmanFilter(model), tracker, known, list(goal.outputs), setpoints)
    trials, plants = trials_for(loop, seen), perturbed(model)

    def tuned(move_weight: Tensor, steps: Tensor) -> TrackingLoop:
        """A load that drifts this fast is told from the two noises in about so many steps."""
        drift = (
            model.sensor * steps[..., None] ** (-2 * lags.order - 4)
            + model.process / steps[..., None] ** 2
        )
        weighted = replace(tracker, move_weight=move_weight)
        return replace(loop, filter=KalmanFilter(model, drift), tracker=weighted)

    grid = torch.cartesian_prod(
        tensor(effort().move_weights, device), tensor(effort().load_steps, device)
    )
    rows = grid.repeat_interleave(len(GAINS) * len(loop.outputs), 0)
    scores = merits(trials, trials.run(driven_by(tuned(*rows.T)), len(grid), plants))
    move_weight, steps = grid[scores.argmin()]
    return tuned(move_weight * goal.move_weight, steps), trials
