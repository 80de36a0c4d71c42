"""A bonus on the reward that draws an agent to what it does not know."""

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.gp.planner import Plan, Planner
from torchkrl.gp.regression import GaussianProcess, Hyperparameters
from torchkrl.gp.subsets import informative_rows
from torchkrl.gp.world import LearnedReward, States, World
from torchkrl.spaces import embed_angles, embedded_dims

# Standard deviations of optimism about a learned reward.
OPTIMISM = 2.0
# For the GP that measures novelty: its length scale in shares of the range, and its noise.
NOVELTY_LENGTH, NOVELTY_NOISE, NOVELTY_POINTS = 0.1, 0.01, 500
# Novelty must outweigh the cost of acting, by this factor.
NOVELTY_WEIGHT = 10.0


def novelty(world: World, seen: States, states: States, span: Tensor) -> Float[Tensor, "point"]:
    """The variance of a unit GP that has observed the states seen: 0 among them, 1 far away."""
    angles = world.coordinates.space.angles
    scale = NOVELTY_LENGTH * span[embedded_dims(len(span), angles)]
    middle = embed_angles(seen, angles).mean(0)
    inputs = (embed_angles(seen, angles) - middle) / scale
    inputs = inputs[informative_rows(inputs, NOVELTY_POINTS)]
    one = inputs.new_ones(1)
    prior = Hyperparameters(torch.ones_like(inputs[:1]), one, 0 * one[None], NOVELTY_NOISE * one)
    unit = GaussianProcess(inputs, 0 * inputs[:, :1], middle, scale, 0 * one, one, prior)
    return unit.predict(embed_angles(states, angles))[1][:, 0]


def bonus(world: World, planner: Planner, plan: Plan, seen: States) -> Float[Tensor, "outcome"]:
    """For each option at each support point.

    While no state looks better than another, only novelty can find the reward. After that, the
    agent is optimistic about the reward and the dynamics where their GPs are unsure.
    """
    outcomes, options = planner.outcomes, planner.tried.shape[1]
    rewards = outcomes.reward.view(-1, options)
    cost_of_acting = (rewards.amax(1) - rewards.amin(1)).mean()
    values = plan.value.values * (1 - planner.gamma)
    contrast = values.max() - values.min()
    if contrast <= cost_of_acting / 2 + 1e-6 * values.abs().max():
        low, high = planner.support.box.bounds(seen.device)
        weight = NOVELTY_WEIGHT * cost_of_acting if cost_of_acting > 0 else 1.0
        return weight * novelty(world, seen, outcomes.mean, high - low)
    extra = contrast * outcomes.doubt.sqrt().clamp(max=1.0)
    if isinstance(world.reward, LearnedReward):
        states = planner.support.points.repeat_interleave(options, 0)
        inputs = world.coordinates.inputs(states, planner.tried.flatten(0, 1))
        extra = extra + OPTIMISM * world.reward.gp.predict(inputs)[1][:, 0].sqrt()
    return extra
