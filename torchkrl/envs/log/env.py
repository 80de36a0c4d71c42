"""A log as an environment: transitions that can be learned from, but not added to."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.components import UNSTORED
from torchkrl.envs.base import Act, Environment, Instances, Measures, Task
from torchkrl.envs.log.account import Account
from torchkrl.envs.log.actions import choices, follows_from_the_rest, is_switched
from torchkrl.envs.log.layout import Layout, listed, names_in
from torchkrl.envs.rewards import (
    GaussianReward,
    QuadraticReward,
    StateReward,
    call_reward,
    in_degrees,
    widened,
)
from torchkrl.envs.transitions import Transitions
from torchkrl.errors import InputError, check_choice, check_number
from torchkrl.labels import in_order
from torchkrl.spaces import DEGREES, Actions, Space
from torchkrl.streams import Streams

FEWEST_TRANSITIONS = 10
# An action whose steps vary by less than this share of its logged range is constant.
AVERAGED_OUT = 1e-6
GOAL_SHAPES = {"gaussian": GaussianReward, "quadratic": QuadraticReward}

logger = logging.getLogger(__name__)


class Contents(NamedTuple):
    """What a log's files hold. `applied` is the actions of `path` before any resampling."""

    learned: Transitions
    held_out: Transitions | None
    applied: Float[Tensor, "row action"]
    step: float | None
    dated: bool
    warnings: list[str]


