"""A log as an environment: transitions that can be learned from, but not added to."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from torchkrl.components import UNSTORED, plain
from torchkrl.envs.base import Act, Environment, Instances, Measures, Task
from torchkrl.envs.rewards import GaussianReward, QuadraticReward, StateReward, call_reward
from torchkrl.envs.transitions import Transitions
from torchkrl.errors import InputError, check_choice, check_number
from torchkrl.spaces import Actions, Space
from torchkrl.streams import Streams

FEWEST_TRANSITIONS = 10
GOAL_SHAPES = {"gaussian": GaussianReward, "quadratic": QuadraticReward}


def _listed(value: Any, key: str) -> list[Any]:
    value = plain(value, key)
    return [] if value is None else value if isinstance(value, list) else [value]


@dataclass(eq=False, kw_only=True)
class Log(Environment):
    """Row t holds a state, the action then applied, and the reward that followed.

    `reward` is a column, or a function of NumPy batches (states, actions, next_states).
    docs/logs.md describes the other settings.
    """

    name = "log"
    path: Any
    state: Sequence[str]
    action: Sequence[str]
    angles: Sequence[str] = ()
    reward: Any = None
    episode: str | None = None
    terminal: str | None = None
    time: str | None = None
    dt: float | None = None
    goal: Any = None
    tolerance: Any = None
    goal_shape: str = "gaussian"
    action_low: Any = None
    action_high: Any = None
    holdout: Any = None
    separator: str | None = None
    decimal: str = "auto"
    time_format: str | None = None
    encoding: str = "utf-8-sig"
    reward_function: Callable[..., Any] | None = field(default=None, metadata=UNSTORED)

    def __post_init__(self) -> None:
        if callable(self.reward):
            self.reward, self.reward_function = None, self.reward
        for key in ("path", "holdout"):
            files = _listed(getattr(self, key), f"env.{key}")
            setattr(self, key, [os.path.abspath(os.path.expanduser(str(file))) for file in files])
        for key in ("state", "action", "angles"):
            setattr(self, key, [str(name) for name in _listed(getattr(self, key), f"env.{key}")])
        for key in ("reward", "episode", "terminal", "time"):
            setattr(self, key, None if getattr(self, key) is None else str(getattr(self, key)))
        self._check_columns()
        self._check_numbers()

    def _check_columns(self) -> None:
        for key in ("path", "state", "action"):
            if not getattr(self, key):
                raise InputError(f"env.{key} is empty. A log needs at least one.")
        if len({*self.state, *self.action}) < len(self.state) + len(self.action):
            raise InputError("A column is named twice in env.state and env.action. Name each once.")
        for name in self.angles:
            check_choice("state column in env.angles,", name, self.state)
        if set(self.path) & set(self.holdout):
            raise InputError("A file is in both env.path and env.holdout. Keep it out of one.")
        check_choice("env.decimal", self.decimal, ["auto", "point", "comma"])
        check_choice("env.goal_shape", self.goal_shape, GOAL_SHAPES)
        if self.separator is not None and len(str(self.separator)) != 1:
            raise InputError(f"env.separator must be one character, not {self.separator!r}.")

    def _check_numbers(self) -> None:
        if self.dt is not None:
            check_number("env.dt", self.dt, "(0, inf)")
            if self.time is None:
                raise InputError("env.dt resamples by a time column. Name it as env.time.")
        owners = {"goal": self.state, "tolerance": self.state}
        for key, columns in (
            owners | {"action_low": self.action, "action_high": self.action}
        ).items():
            values = _listed(getattr(self, key), f"env.{key}")
            if values and len(values) != len(columns):
                raise InputError(f"env.{key} needs one number for each of {columns}, not {values}.")
            for value in values:
                check_number(
                    f"env.{key}", value, "(0, inf]" if key == "tolerance" else "(-inf, inf)"
                )
            setattr(self, key, values or None)

    def _goal_reward(self) -> StateReward | None:
        if self.goal is None:
            return None
        angles = [self.state.index(name) for name in self.angles]
        return GOAL_SHAPES[self.goal_shape](self.goal, self.tolerance, angles)

    def _check_reward(self) -> None:
        given = [self.reward, self.reward_function, self.goal]
        if given.count(None) != 2 or (self.goal is None) != (self.tolerance is None):
            raise InputError(
                "A log needs one kind of reward: a column as env.reward, or else both env.goal "
                "and env.tolerance, each with a number for every state column."
            )

    @cached_property
    def recorded(self) -> tuple[Transitions, Transitions | None]:
        """The transitions of `path` and of `holdout`, with no replica axis."""
        from torchkrl.envs.log import pairing, rows, table  # pandas is slow to import.

        self._check_reward()
        paths = [Path(file) for file in self.path + self.holdout]
        table.check_length(paths)
        files = [rows.read_rows(path, self) for path in paths]
        if self.time is not None:
            dt = self.dt or max(map(pairing.spacing, paths, files))
            angles = [self.state.index(name) for name in self.angles]
            files = [
                pairing.resampled(*pair, dt, angles) for pair in zip(paths, files, strict=True)
            ]
        each = [pairing.paired(file) for file in files]
        learned, held = each[: len(self.path)], each[len(self.path) :]
        return self._joined(learned, "path"), self._joined(held, "holdout") if held else None

    def _joined(self, parts: list[Transitions], key: str) -> Transitions:
        data = Transitions(*map(torch.cat, zip(*parts, strict=True)))
        if len(data.states) < FEWEST_TRANSITIONS:
            raise InputError(
                f"env.{key} gives {len(data.states)} transitions, and {FEWEST_TRANSITIONS} "
                "are needed. Check env.episode and env.dt, or give a longer log."
            )
        if self.reward_function is not None:
            steps = data.states, data.actions, data.next_states
            return data._replace(rewards=call_reward(self.reward_function, *steps))
        goal = self._goal_reward()
        return data._replace(rewards=goal(data.next_states)) if goal else data

    def task(self) -> Task:
        logged = self.recorded[0].actions
        low = self.action_low or logged.amin(0).tolist()
        high = self.action_high or logged.amax(0).tolist()
        for name, least, most, column in zip(self.action, low, high, logged.T, strict=True):
            if column.min() == column.max():
                raise InputError(
                    f"The action {name!r} never changes in the log, so its effect is unknown."
                )
            if least >= most:
                raise InputError(f"env.action_low must be below env.action_high for {name!r}.")
        far, angles = [math.inf] * len(self.state), sorted(map(self.state.index, set(self.angles)))
        observations = Space(self.state, [-bound for bound in far], far, angles)
        return self.task_from(observations, Actions(self.action, low, high))

    def task_from(self, observations: Space, actions: Actions) -> Task:
        return Task(observations, actions, None, self._goal_reward(), True, self.reward_function)

    def is_available(self) -> bool:
        return False

    def default_budget(self) -> dict[str, int]:
        return {"transitions": len(self.recorded[0].states)}

    def open(self, streams: Streams) -> Instances:
        raise InputError("A log cannot be acted in. Use learner=gp_policy_iteration.")

    def evaluate(self, act: Act, replicas: int, episodes: int, device: torch.device) -> Measures:
        return {}
