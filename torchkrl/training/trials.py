"""Greedy episodes that choose when to stop and which checkpoint is best, paid from the budget."""

from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from torchkrl.envs import Environment
from torchkrl.envs.base import Flags
from torchkrl.learners import Learner
from torchkrl.training.rollouts import Rollouts
from torchkrl.training.settings import Settings


class RolloutsWithTrials(Rollouts):
    """The learner gets the trials' transitions too, in its next update."""

    scores: Float[Tensor, "replica"]  # The mean return of the latest whole trial.
    stopped: Flags
    trial_goal: Int[Tensor, "replica"]  # The count of episodes at which the open trial ends.
    sums_before: Float[Tensor, "replica"]
    best: Float[Tensor, ""]
    latest: Int[Tensor, ""]  # The update after which the latest trial began.

    def __init__(self, env: Environment, learner: Learner, settings: Settings) -> None:
        super().__init__(env, learner, settings)
        self.keep(
            scores=self.returns - torch.inf,
            stopped=self.running.clone(),
            trial_goal=self.episodes.clone(),
            sums_before=self.returns.clone(),
            best=self.returns.sum() - torch.inf,
            latest=self.episodes.sum(),
        )

    def within_budget(self) -> Flags:
        return super().within_budget() & ~self.stopped

    def _begin_trial(self, which: Flags) -> None:
        self.abandon(which & self.running)
        self.trial_goal = torch.where(
            which, self.episodes + self.settings.trial_episodes, self.trial_goal
        )
        self.sums_before = torch.where(which, self.return_sums, self.sums_before)

    def lost(self, which: Flags) -> None:
        super().lost(which)
        self._begin_trial(which & (self.trial_goal > 0))  # Part of an episode is no score.

    def try_policy(self, learner: Learner, updates: int, interrupted: Callable[[], bool]) -> bool:
        instances = self.opened()
        if updates > self.latest and updates % self.settings.trial_every == 0:
            self.latest.fill_(updates)
            self._begin_trial(self.within_budget())
        if not self.trial_goal.any():
            return False
        step = learner.controller().stepper()

        def act(seen: Tensor, clock: int) -> Tensor:
            return step(seen[:, None], self.ages[:, None] == 0)[:, 0]

        while (active := self.within_budget() & (self.episodes < self.trial_goal)).any():
            if interrupted():
                return False
            self.step(instances, act, active)

        whole = (self.trial_goal > 0) & (self.episodes >= self.trial_goal)
        returns = (self.return_sums - self.sums_before) / self.settings.trial_episodes
        self.scores = torch.where(whole, returns, self.scores)
        self.trial_goal.zero_()
        if self.settings.target_return is not None:
            self.stopped |= self.scores >= self.settings.target_return
            # The policy that passed is the one to keep, so it learns no more.
            going = ~self.stopped[:, None]
            self.pending = [step._replace(valid=step.valid & going) for step in self.pending]
        improved = bool(self.scores.mean() > self.best)
        self.best = self.best.maximum(self.scores.mean())
        return improved

    def warnings(self) -> list[str]:
        if self.scores.isfinite().all():
            return super().warnings()
        return [
            *super().warnings(),
            "The budget ran out before a whole trial, so no policy was judged. "
            "Lower trial.every or trial.episodes, or raise the budget.",
        ]
