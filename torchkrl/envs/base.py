"""What training needs from any environment."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from torchkrl.components import Component
from torchkrl.envs.rewards import StateReward
from torchkrl.envs.transitions import Transitions
from torchkrl.spaces import Actions, Device, Space
from torchkrl.streams import Streams

Act = Callable[[Float[Tensor, "replica point dim"]], Float[Tensor, "replica point action"]]
Measures = dict[str, Float[Tensor, "replica"]]
Flags = Bool[Tensor, "replica"]

# The note on a SystemExit or KeyboardInterrupt that came while the run was fit to be saved.
IN_ENVIRONMENT = "This was raised inside the environment."


def stepper(act: Act) -> Act:
    """`act` for one batch of episodes, from their start. A controller keeps their state in it."""
    return act.stepper() if hasattr(act, "stepper") else act


class Tracking(NamedTuple):
    """The settings of `Track`, with the outputs as indices and every default filled in."""

    outputs: list[int]
    setpoint: list[float] | None
    weights: list[float]
    max_move: list[float]
    move_weight: float
    max_sensitivity: float
    adapt: bool | str
    trip: bool
    # With NaN for an output or an action that has none. A band is its low and its high ends.
    band: list[list[float]] | None = None
    prices: list[float] | None = None
    preferred: list[float] | None = None


@dataclass(frozen=True)
class Task:
    """All that a learner is told. A black box has no `model` (a `Simulator`) and no `reward`."""

    observations: Space
    actions: Actions
    model: Any = None
    reward: StateReward | None = None
    logged: bool = False
    reward_function: Callable[..., Any] | None = None
    # The last observations may be measured inputs. Some inputs may act within their own row.
    disturbances: int = 0
    feedthrough: Sequence[str] = ()
    # From the objective, whose docstring describes them.
    limits: Space | None = None
    bridge_steps: int = 0
    safe_action: list[float] | None = None
    tracking: Tracking | None = None
    cost: Any = None
    # Whether the user gives and gets angles in degrees. The fields above are in radians even so.
    degrees: bool = False

    def scales(self, device: Device) -> Float[Tensor, "observed"]:
        """The user's units for each inner unit: 180 / pi for an angle in degrees, and else 1."""
        return self.observations.scales(self.degrees, device)


class HeldOut(NamedTuple):
    """Transitions to test a model on. If the learner has seen them, `rest` is to fit another on."""

    test: Transitions
    rest: Transitions | None = None


class Step(NamedTuple):
    """What followed an action. With a `failure`, only the replicas in `taken` moved."""

    observations: Float[Tensor, "replica dim"]
    rewards: Float[Tensor, "replica"]
    terminated: Flags
    truncated: Flags
    taken: Flags
    failure: BaseException | None = None


class Instances(ABC):
    """One running copy of an environment for each replica."""

    @abstractmethod
    def reset(self, which: Flags, episodes: Int[Tensor, "replica"]) -> Float[Tensor, "replica dim"]:
        """Start these replicas' episodes of these numbers, and return all observations."""

    @abstractmethod
    def step(self, which: Flags, actions: Float[Tensor, "replica action"]) -> Step: ...

    @abstractmethod
    def state(self) -> dict[str, Any]: ...

    @abstractmethod
    def restore(self, state: dict[str, Any], running: Flags) -> Flags:
        """Return to `state`, and say which of the `running` episodes can go on."""

    def close(self) -> None:  # noqa: B027
        """Release what the copies hold."""


@dataclass(eq=False)
class Environment(Component, ABC):
    """Settings alone: making one starts nothing. `measures` are the keys that `evaluate` gives."""

    measures: ClassVar[tuple[str, ...]] = ("eval_return",)

    @abstractmethod
    def task(self) -> Task: ...

    def time_limit(self) -> int | None:
        """The steps after which an episode is cut off, where that is declared."""
        return None

    def task_from(self, observations: Space, actions: Actions) -> Task:
        """The task of a stored run, without touching the outside world."""
        return Task(observations, actions)

    def check_reward(self) -> None:
        """Raise `InputError` if there is no reward to learn from."""

    def held_out(self, device: torch.device) -> HeldOut | None:
        return None

    def is_available(self) -> bool:
        """Whether there is something to run episodes on."""
        return True

    def why_no_copies(self) -> str | None:
        """The cause and the remedy, if there can be no instance beside the one that trains."""
        return None

    def episodes_on_curve(self, episodes: int) -> int:
        """How many of the summary's evaluation episodes each row of the metrics gets."""
        return episodes

    def default_budget(self) -> dict[str, int]:
        """A budget that takes the place of the learner's default."""
        return {}

    @abstractmethod
    def open(self, streams: Streams) -> Instances: ...

    @abstractmethod
    def evaluate(self, act: Act, replicas: int, episodes: int, device: torch.device) -> Measures:
        """Means over the same fixed episodes for every replica, apart from any training copy."""
