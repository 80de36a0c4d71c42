"""Where transitions come from."""

from torchkrl.envs.base import Environment, Instances, Task
from torchkrl.envs.gym import Gym
from torchkrl.envs.hill import ParkOnHill
from torchkrl.envs.log import Log
from torchkrl.envs.own_loop import OwnLoop
from torchkrl.envs.pendulum import Pendulum
from torchkrl.envs.simulator import Simulator
from torchkrl.envs.transitions import Transitions

__all__ = [
    "Environment",
    "Gym",
    "Instances",
    "Log",
    "OwnLoop",
    "ParkOnHill",
    "Pendulum",
    "Simulator",
    "Task",
    "Transitions",
]
