"""A second plan, whose rewards have a bonus that draws it to what the model does not know."""

import contextlib
from dataclasses import replace

from torchkrl.dynamics import Numbers, States
from torchkrl.models.novelty import novelty
from torchkrl.objectives.learned_reward import LearnedReward
from torchkrl.planners.value.bellman import Bellman, DivergedError
from torchkrl.planners.value.interpolation import Values
from torchkrl.planners.value.planner import ValuePlanner

# Standard deviations of optimism about a learned reward: its 95% interval.
OPTIMISM = 2.0
# Novelty must outweigh the cost of acting, by this factor.
NOVELTY_WEIGHT = 10.0
# The exploring plan starts from the greedy one, and need not be exact.
ITERATIONS = 4


def _bonus(bellman: Bellman, values: Values, seen: States) -> Numbers:
    """For each option at each support point.

    While no state looks better than another, only novelty can find the reward. After that, the
    plan is optimistic about the reward and the dynamics where their GPs are unsure.
    """
    outcomes, options = bellman.outcomes, bellman.tried.shape[1]
    rewards = outcomes.reward.view(-1, options)
    cost_of_acting = (rewards.amax(1) - rewards.amin(1)).mean()
    values = values * (1 - bellman.mdp.gamma)
    contrast = values.max() - values.min()
    if contrast <= cost_of_acting / 2 + 1e-6 * values.abs().max():
        weight = NOVELTY_WEIGHT * cost_of_acting if cost_of_acting > 0 else 1.0
        return weight * novelty(bellman.support.box, seen, outcomes.mean)
    extra = contrast * outcomes.epistemic.sqrt().clamp(max=1.0)
    if isinstance(reward := bellman.mdp.objective.reward, LearnedReward):
        states = bellman.support.points.repeat_interleave(options, 0)
        extra = extra + OPTIMISM * reward.deviation(states, bellman.tried.flatten(0, 1))
    return extra


def exploring(greedy: ValuePlanner, bellman: Bellman, seen: States) -> ValuePlanner:
    solution, value = greedy.solution, greedy.solution.value
    with contextlib.suppress(DivergedError):  # The greedy plan then explores, by its noise.
        bonus = _bonus(bellman, value.values, seen)
        solution = bellman.iterate(value.interpolator, ITERATIONS, value.values, bonus)
    return replace(greedy, solution=solution, search=bellman.search)
