"""Any Gymnasium environment, used as a black box through `reset` and `step`."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from torchkrl.components import UNSTORED
from torchkrl.effort import effort
from torchkrl.envs.base import Act, Environment, Instances, Measures, Task, stepper
from torchkrl.envs.gym_copy import GymCopy
from torchkrl.envs.gym_instances import GymInstances
from torchkrl.errors import InputError, check_count, check_flag
from torchkrl.streams import Streams

logger = logging.getLogger(__name__)

# Over all replicas, though each gets at least one.
MOST_COPIES = 1000


@dataclass(eq=False)
class Gym(Environment):
    """A Gymnasium environment, by its id, as an object or from a factory.

    Args:
        id: for `gymnasium.make`, also as "module:Name-v0".
        kwargs: for `gymnasium.make`.
        angles: the name or index of each observed raw angle, and [cosine, sine] for each pair.
        replay: on resume, reach the stored state by repeating the episode's actions.
        eval_copies: environments that evaluation runs side by side for each replica.
        curve_episodes: the most evaluation episodes for a row of the metrics, to spare time.
        source: in place of `id`, an environment object or a function that makes one.
    """

    name = "gym"
    id: str | None = "Pendulum-v1"
    kwargs: dict[str, Any] | None = None
    angles: Sequence[Any] = ()
    replay: bool = True
    eval_copies: int = 50
    curve_episodes: int = 10
    source: Any = field(default=None, metadata=UNSTORED)

    def __post_init__(self) -> None:
        if self.source is not None:
            self.id = None
            if self.kwargs:
                logger.warning("env.kwargs is not used: it is for an id, and this is a `source`.")
        if not isinstance(self.id, str | None) or not isinstance(self.kwargs, dict | None):
            raise InputError("env.id must be a name, and env.kwargs a dict such as '{g: 9.81}'.")
        if not isinstance(self.angles, list | tuple):
            raise InputError(f"env.angles must be a list such as [0], not {self.angles!r}.")
        check_flag("env.replay", self.replay)
        check_count("env.eval_copies", self.eval_copies)
        check_count("env.curve_episodes", self.curve_episodes, least=0)

    @property
    def _is_object(self) -> bool:
        return hasattr(self.source, "step") and not isinstance(self.source, type)

    def _make(self) -> Any:
        """A new environment, which the caller closes."""
        import gymnasium

        from torchkrl.envs.gym_clone import clone

        if self.id is None and self.source is None:
            raise InputError(
                "This run trained on a Python object, which a checkpoint cannot hold. Pass it "
                "again, as in torchkrl.resume(run, env=my_env)."
            )
        try:
            if self._is_object:
                return clone(self.source)
            if self.source is not None:
                return self.source()
            # The checker only warns, of what `GymCopy` refuses.
            return gymnasium.make(
                str(self.id), **{"disable_env_checker": True, **(self.kwargs or {})}
            )
        except Exception as error:
            remedy = (
                "Pass a function that makes one, or use one replica and eval_episodes=0."
                if self._is_object
                else "Check env.id and env.kwargs; write your own as env.id=module:Name-v0."
            )
            raise InputError(
                f"Cannot make the environment {self.id or self.source!r}: "
                f"{str(error).rstrip('.')}. {remedy}"
            ) from error

    @cached_property
    def _task(self) -> Task:
        from torchkrl.envs.gym_spaces import action_space, check_single, observation_space

        with ExitStack() as stack:
            env = self.source if self._is_object else self._closing(stack)
            check_single(env)
            self._time_limit = getattr(getattr(env, "spec", None), "max_episode_steps", None)
            seen = observation_space(env.observation_space, self.angles)
            return Task(seen, action_space(env.action_space))

    def _closing(self, stack: ExitStack) -> Any:
        env = self._make()
        stack.callback(env.close)
        return env

    def is_available(self) -> bool:
        return self.id is not None or self.source is not None

    @cached_property
    def _copy_fault(self) -> str | None:
        from torchkrl.envs.gym_clone import clone_fault

        if self._is_object:
            return clone_fault(self.source, self.task())
        if self.source is None:
            return None
        first, second = self._make(), self._make()
        if getattr(first, "unwrapped", first) is getattr(second, "unwrapped", second):
            return "the function returns the same one at every call"
        first.close()
        second.close()
        return None

    def why_no_copies(self) -> str | None:
        return self._copy_fault and (
            f"The environment cannot be copied: {self._copy_fault}. Pass a factory, a function "
            "that makes a new environment at each call, in place of the object."
        )

    def episodes_on_curve(self, episodes: int) -> int:
        return min(episodes, self.curve_episodes)

    def task(self) -> Task:
        return self._task

    def time_limit(self) -> int | None:
        self.task()
        return self._time_limit

    def open(self, streams: Streams) -> Instances:
        task = self.task()
        envs = [self._make() for _ in range(len(streams) - self._is_object)]
        copies = [GymCopy(env, task) for env in [self.source] * self._is_object + envs]
        return GymInstances(copies, streams, self.replay, owned=not self._is_object)

    def evaluate(self, act: Act, replicas: int, episodes: int, device: torch.device) -> Measures:
        """On the reset seeds from 0 up."""
        if reason := self.why_no_copies():
            raise InputError(f"Evaluation runs on copies. {reason}")
        task, width = self.task(), min(self.eval_copies, max(MOST_COPIES // replicas, 1), episodes)
        with ExitStack() as stack:
            copies = [GymCopy(self._closing(stack), task) for _ in range(replicas * width)]
            total = np.zeros(replicas)
            for first in range(0, episodes, width):
                seeds = range(first, min(first + width, episodes))
                used = [copies[r * width + i] for r in range(replicas) for i in range(len(seeds))]
                for rewards in _side_by_side(used, seeds, stepper(act), device):
                    total += rewards.sum(1)
        return {"eval_return": torch.as_tensor(total / episodes, device=device)}


def _side_by_side(
    copies: Sequence[GymCopy], seeds: range, act: Act, device: torch.device
) -> Iterator[np.ndarray]:
    """One episode on each copy, the seeds repeating for each replica: rewards [replica, seed]."""
    seen = np.array([copy.reset(seeds[i % len(seeds)]) for i, copy in enumerate(copies)])
    running = set(range(len(copies)))
    for _ in range(effort().longest_episode):
        batch = torch.tensor(seen, device=device).unflatten(0, (-1, len(seeds)))
        actions, rewards = act(batch).flatten(0, 1).cpu().numpy(), np.zeros(len(copies))
        for i in sorted(running):
            seen[i], rewards[i], *ends = copies[i].step(actions[i])
            if any(ends):
                running.remove(i)
        yield rewards.reshape(-1, len(seeds))
        if not running:
            return
    logger.warning("Evaluation cut episodes off after %d steps.", effort().longest_episode)
