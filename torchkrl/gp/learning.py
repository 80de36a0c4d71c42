"""Fitting a `World` to transitions."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkrl.envs import Task, Transitions
from torchkrl.envs.rewards import GaussianReward, QuadraticReward, StateReward, call_reward
from torchkrl.gp.coordinates import Coordinates, recognise_pairs
from torchkrl.gp.crossvalidation import best_on_stretches
from torchkrl.gp.region import planning_box
from torchkrl.gp.regression import GaussianProcess, Hyperparameters, Inputs, Outputs
from torchkrl.gp.sensor_noise import (
    Continues,
    error_correlation,
    given_noisy_rows,
    shows_sensor_noise,
)
from torchkrl.gp.subsets import informative_rows, spread_out, stretches
from torchkrl.gp.termination import Fence, Pits, learn_endings
from torchkrl.gp.world import LearnedReward, World
from torchkrl.spaces import varying, wrap_axes
from torchkrl.streams import Streams

# Hyperparameters are fitted on this many rows at most; more change them little.
FIT_ROWS = 250
# With fewer rows than this, a warm start alone can stay in a poor optimum.
RESTART_ROWS = 60
# In input scales. Shorter lengths let a fit call everything noise. A log also tries a smooth fit.
ROUGH, SMOOTH = 0.4, 4.0
# Shares of the targets' variance. A reward's kinks and jumps need more slack than dynamics do.
DYNAMICS_NOISE, REWARD_NOISE = 1e-6, 1e-3
# How far a learned reward may go past the best and the worst seen, in their difference.
REWARD_HEADROOM, REWARD_LEGROOM = 0.2, 5.0


def fit_gp(
    inputs: Inputs,
    targets: Outputs,
    input_scale: Tensor,
    *,
    degree: int = 1,
    least_noise: float = DYNAMICS_NOISE,
    most_rows: int = 5000,
    previous: GaussianProcess | None = None,
    logged: bool = False,
    continues: Continues | None = None,
) -> GaussianProcess:
    """Standardise, keep at most `most_rows`, and fit from `previous` or from scratch.

    Given which rows are steps of one trajectory, it allows for noise in the readings.
    """
    from torchkrl.gp.fitting import fit_hyperparameters  # Policies load without GPyTorch.

    input_mean, target_mean = inputs.mean(0), targets.mean(0)
    varies = varying(targets)
    target_scale = targets.std(0, correction=0) * varies
    inputs = (inputs - input_mean) / input_scale
    targets = torch.where(varies, (targets - target_mean) / target_scale, 0.0)
    kept = informative_rows(inputs, most_rows if varies.any() else 2)

    warm = None
    if previous is not None and previous.inputs.shape[1:] == inputs.shape[1:]:
        old = previous.prior
        lengths = old.lengths * previous.input_scale / input_scale
        warm = Hyperparameters(lengths, old.signal, old.trend, old.noise)
    rows = kept[informative_rows(inputs[kept], FIT_ROWS)]
    restart = warm is None or len(rows) <= RESTART_ROWS

    def fitted(least_length: float) -> GaussianProcess:
        prior = fit_hyperparameters(
            inputs[rows], targets[rows], degree, least_length, least_noise, warm, restart
        )
        return GaussianProcess(
            inputs[kept], targets[kept], input_mean, input_scale, target_mean, target_scale, prior
        )

    gp = rough = fitted(ROUGH)
    if logged:
        gp = best_on_stretches(rough, fitted(SMOOTH), inputs, targets, least_noise)
    if continues is None:
        return gp
    residuals = targets - (gp.covariance(inputs) @ gp.factors[1])[..., 0].T
    if not (noisy := shows_sensor_noise(residuals, continues)).any():
        return gp
    rows = stretches(len(inputs), FIT_ROWS, inputs.device)
    correlation = error_correlation(continues[rows] & (rows.roll(-1) == rows + 1))
    prior = fit_hyperparameters(
        inputs[rows], targets[rows], degree, ROUGH, least_noise, rough.prior, True, correlation
    )
    sensed = given_noisy_rows(dataclasses.replace(gp, prior=prior), inputs, targets, continues)
    return sensed.where(noisy, gp)


def learn_reward(
    coordinates: Coordinates,
    inputs: Inputs,
    rewards: Tensor,
    most_rows: int,
    previous: GaussianProcess | None = None,
) -> LearnedReward:
    """The trend is quadratic, as most costs in control are."""
    gp = fit_gp(
        inputs,
        rewards[:, None],
        coordinates.input_scale(inputs),
        degree=2,
        least_noise=REWARD_NOISE,
        most_rows=most_rows,
        previous=previous,
    )
    worst, best = float(rewards.min()), float(rewards.max())
    spread = best - worst
    return LearnedReward(gp, worst - REWARD_LEGROOM * spread, best + REWARD_HEADROOM * spread)


def learn_world(
    task: Task,
    data: Transitions,
    reward: StateReward | LearnedReward | None,
    most_rows: int,
    previous: World | None = None,
) -> World:
    """Learn the dynamics, and whichever of the reward and the endings is not known."""
    rows = spread_out(len(data.states), 5000, data.states.device)
    sample = data.next_states[rows], data.states[rows]
    pairs = [] if task.model else recognise_pairs(task.observations, *sample)
    coordinates = Coordinates(task.observations, task.actions, pairs)
    if previous is not None and [list(pair) for pair in previous.coordinates.pairs] != pairs:
        previous = None
    space = coordinates.space
    states, next_states = coordinates.states(data.states), coordinates.states(data.next_states)
    inputs = coordinates.inputs(states, data.actions)
    changes = wrap_axes(next_states - states, space.angles)

    ordinary = _unless_rare(~data.terminated)
    endings: list[Fence | Pits]
    if task.model is not None and task.model.fenced:
        endings = [*Fence.around(space.low, space.high, 0.0, states)]
        smooth = smooth_rows(coordinates, data, data.valid)
    else:
        endings = learn_endings(next_states, data.terminated, data.rewards, space)
        smooth = smooth_rows(coordinates, data, ~data.terminated)

    dynamics = fit_gp(
        inputs[smooth],
        changes[smooth],
        coordinates.input_scale(inputs),
        most_rows=most_rows,
        previous=previous.dynamics if previous else None,
        logged=task.logged,
        continues=data.rows(smooth).continues,
    )
    if pairs and isinstance(reward, GaussianReward | QuadraticReward):
        reward = _goal_in_states(reward, coordinates)
    if reward is None:
        old = (
            previous.reward.gp if previous and isinstance(previous.reward, LearnedReward) else None
        )
        reward = learn_reward(coordinates, inputs[ordinary], data.rewards[ordinary], most_rows, old)
    return World(coordinates, dynamics, reward, endings)


def with_reward_function(
    world: World, function: Callable[..., Any], data: Transitions, rows: int, streams: Streams
) -> World:
    """Learn a Python reward all over the planning box, so that the policy can be stored."""
    coordinates, actions = world.coordinates, world.coordinates.actions
    box = planning_box(world, coordinates.states(data.next_states))
    states = box.spread(streams.uniform("reward state", 0, rows, box.size)[0])
    chosen = actions.spread(streams.uniform("reward action", 0, rows, actions.size)[0])
    next_states = world(states, chosen).mean
    rewards = call_reward(
        function, coordinates.observe(states), chosen, coordinates.observe(next_states)
    )
    reward = learn_reward(coordinates, coordinates.inputs(states, chosen), rewards, rows)
    return dataclasses.replace(world, reward=reward)


def _goal_in_states(
    reward: GaussianReward | QuadraticReward, coordinates: Coordinates
) -> StateReward:
    """A goal on a cosine and a sine is one on their angle, where the tangent's width counts."""
    goal, width = (
        [part[dim] for dim in coordinates.singles] for part in (reward.goal, reward.width)
    )
    for cos, sin in coordinates.pairs:
        goal.append(math.atan2(reward.goal[sin], reward.goal[cos]))
        along = math.hypot(
            math.sin(goal[-1]) / reward.width[cos], math.cos(goal[-1]) / reward.width[sin]
        )
        width.append(
            1 / along if along > 1e-9 else math.sqrt(min(reward.width[cos], reward.width[sin]))
        )
    return type(reward)(goal, width, coordinates.space.angles)


def smooth_rows(coordinates: Coordinates, data: Transitions, among: Tensor) -> Tensor:
    """A terminal step and a step into a limit may each break the smooth law of the others."""
    after = coordinates.states(data.next_states)
    low, high = coordinates.space.bounds(after.device)
    return _unless_rare(among & ~((after == low) | (after == high)).any(1))


def _unless_rare(rows: Tensor) -> Tensor:
    """These rows, or all rows if the exceptions are the rule."""
    return rows | (rows.sum() < len(rows) / 2)