@dataclass(eq=False, kw_only=True)
class Log(Layout, Environment):
    """CSV logs, in which row t holds a state, the action then applied, and the reward for it.

    `reward` is a column, or a function of NumPy batches (states, actions, next_states).
    docs/logs.md describes the other settings.
    """

    name = "log"
    path: Any
    goal: Any = None
    tolerance: Any = None
    goal_shape: str = "gaussian"
    action_low: Any = None
    action_high: Any = None
    continuous: bool | Sequence[str] = False
    holdout: Any = None
    feedthrough: Sequence[str] = ()
    reward_function: Callable[..., Any] | None = field(default=None, metadata=UNSTORED)

    def __post_init__(self) -> None:
        if callable(self.reward):
            self.reward, self.reward_function = None, self.reward
        for key in ("path", "holdout"):
            files = names_in(getattr(self, key), key)
            setattr(self, key, [os.path.abspath(os.path.expanduser(file)) for file in files])
        if not self.path:
            raise InputError("env.path is empty. A log needs at least one.")
        if set(self.path) & set(self.holdout):
            raise InputError("A file is in both env.path and env.holdout. Keep it out of one.")
        super().__post_init__()
        check_choice("env.goal_shape", self.goal_shape, GOAL_SHAPES)
        if not isinstance(self.continuous, bool):
            self.continuous = names_in(self.continuous, "continuous")
            for name in self.continuous:
                check_choice("action column in env.continuous,", name, self.action)
        self.feedthrough = names_in(self.feedthrough, "feedthrough")
        for name in self.feedthrough:
            check_choice("input in env.feedthrough,", name, [*self.action, *self.disturbances])
        self._check_numbers()

    def _check_numbers(self) -> None:
        for key in ("goal", "tolerance", "action_low", "action_high"):
            columns = self.action if key.startswith("action") else self.state
            interval = "(0, inf]" if key == "tolerance" else "(-inf, inf)"
            values = listed(in_order(getattr(self, key), columns, f"env.{key}"), key)
            if values and len(values) != len(columns):
                raise InputError(f"env.{key} needs one number for each of {columns}, not {values}.")
            for value in values:
                check_number(f"env.{key}", value, interval)
            setattr(self, key, values or None)

    def _goal_reward(self) -> StateReward | None:
        if self.goal is None or self.tolerance is None:
            return None
        angles = self.angle_axes if self.degrees else ()
        goal, tolerance = (
            [value / DEGREES if axis in angles else value for axis, value in enumerate(values)]
            for values in (self.goal, self.tolerance)
        )
        reward = GOAL_SHAPES[self.goal_shape](goal, tolerance, self.angle_axes)
        return widened(reward, len(self.disturbances))

    def _function_of_radians(self) -> Callable[..., Any] | None:
        if self.reward_function is None or not self.degrees:
            return self.reward_function
        return partial(in_degrees, self.reward_function, self.angle_axes)

    def check_reward(self) -> None:
        given = [self.reward, self.reward_function, self.goal]
        if given.count(None) != 2 or (self.goal is None) != (self.tolerance is None):
            raise InputError(
                "A log needs one kind of reward: a column as env.reward, or else both env.goal "
                "and env.tolerance, each with a number for every state column."
            )

    @cached_property
    def recorded(self) -> tuple[Transitions, Transitions | None]:
        """The transitions of `path` and of `holdout`, with no replica axis, in radians."""
        return self._contents.learned, self._contents.held_out

    @cached_property
    def sample_time(self) -> float | None:
        return self._contents.step

    @property
    def time_unit(self) -> str:
        """Of `sample_time`. A column of plain numbers does not say what they count."""
        return "s" if self._contents.dated else f"units of {self.time!r}"

    @cached_property
    def _contents(self) -> Contents:
        # pandas is slow to import.
        from torchkrl.envs.log import angles, holding, pairing, rows, table

        paths = [Path(file) for file in self.path + self.holdout]
        table.check_length(paths)
        accounts = [Account(path) for path in paths]
        dt = self.dt
        if self.holds:
            sampled, dt = holding.read_sampled(self, accounts)
            files, applied = [file.rows for file in sampled], [file.applied for file in sampled]
        else:
            files = [rows.read_rows(self, account) for account in accounts]
            applied = [file.applied for file in files]
        if self.time is not None and dt is None:
            dt = max(spacing.step for spacing in map(pairing.spacing, accounts, files))
        each, said = [], []
        for file, account in zip(files, accounts, strict=True):
            said += angles.unit_warnings(file, self, account)
            even = angles.in_radians(file, self)
            if dt is not None and not self.holds:
                even = pairing.resampled(even, dt, self.angle_axes, account)
            each.append(pairing.paired(even, account))
            # No lower level is shown by default, in Python or on the command line.
            logger.warning("%s", account.text(len(each[-1].states), dt))
        count, advice = len(self.path), max(account.advice for account in accounts)
        return Contents(
            self._joined(each[:count], "path", advice),
            self._joined(each[count:], "holdout", advice) if self.holdout else None,
            torch.cat([torch.from_numpy(actions) for actions in applied[:count]]),
            dt,
            all(account.dated for account in accounts),
            said,
        )

    def _joined(self, parts: list[Transitions], key: str, advice: str) -> Transitions:
        data = Transitions(*map(torch.cat, zip(*parts, strict=True)))
        if len(data.states) < FEWEST_TRANSITIONS:
            raise InputError(
                f"env.{key} gives {len(data.states)} transitions, and {FEWEST_TRANSITIONS} "
                f"are needed. Check env.episode and env.dt, or give a longer log.{advice}"
            )
        if (function := self._function_of_radians()) is not None:
            steps = data.states, data.actions, data.next_states
            return data._replace(rewards=call_reward(function, *steps))
        goal = self._goal_reward()
        return data._replace(rewards=goal(data.next_states)) if goal else data

    def task(self) -> Task:
        far = [math.inf] * len(self.observed)
        observations = Space(self.observed, [-bound for bound in far], far, self.angle_axes)
        return self.task_from(observations, self._actions)

    @cached_property
    def _actions(self) -> Actions:
        learned, logged = self._contents.learned, self._contents.applied
        unset: list[Any] = [None] * len(self.action)
        low, high = (list(limits or unset) for limits in (self.action_low, self.action_high))
        switched = []
        continuous = self.action if self.continuous is True else self.continuous or ()
        for axis, name in enumerate(self.action):
            column, steps = logged[:, axis], learned.actions[:, axis]
            if (width := column.max() - column.min()) == 0 or steps.std() < AVERAGED_OUT * width:
                where = "from step to step (env.dt)" if width else "in the log"
                raise InputError(
                    f"The action {name!r} never changes {where}, so its effect is unknown."
                )
            if name not in continuous and is_switched(column, low[axis], high[axis]):
                switched.append(axis)
                steps = column
            low[axis] = float(steps.min()) if low[axis] is None else low[axis]
            high[axis] = float(steps.max()) if high[axis] is None else high[axis]
            if low[axis] >= high[axis]:
                raise InputError(f"env.action_low must be below env.action_high for {name!r}.")
        if not switched:
            return Actions(self.action, low, high)
        allowed = choices(logged, switched, low, high)
        if not allowed:
            raise InputError("No logged action is within env.action_low and env.action_high.")
        for axis in switched:
            logger.warning(
                "The policy keeps %r to its logged levels, %s. If it can take any value between "
                "them, set env.continuous=true.",
                *(self.action[axis], sorted({choice[axis] for choice in allowed})),
            )
        return Actions(self.action, low, high, choices=allowed)

    @cached_property
    def warnings(self) -> list[str]:
        """Why the log may be misread, or may not show what an action does."""
        causes = "the state" if len(self.action) == 1 else "the state and the other actions"
        return self._contents.warnings + [
            f"The action {name!r} is close to a function of {causes}, so the log hardly shows what "
            "another action would do. Log again with random changes added to it."
            for axis, name in enumerate(self.action)
            if follows_from_the_rest(self.recorded[0], axis, self.angle_axes)
        ]

    def task_from(self, observations: Space, actions: Actions) -> Task:
        return Task(
            observations,
            actions,
            reward=self._goal_reward(),
            logged=True,
            reward_function=self._function_of_radians(),
            disturbances=len(self.disturbances),
            feedthrough=self.feedthrough,
            degrees=self.degrees,
        )

    def is_available(self) -> bool:
        return False

    def default_budget(self) -> dict[str, int]:
        return {"transitions": len(self.recorded[0].states)}

    def open(self, streams: Streams) -> Instances:
        raise InputError("A log cannot be acted in. Use learner=gp_policy_iteration.")

    def evaluate(self, act: Act, replicas: int, episodes: int, device: torch.device) -> Measures:
        return {}
