"""Gathering transitions by acting in the environment."""

import math
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from torchkrl.envs import Environment, Instances, Transitions
from torchkrl.envs.base import Flags
from torchkrl.envs.simulator import Follower, SimulatorInstances
from torchkrl.errors import InputError
from torchkrl.learners import KernelQ, Learner
from torchkrl.learners.lookahead import LookaheadLearner
from torchkrl.training.recorded import for_replicas, starting_log
from torchkrl.training.settings import Settings
from torchkrl.training.sources import Source

NO_AUTOGRAD = (LookaheadLearner, KernelQ)


class Rollouts(Source):
    """The learner acts. Steps that no update has seen yet are part of the state."""

    observations: Float[Tensor, "replica dim"]
    running: Flags
    ages: Int[Tensor, "replica"]
    returns: Float[Tensor, "replica"]

    def __init__(self, env: Environment, learner: Learner, settings: Settings) -> None:
        super().__init__(env, learner, settings)
        self.keep(
            observations=self.return_sums.new_zeros(len(self.streams), self.task.observations.size),
            running=self.episodes.bool(),
            ages=self.episodes.clone(),
            returns=self.return_sums.clone(),
        )
        self._start_episodes, self._time_limit = learner.start_episodes, learner.reached_time_limit
        self.most, self.learner_name = learner.most_transitions, learner.name
        # Inference mode has a third less overhead on each small operation. A tensor cached under
        # it can never enter autograd, so it is for the learners that are known to use none.
        self._mode = torch.inference_mode if isinstance(learner, NO_AUTOGRAD) else torch.no_grad
        self.clock, self.primed = 0, False
        self._primer: Transitions | None = None
        self.pending: list[Transitions] = []
        self.journal: list[Transitions] = []  # Every step, if the run writes a log.
        self._instances: Instances | None = None
        self._stored_instances: dict[str, Any] | None = None

    def finished(self) -> bool:
        return not self.pending and super().finished()

    def within_budget(self) -> Flags:
        return super().within_budget() & (self.transitions < self.most)

    def check_pace(self) -> None:
        _, limit, unit = self.spent()
        lengths = (self.transitions - self.ages * self.running) / self.episodes.clamp(min=1)
        if unit == "episode" and (length := float(lengths.max())) * limit > self.most:
            raise InputError(
                f"{self.learner_name} keeps every transition, up to {self.most:,}, and {limit} "
                f"episodes of {length:.0f} steps are {length * limit:,.0f}. Lower train.episodes "
                f"to {self.most // length:.0f}, or give the budget as train.transitions."
            )

    def warnings(self) -> list[str]:
        if not (super().within_budget() & (self.transitions >= self.most)).any():
            return []
        return [
            f"Training stopped short of train.episodes, at the limit of {self.most:,} "
            f"transitions that {self.learner_name} keeps. To avoid that, shorten the episodes with "
            "train.max_episode_steps, or give the budget as train.transitions."
        ]

    def prepare(self, learner: Learner) -> None:
        limits = self.env.time_limit(), self.settings.max_episode_steps
        if known := [limit for limit in limits if limit]:
            learner.reached_time_limit(min(known))
        if self.settings.start_log is not None and not self.primed:
            if not learner.most_transitions < math.inf:
                raise InputError(
                    f"{learner.name} keeps no transitions, so it cannot start from a log. "
                    "Leave out train.start_log, or use learner=gp_online."
                )
            self._primer = for_replicas(starting_log(self.settings.start_log, learner), learner)

    def opened(self) -> Instances:
        if self._instances is None:
            instances = self.env.open(self.streams)
            if self._stored_instances is not None:
                self.lost(self.running & ~instances.restore(self._stored_instances, self.running))
            self._instances = instances
        return self._instances

    def abandon(self, which: Flags) -> None:
        """End these replicas' episodes as a time limit would."""
        self._finish(which)
        for steps in (self.pending, self.journal):
            if steps:
                cut = steps[-1].truncated.clone()
                cut[:, -1] |= which
                steps[-1] = steps[-1]._replace(truncated=cut)

    def lost(self, which: Flags) -> None:
        """These episodes could not be restored."""
        self.abandon(which)

    def _finish(self, ended: Flags) -> None:
        self.episodes.add_(ended)
        self.return_sums.addcmul_(self.returns, ended)
        self.running.masked_fill_(ended, False)

    def collect(self, learner: Learner, interrupted: Callable[[], bool]) -> None:
        if self._primer is not None:
            return
        instances, follower = self.opened(), None
        if isinstance(learner, LookaheadLearner) and isinstance(instances, SimulatorInstances):
            greedy = learner.controller() if learner.compiled else None
            follower = greedy if greedy and greedy.follows(instances.simulator) else None
        wanted = learner.steps_per_update - sum(part.valid.shape[1] for part in self.pending)
        while wanted > 0 and (active := self.within_budget()).any():
            if interrupted():
                return
            if follower is None:
                self.step(instances, learner.act, active)
                if self.settings.transitions is not None:  # Or it would lose data.
                    enough = learner.has_seen_enough(self.ages, self.episodes)
                    if enough is not None:
                        self.abandon(enough & self.running)
            else:
                self._follow(instances, follower, active, wanted)
            wanted -= self.pending[-1].valid.shape[1]

    def gather(self, learner: Learner) -> Transitions:
        if self._primer is not None:
            primer, self._primer, self.primed = self._primer, None, True
            return primer
        gathered, self.pending = Transitions.join(self.pending), []
        return gathered

    def step(
        self, instances: Instances, act: Callable[[Tensor, int], Tensor], active: Flags
    ) -> None:
        with self._mode():
            self._step(instances, act, active)

    def _start(self, instances: Instances, active: Flags) -> None:
        starting = active & ~self.running
        if starting.any():
            self.observations = instances.reset(starting, self.episodes)
            self.ages.masked_fill_(starting, 0)
            self.returns.masked_fill_(starting, 0.0)
            self.running.logical_or_(starting)
            self._start_episodes(starting)

    def _record(self, steps: Transitions) -> None:
        self.pending.append(steps)
        if self.settings.write_log:
            self.journal.append(steps)

    @torch.inference_mode()
    def _follow(self, instances: Any, policy: Follower, active: Flags, most: int) -> None:
        """Take up to `most` steps at once, and stop where an episode or a budget ends."""
        self._start(instances, active)
        horizon = instances.simulator.horizon
        longest = min(horizon, self.settings.max_episode_steps or horizon)
        left = longest - self.ages
        if self.settings.transitions is not None:
            left = left.minimum(self.settings.transitions - self.transitions)
        count = max(min(most, int(left[active].min())), 1)
        steps = instances.follow(active, policy, count)
        self.clock += count
        self.transitions.add_(active, alpha=count)
        self.ages.add_(active, alpha=count)
        self.returns.add_(steps.rewards.cumsum(1)[:, -1] * active)
        steps.truncated[:, -1] |= self.ages >= longest
        self._record(steps)
        self._finish(steps.truncated[:, -1] & active)
        self.observations = instances.states

    def _step(
        self, instances: Instances, act: Callable[[Tensor, int], Tensor], active: Flags
    ) -> None:
        self._start(instances, active)
        actions = act(self.observations, self.clock)
        step = instances.step(active, actions)
        self.clock += 1
        self.transitions.add_(step.taken)
        self.ages.add_(step.taken)
        self.returns.addcmul_(step.rewards, step.taken)
        truncated = step.truncated
        if self.settings.max_episode_steps is not None:
            truncated = truncated | (self.ages >= self.settings.max_episode_steps)
        if (late := truncated & step.taken).any():
            self._time_limit(int(self.ages[late].max()))
        row = (self.observations, actions, step.rewards, step.observations, step.terminated)
        self._record(Transitions(*(part[:, None] for part in (*row, truncated, step.taken))))
        self._finish((step.terminated | truncated) & step.taken)
        self.observations = step.observations
        if step.failure is not None:
            raise step.failure
        # A black box shows its time limit only when a first episode reaches it.
        if self.task.model is None and (truncated & ~step.terminated & (self.episodes == 1)).any():
            self.check_pace()

    def get_extra_state(self) -> dict[str, Any]:
        self.journal = [Transitions.join(self.journal)] if self.journal else []
        return {
            "clock": self.clock,
            "primed": self.primed,
            "pending": [step._asdict() for step in self.pending],
            "journal": [steps._asdict() for steps in self.journal],
            "instances": self._instances.state() if self._instances else self._stored_instances,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.clock, self._stored_instances = state["clock"], state["instances"]
        self.primed = state["primed"]
        self.pending = [Transitions(**step) for step in state["pending"]]
        self.journal = [Transitions(**steps) for steps in state["journal"]]

    def close(self) -> None:
        if self._instances is not None:
            self._stored_instances = self._instances.state()
            self._instances.close()
            self._instances = None
