"""Feeding a learner the trials that a user's own loop has run."""

import torch

from torchkrl.envs import Environment, Transitions
from torchkrl.envs.own_loop import USERS_OWN
from torchkrl.errors import InputError
from torchkrl.learners import Learner
from torchkrl.training.settings import Settings
from torchkrl.training.sources import Source


class Handed(Source):
    """`learned` names the trials that the learner has had. `waiting` holds the next by name."""

    def __init__(self, env: Environment, learner: Learner, settings: Settings) -> None:
        super().__init__(env, learner, settings)
        self.learned: list[str] = []
        self.waiting: dict[str, Transitions] = {}

    def prepare(self, learner: Learner) -> None:
        raise InputError(USERS_OWN)

    def finished(self) -> bool:
        return not self.waiting

    def gather(self, learner: Learner) -> Transitions:
        trials, self.waiting = self.waiting, {}
        data = Transitions(*map(torch.cat, zip(*trials.values(), strict=True)))
        self.learned += trials
        self.transitions += len(data.states)
        self.episodes += len(trials)
        self.return_sums += data.rewards.sum()
        return data.map(lambda column: column[None])

    def get_extra_state(self) -> list[str]:
        return list(self.learned)

    def set_extra_state(self, state: list[str]) -> None:
        self.learned = state
