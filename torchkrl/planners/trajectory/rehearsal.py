"""What a policy earns in a planner's model, under draws from its posterior."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.dynamics import Controls, Numbers, States, rollout
from torchkrl.envs import Transitions
from torchkrl.models.learned import LearnedDynamics
from torchkrl.objectives.learned_reward import LearnedReward
from torchkrl.planners.base import Imagined, Planner

# To displace the one that is preferred, a planner must cut its regret by this share. A regret
# counts as at least that share of the rewards' range.
CLEARLY = 0.03


class Rehearsal(NamedTuple):
    """Trials in the model of `world`, whose rewards lie between the `worst` and the `best`."""

    world: Planner
    worst: float
    best: float

    @classmethod
    def of(cls, world: Planner, data: Transitions) -> "Rehearsal":
        """Nothing is taken to be better than the best reward seen, unless the reward is known."""
        rows = data.states[-2000:], data.actions[-2000:]
        rewards = world.mdp(*rows, epistemic=False).reward
        if isinstance(world.mdp.objective.reward, LearnedReward) and not data.terminated.all():
            return cls(world, float(rewards.min()), float(data.rewards[~data.terminated].max()))
        return cls(world, float(rewards.min()), torch.inf)

    def run(
        self, policy: Callable[[States, int], Controls], starts: States, steps: int
    ) -> tuple[Imagined, Float[Tensor, "step start"]]:
        """Each start in a draw of its own from the posterior, and the deviation of each reward.

        Outside the region, or past an end stop, the model is a guess and the reward is the worst.
        """
        mdp = self.world.mdp
        model, reward = mdp.dynamics, mdp.objective.reward
        if isinstance(model, LearnedDynamics) and model.draw_size:
            model = model.drawn(model.normals(len(starts), "rehearsal")[1:])
        path = rollout(model.move, policy, starts, steps, mdp.objective.space.adjust)
        states, actions = path.states[:-1].flatten(0, 1), path.actions.flatten(0, 1)
        outcome = mdp(states, actions, epistemic=False)
        lost = self.world.is_outside(states) | ~outcome.reward.isfinite()
        if (stops := mdp.objective.stops) is not None:
            readings = states[:, : stops.low.shape[1]]
            lost |= ((readings < stops.low) | (readings > stops.high)).any(1)
        doubt = torch.zeros_like(outcome.reward)
        if isinstance(reward, LearnedReward):
            doubt = reward.deviation(outcome.mean if reward.on_arrival else states, actions)
        outcome = outcome._replace(
            reward=outcome.reward.clamp(self.worst, self.best).where(~lost, self.worst)
        )
        earned = outcome.while_alive(outcome.expected_reward, steps)
        doubt = outcome.while_alive(doubt.where(~lost, 0), steps)
        return Imagined(path.states[1:], earned, outcome.alive(steps)), doubt

    def scores(
        self, planners: Sequence[Planner], starts: States, steps: int, episode: int
    ) -> list[float]:
        """The mean return of each in an `episode`, with a bonus for the first.

        Plans seek out a learned reward's errors, so each is judged by a deviation less.
        """
        paths = [self.run(planner.policy(), starts, steps) for planner in planners]
        earned = [float(total(path.rewards - doubt, episode).mean()) for path, doubt in paths]
        best = min(self.best, max(float(path.rewards.max()) for path, _ in paths))
        regret = max(abs(best * episode - earned[0]), CLEARLY * (best - self.worst) * episode)
        earned[0] += CLEARLY * regret
        return earned


def total(rewards: Float[Tensor, "step start"], steps: int) -> Numbers:
    """Over so many steps. Those past the last earn what the last quarter did."""
    late = rewards[len(rewards) * 3 // 4 :]
    settled = late.mean(0) * (late[-1] != 0)  # Or the episode has ended.
    return rewards[:steps].sum(0) + max(steps - len(rewards), 0) * settled
