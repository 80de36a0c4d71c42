"""What a policy does in its own model, and whether that is what the user asked for."""

import torch

from torchkrl.dynamics import States
from torchkrl.effort import effort
from torchkrl.envs import Transitions
from torchkrl.envs.rewards import GaussianReward, QuadraticReward
from torchkrl.gp.subsets import spread_out
from torchkrl.models.novelty import novelty
from torchkrl.objectives.learned_reward import LearnedReward
from torchkrl.planners.base import MDP, Imagined, Planner
from torchkrl.spaces import tensor, wrap_axes

# A slow plant gets up to `LONGER` times the imagined steps to settle.
STARTS, LONGER = 10, 3
# A state is outside the data at this novelty, and a policy leaves it with this share of steps.
NOVEL, LEAVES = 0.5, 0.2
# A plan fails if it falls short of the best reward by this share of what the data falls short.
SHORTFALL = 0.5


def imagine(planner: Planner, seen: States, steps: int) -> Imagined:
    starts = seen[spread_out(len(seen), STARTS, seen.device)]
    path, rewards, alive = planner.mdp.rollout(planner.policy(), starts, steps * planner.repeat)
    return Imagined(path.states[1:], rewards, alive)


def predictions(planner: Planner, path: Imagined, seen: States) -> dict[str, float]:
    steps = effort().imagined_steps
    states, rewards, alive = (part[:steps].flatten(0, 1) for part in path)
    outside = novelty(planner.region()[0], seen, states) > NOVEL
    discounts = planner.mdp.gamma ** torch.arange(steps, dtype=seen.dtype, device=seen.device)
    return {
        "model_predicted_return": float(discounts @ rewards.view(steps, -1).mean(1)),
        "share_outside_data": float(outside.double() @ alive / alive.sum().clamp(min=1e-9)),
    }


def unreachable(mdp: MDP, data: Transitions, degrees: bool = False) -> list[str]:
    """Warnings that the data gives the plan nothing to aim for."""
    seen, space, said = data.next_states, mdp.objective.space, []
    if isinstance(reward := mdp.objective.reward, GaussianReward | QuadraticReward):
        offsets = wrap_axes(seen - tensor(reward.goal, seen.device), space.angles)
        low, high = (offsets / tensor(reward.width, seen.device)).aminmax(dim=0)
        scales = space.scales(degrees, seen.device)
        goal, seen = tensor(reward.goal, seen.device) * scales, seen * scales
        for dim in ((low > 1) | (high < -1)).nonzero()[:, 0].tolist():
            said.append(
                f"The goal is outside the data: {space.names[dim]!r} should reach "
                f"{goal[dim]:.6g}, and was seen from {seen[:, dim].min():.6g} to "
                f"{seen[:, dim].max():.6g}. Check the goal and its units, or gather data there."
            )
    flat = isinstance(reward, LearnedReward) and reward.is_flat(data.states, data.actions)
    if flat and not data.terminated.any():
        said.append(
            "The reward was the same in every state, and no episode terminated, so the policy "
            "has nothing to aim for. Check the reward. If it is sparse, gather more data."
        )
    return said


def off_goal(mdp: MDP, path: Imagined, data: Transitions, degrees: bool = False) -> list[str]:
    """A warning if, from most starts, the plan ends anywhere but where the task is done."""
    reward, last = mdp.objective.reward, len(path.states) * 2 // 3
    ends, ordinary = path.alive[-1].median() < 0.5, data.rewards[~data.terminated]
    remedy = "Gather more data, or plan finer or further ahead."
    if data.terminated.any() and isinstance(reward, LearnedReward) and len(ordinary):
        wanted = data.rewards[data.terminated].max() > ordinary.max() / (1 - mdp.gamma)
        if wanted != ends:
            does = "never reaches the end that pays best" if wanted else "ends its episodes early"
            return [f"In its own model, the policy {does} from most starts. {remedy}"]
    if ends or not len(ordinary):
        return []
    if isinstance(reward, GaussianReward | QuadraticReward):
        space, device = mdp.objective.space, ordinary.device
        offsets = wrap_axes(path.states[last:] - tensor(reward.goal, device), space.angles)
        offsets = offsets.abs().mean(0).median(0).values
        if (tolerances := offsets / tensor(reward.width, device)).max() > 1:
            dim = int(tolerances.argmax())
            scale = float(space.scales(degrees, device)[dim])
            return [
                f"In its own model, the policy settles off its goal: {space.names[dim]!r} stays "
                f"{offsets[dim] * scale:.3g} away, and the tolerance is "
                f"{reward.width[dim] * scale:.3g}. Check that the actions can hold the goal. "
                f"{remedy}"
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
