"""A plant that the user's own loop drives."""

from dataclasses import dataclass

import torch

from torchkrl.envs.base import Act, Environment, Instances, Measures, Task
from torchkrl.errors import InputError
from torchkrl.spaces import Actions, Space
from torchkrl.streams import Streams

USERS_OWN = "This run's trials come from your own loop. Continue it with torchkrl.Rig.open(RUN)."


@dataclass(eq=False)
class OwnLoop(Environment):
    """The last `disturbances` observations are measured inputs."""

    disturbances: int = 0

    def task(self) -> Task:
        raise InputError(USERS_OWN)

    def task_from(self, observations: Space, actions: Actions) -> Task:
        return Task(observations, actions, disturbances=self.disturbances)

    def is_available(self) -> bool:
        return False

    def open(self, streams: Streams) -> Instances:
        raise InputError(USERS_OWN)

    def evaluate(self, act: Act, replicas: int, episodes: int, device: torch.device) -> Measures:
        return {}
