"""A trajectory planner's settings and cost, chosen from the data."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchkrl.components import is_built_in
from torchkrl.envs import Transitions
from torchkrl.envs.rewards import GaussianReward
from torchkrl.errors import InputError
from torchkrl.gp.expansion import Expansion
from torchkrl.models.encoding import Encoding
from torchkrl.models.learned import LearnedDynamics
from torchkrl.objectives.learned_reward import LearnedReward
from torchkrl.objectives.limits import Limits
from torchkrl.objectives.termination import HalfSpaces, QuadricSet, as_quadric_sets
from torchkrl.objectives.tracking import TrackingObjective
from torchkrl.planners.base import MDP
from torchkrl.planners.trajectory.cost import Cost
from torchkrl.planners.trajectory.planner import TrajectoryPlanner
from torchkrl.planners.trajectory.problem import Problem
from torchkrl.planners.trajectory.regulator import regulator
from torchkrl.spaces import Space, varying, wrap_axes

# A planning step moves the fastest coordinate by about this share of its standard deviation.
STEP_SHARE, MOST_REPEATS = 0.2, 10
# A step costs time in proportion to the coordinates, so the horizon's bounds are for their product.
# It also stays within the second pair.
HORIZON_WORK, HORIZONS = (100, 200), (25, 50)
# A soft wall stands this share of their range beyond the states seen, where the model is a guess.
MARGIN = 0.3
# A goal must attract from afar, but the fear of failure must not bend the reward in safe states.
FAILURE_SHARPNESS = 3.0
# Where termination matters this many times more than the reward, the task is to survive or arrive.
DOMINANCE = 10.0
# Where the reward shows no way, a task of survival is drawn to the middle of the data, and one of
# arrival is driven away from it. This is the cost at one standard deviation, in units.
PULL = 0.1
# The first rows show a small corner, in which the reward misleads. So the explorer is driven out.
EARLY_PULL, EARLY_ROWS = 0.2, 75
# A limit's wall rises to a unit of cost over this share of the range. A stiffer one stalls the
# optimiser, which cannot see a wall until it has crossed it.
WALL_WIDTH = 0.03


def _spreads(space: Space, data: Transitions) -> tuple[Tensor, Tensor]:
    """The standard deviation and the range of each coordinate, angles about their mean."""
    seen = data.visited
    middle = seen.mean(0)
    for dim in space.angles:
        middle[dim] = torch.atan2(seen[:, dim].sin().mean(), seen[:, dim].cos().mean())
    offsets, varies = wrap_axes(seen - middle, space.angles), varying(seen)
    low, high = offsets.aminmax(dim=0)
    return offsets.std(0, correction=0).where(varies, 1.0), (high - low).where(varies, 1.0)


def timing(mdp: MDP, data: Transitions, repeat: int | None, horizon: int | None) -> tuple[int, int]:
    """Steps to hold an action, and a horizon in which a typical coordinate can cross its range.

    The changes are the model's, which are free of the sensors' noise.
    """
    space, states = mdp.objective.space, data.states[-2000:]
    changes = wrap_axes(mdp.dynamics.move(states, data.actions[-2000:]) - states, space.angles)
    (deviation, span), speed = _spreads(space, data), changes.square().mean(0).sqrt()
    size, dead_time = space.size, 0
    if isinstance(model := mdp.dynamics, LearnedDynamics):  # The rest of its state is inputs.
        size, dead_time = model.readings * (1 + model.order), model.past_inputs
    least, most = (min(max(work // size, HORIZONS[0]), HORIZONS[1]) for work in HORIZON_WORK)
    moves = speed > 1e-6 * span
    moves[size:] = False
    if not moves.any():
        return repeat or 1, horizon or least
    fastest, typical = (deviation / speed)[moves].min(), (span / speed)[moves].quantile(0.5)
    needed = int((STEP_SHARE * fastest).round().clamp(1, MOST_REPEATS)) if typical > most else 1
    repeat = repeat or needed
    return repeat, horizon or int((typical / repeat).clamp(least, most)) + dead_time // repeat


def _distance_from_data(inputs: Tensor, states: int, weight: float) -> Expansion:
    """`weight` times the mean square of the first inputs, in standard deviations."""
    scale = inputs.std(0, correction=0).where(varying(inputs), 1.0)
    form = inputs.new_zeros(1 + inputs.shape[1])
    form[1 : 1 + states] = weight / states
    return Expansion.quadratic(inputs.mean(0), scale, form.diag()[None])


def _refuse_what_no_cost_holds(mdp: MDP) -> None:
    """A `Cost` is made from the numbers in these parts, and never calls them."""
    objective, sets = mdp.objective, mdp.objective.terminal_sets
    learned = [objective.reward] if isinstance(objective.reward, LearnedReward) else []
    left_out = [
        *(part for part in (mdp, objective, *learned, *sets) if not is_built_in(part)),
        *(each for each in sets if not isinstance(each, HalfSpaces | QuadricSet)),
        *([objective] if isinstance(objective, TrackingObjective) else []),
        *([] if mdp.penalty is None else [mdp.penalty]),
    ]
    if left_out:
        raise InputError(
            f"The trajectory planner cannot honour this {type(left_out[0]).__name__}. It takes a "
            "plain MDP and Objective with no penalty, any StateReward or a plain LearnedReward, "
            "and HalfSpaces or QuadricSet as terminal sets. Use those, or the value planner."
        )


def _quadric_sets(mdp: MDP, seen: Tensor, space: Space) -> list[QuadricSet]:
    sets = []
    for each in mdp.objective.terminal_sets:
        if isinstance(each, HalfSpaces):
            sets += as_quadric_sets(each, seen, space)
        elif isinstance(each, QuadricSet):
            sets.append(each)
    return sets


def _within_limits(cost: Cost, limits: Limits, span: Tensor, worth: float) -> Cost:
    """With a wall that is `worth` so much at the limits, and no bound of the space on their side.

    A plan that such a bound stopped would see no need to turn.
    """
    space, (least, most) = cost.encoding.space, (limits.low.amax(0), limits.high.amin(0))
    least, most = (
        pad(end, (0, space.size - len(end)), value=far)
        for end, far in ((least, -math.inf), (most, math.inf))
    )
    low, high = space.bounds(span.device)
    straight = span.new_tensor([dim not in space.angles for dim in range(space.size)]).bool()
    low = low.masked_fill(least.isfinite() & straight, -math.inf)
    high = high.masked_fill(most.isfinite() & straight, math.inf)
    cost = cost.within(least, most, WALL_WIDTH * span * (cost.unit / worth) ** 0.5)
    encoding = replace(cost.encoding, space=replace(space, low=low.tolist(), high=high.tolist()))
    return replace(cost, encoding=encoding, wall_width=WALL_WIDTH * span)


def design(
    mdp: MDP,
    data: Transitions,
    *,
    repeat: int | None = None,
    horizon: int | None = None,
    curious: bool = False,
) -> TrajectoryPlanner:
    """A planner for `mdp`. `data` shows the scales, and where the model can be trusted."""
    _refuse_what_no_cost_holds(mdp)
    objective, encoding = mdp.objective, Encoding(*mdp.dynamics.spaces())
    space, reward, seen = encoding.space, objective.reward, data.visited
    if not (repeat and horizon):
        repeat, horizon = timing(mdp, data, repeat, horizon)
    inputs, (deviation, span) = encoding(data.states, data.actions), _spreads(space, data)

    rewards = reward(*data[:2]) if isinstance(reward, LearnedReward) else reward(seen)
    staying = float(rewards.max()) / (1 - mdp.gamma)
    sets = _quadric_sets(mdp, seen, space)
    # What termination gains or loses, as a reward for each step of half the horizon.
    gains = [(each.reward - staying) / (horizon * repeat / 2) for each in sets]
    flat = isinstance(reward, LearnedReward) and reward.is_flat(*data[:2])
    unit, stakes = float(rewards.max() - rewards.min()), max(map(abs, gains), default=0.0)
    if stakes > DOMINANCE * unit or flat:
        flat, unit = True, max(unit, stakes) or 1.0
    unit = unit or 1.0
    cost = Cost.of(encoding, reward, unit, torch.stack([inputs.mean(0), encoding.scale(inputs)]))
    for each, gain in zip(sets, gains, strict=True):
        extra = inputs.shape[1] - len(each.mean)
        mean, scale = (
            torch.cat([part, inputs.new_ones(extra)]) for part in (each.mean, each.scale)
        )
        form = pad(each.form, (0, extra, 0, extra))
        form = form * (1.0 if gain > 0 else FAILURE_SHARPNESS)
        cost = cost.plus(Expansion.quadratic(mean, scale, form[None]), gain or -unit)

    if curious and not flat and isinstance(reward, LearnedReward):
        shape = cost.reward
        assert isinstance(shape, Expansion)
        # Optimism: where no reward has been seen, it may be as good as any.
        cost = replace(cost, reward=shape.plus_novelty(shape.precisions[0], unit))
    lost, pull = curious and flat and not sets, 0.0
    if lost:  # No state is better than another, so only new ones can show where the reward is.
        pull = -1.0
    elif flat and sets:
        pull = PULL if max(gains) <= 0 else -PULL
    elif curious and not sets and len(inputs) < EARLY_ROWS:
        pull = -EARLY_PULL
    if pull:
        embedded = space.size + len(space.angles)
        cost = cost.plus(_distance_from_data(inputs, embedded, pull * unit), 0.0)
    margin = (1.0 if lost else MARGIN) * span
    margin[list(space.angles)] = torch.inf
    least, most = seen.aminmax(dim=0)
    low, high = least - margin, most + margin
    # What is seen up to about zero is likely a speed, which may as well point the other way.
    signed = (low < 0) & (high > 0)
    low, high = low.minimum(-most).where(signed, low), high.maximum(-least).where(signed, high)
    cost = cost.within(low, high, MARGIN * span)
    if objective.limits is not None:
        # A goal that the data never came near is worth far more than the rewards seen.
        worth = max(unit, 1.0) if isinstance(reward, GaussianReward) else unit
        cost = _within_limits(cost, objective.limits, span, worth)
    cost = replace(cost, own=objective.cost)

    costs = cost(data.states, encoding.of_actions(data.actions))[0]
    best = -torch.inf if lost or max(gains, default=0) > 0 else float(costs.min())
    low, high = (end.clamp(*space.bounds(seen.device)) for end in (low - span, high + span))
    box = replace(space, low=low.tolist(), high=high.tolist())
    problem = Problem(mdp.dynamics, cost, mdp.gamma, horizon, repeat, deviation)
    law = regulator(problem, data.states, encoding.of_actions(data.actions))
    return TrajectoryPlanner(mdp, problem, box, data.states[-500:].clone(), best, law)
