"""What a policy does in its own model, and whether that is what the user asked for."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.envs import Transitions
from torchkrl.envs.rewards import GaussianReward, QuadraticReward
from torchkrl.gp.agent import Agent
from torchkrl.gp.curiosity import novelty
from torchkrl.gp.subsets import spread_out
from torchkrl.gp.world import LearnedReward, States
from torchkrl.spaces import tensor, varying, wrap_axes

# The predicted return is over `STEPS`. A slow plant gets up to `LONGER` times as many to settle.
STARTS, STEPS, LONGER = 10, 100, 3
# A state is outside the data at this novelty, and a policy leaves it with this share of steps.
NOVEL, LEAVES = 0.5, 0.2
# A plan fails if it falls short of the best reward by this share of what the data falls short.
SHORTFALL = 0.5


class Imagined(NamedTuple):
    """After each step along the model's mean. `rewards` count the chance of having ended."""

    states: Float[Tensor, "step start dim"]
    rewards: Float[Tensor, "step start"]
    alive: Float[Tensor, "step start"]


def imagine(agent: Agent, seen: States, steps: int) -> Imagined:
    states = seen[spread_out(len(seen), STARTS, seen.device)]
    alive, path = torch.ones_like(states[:, 0]), []
    for _ in range(steps):
        outcome = agent.world(states, agent.greedy(states))
        path.append((outcome.mean, alive * outcome.expected_reward, alive * outcome.survival))
        states, _, alive = path[-1]
    return Imagined(*map(torch.stack, zip(*path, strict=True)))


def predictions(agent: Agent, path: Imagined, seen: States) -> dict[str, float]:
    states, rewards, alive = (part.flatten(0, 1) for part in path)
    low, high = agent.interpolator.support.box.bounds(seen.device)
    outside = novelty(agent.world, seen, states, high - low) > NOVEL
    discounts = agent.gamma ** torch.arange(STEPS, dtype=seen.dtype, device=seen.device)
    return {
        "model_predicted_return": float(discounts @ rewards.view(STEPS, -1).mean(1)),
        "share_outside_data": float(outside.double() @ alive / alive.sum().clamp(min=1e-9)),
    }


def unreachable(agent: Agent, data: Transitions) -> list[str]:
    """Warnings that the data gives the plan nothing to aim for."""
    world, said = agent.world, []
    seen, space = world.coordinates.states(data.next_states), world.coordinates.space
    if isinstance(reward := world.reward, GaussianReward | QuadraticReward):
        offsets = wrap_axes(seen - tensor(reward.goal, seen.device), space.angles)
        low, high = (offsets / tensor(reward.width, seen.device)).aminmax(dim=0)
        for dim in ((low > 1) | (high < -1)).nonzero()[:, 0].tolist():
            said.append(
                f"The goal is outside the data: {space.names[dim]!r} should reach "
                f"{reward.goal[dim]:.6g}, and was seen from {seen[:, dim].min():.6g} to "
                f"{seen[:, dim].max():.6g}. Check the goal and its units, or gather data there."
            )
    elif isinstance(reward, LearnedReward) and not data.terminated.any():
        points = agent.interpolator.support.points
        actions = data.actions[spread_out(len(seen), len(points), seen.device)]
        by_state = reward(world.coordinates.inputs(points, actions[:1].expand(len(points), -1)))
        by_action = reward(world.coordinates.inputs(seen[:1].expand(len(actions), -1), actions))
        if not varying(by_state[:, None]) or by_state.std() < 0.05 * by_action.std():
            said.append(
                "The reward was the same in every state, and no episode terminated, so the policy "
                "has nothing to aim for. Check the reward. If it is sparse, gather more data."
            )
    return said


def off_goal(agent: Agent, path: Imagined, data: Transitions) -> list[str]:
    """A warning if, from most starts, the plan ends anywhere but where the task is done."""
    world, last = agent.world, len(path.states) * 2 // 3
    ends, ordinary = path.alive[-1].median() < 0.5, data.rewards[~data.terminated]
    remedy = "Gather more data, or raise learner.support_points or learner.gamma."
    if data.terminated.any() and isinstance(world.reward, LearnedReward) and len(ordinary):
        wanted = data.rewards[data.terminated].max() > ordinary.max() / (1 - agent.gamma)
        if wanted != ends:
            does = "never reaches the end that pays best" if wanted else "ends its episodes early"
            return [f"In its own model, the policy {does} from most starts. {remedy}"]
    if ends or not len(ordinary):
        return []
    if isinstance(reward := world.reward, GaussianReward | QuadraticReward):
        space, device = world.coordinates.space, ordinary.device
        offsets = wrap_axes(path.states[last:] - tensor(reward.goal, device), space.angles)
        offsets = offsets.abs().mean(0).median(0).values
        if (tolerances := offsets / tensor(reward.width, device)).max() > 1:
            dim = tolerances.argmax()
            return [
                f"In its own model, the policy settles off its goal: {space.names[dim]!r} stays "
                f"{offsets[dim]:.3g} away, and the tolerance is {reward.width[dim]:.3g}. "
                f"Check that the actions can hold the goal. {remedy}"
            ]
        return []
    settled = (path.rewards[last:].sum(0) / path.alive[last:].sum(0).clamp(min=1e-9)).median()
    best = ordinary.max()
    if best - settled > SHORTFALL * (best - ordinary.mean()) + 1e-3 * best.abs():
        return [
            f"In its own model, the policy settles off its goal: it earns {settled:.3g} a step, "
            f"and the best seen is {best:.3g}. {remedy}"
        ]
    return []
