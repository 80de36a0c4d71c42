"""Gymnasium's spaces in torchkrl's terms."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Env, spaces

from torchkrl.errors import InputError, check_choice, check_count
from torchkrl.spaces import Actions, Entry, Space

MOST_OBSERVED, MOST_CHOICES = 64, 1000
# Environments write "unbounded" as the largest float32, too.
UNBOUNDED = 1e30
# In a run's log, so no coordinate can have these names.
OTHER_COLUMNS = re.compile(r"episode|action\d+|reward|terminal")
FEW_VARIABLES = (
    f"torchkrl needs a few state variables, at most {MOST_OBSERVED}: wrap the environment so that "
    "it returns those."
)


def check_single(env: Any) -> None:
    """Gymnasium's and Stable-Baselines3's vector environments both have `num_envs`."""
    if hasattr(env, "num_envs") and not isinstance(env, Env):
        raise InputError(
            f"{type(env).__name__} is a vector environment. Pass the id of a single environment, "
            "or the function that makes one. For several independent runs, add replicas=N."
        )
    if not (hasattr(env, "observation_space") and hasattr(env, "action_space")):
        raise InputError(
            f"A {type(env).__name__} is no Gymnasium environment: it needs an observation_space "
            "and an action_space."
        )


def _limits(space: spaces.Space) -> tuple[np.ndarray, np.ndarray] | None:
    """The flat bounds of a space of numbers, and None for any other."""
    if isinstance(space, spaces.Box):
        return space.low.ravel(), space.high.ravel()
    if isinstance(space, spaces.Discrete):
        return np.ravel(space.start), np.ravel(space.start + space.n - 1)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start.ravel(), (space.start + space.nvec - 1).ravel()
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape).ravel(), np.ones(space.shape).ravel()
    return None


def _entries(space: spaces.Space, *keys: str | int) -> Iterator[tuple[Entry, np.ndarray]]:
    """Each array in a space with its bounds [2, coordinate], in the space's own order."""
    entry = Entry(keys, tuple(map(int, space.shape or ())))
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            if type(key) not in (str, int):  # A checkpoint holds no other.
                raise InputError(f"The key {key!r} of the {entry} must be a plain str or int.")
            yield from _entries(part, *keys, key)
    elif (limits := _limits(space)) is None or not (keys or isinstance(space, spaces.Box)):
        raise InputError(
            f"The {entry} is a {type(space).__name__} space, and torchkrl needs a Box of a few "
            "numbers, or a Dict or Tuple of them. Wrap the environment, as with "
            "gymnasium.wrappers.FlattenObservation."
        )
    elif math.prod(entry.shape) > MOST_OBSERVED or len(entry.shape) >= 3:
        raise InputError(f"The {entry} has shape {entry.shape}, like an image. {FEW_VARIABLES}")
    else:
        yield entry, np.array(limits, float)


def _names(entry: Entry) -> list[str]:
    if not entry.keys:
        return [f"obs{index}" for index in range(math.prod(entry.shape))]
    stem = ".".join(map(str, entry.keys))
    if isinstance(entry.keys[0], int):
        stem = f"obs{stem}"
    names = [stem + "".join(f"[{i}]" for i in index) for index in np.ndindex(*entry.shape)]
    return [f"obs.{name}" if OTHER_COLUMNS.fullmatch(name) else name for name in names]


def _angle_index(angle: Any, names: list[str]) -> int:
    if isinstance(angle, str):
        check_choice("coordinate in env.angles,", angle, names)
        return names.index(angle)
    check_count("Each index in env.angles", angle, 0, len(names) - 1)
    return angle


def observation_space(space: spaces.Space, declared: Sequence[Any]) -> Space:
    """`declared` holds each raw angle, and [cosine, sine] for each pair, by name or by index."""
    found = dict(_entries(space))
    names = [name for entry in found for name in _names(entry)]
    if not 0 < len(names) <= MOST_OBSERVED:
        raise InputError(f"An observation holds {len(names)} numbers. {FEW_VARIABLES}")
    if len(set(names)) < len(names):
        raise InputError(f"Two coordinates are named {max(names, key=names.count)!r}. Rename one.")
    groups = [item if isinstance(item, list | tuple) else [item] for item in declared]
    groups = [[_angle_index(angle, names) for angle in group] for group in groups]
    indices = list(itertools.chain(*groups))
    if len(set(indices)) < len(indices) or any(len(group) not in (1, 2) for group in groups):
        raise InputError(
            f"env.angles={declared} must list each angle once, alone or as [cosine, sine]."
        )
    bounds = np.hstack(list(found.values()))
    low, high = np.where(np.abs(bounds) < UNBOUNDED, bounds, [[-np.inf], [np.inf]]).tolist()
    return Space(
        names,
        low,
        high,
        angles=[group[0] for group in groups if len(group) == 1],
        shape=space.shape,
        pairs=[group for group in groups if len(group) == 2],
        entries=[entry for entry in found if entry.keys],
    )


def action_space(space: spaces.Space) -> Actions:
    if (limits := _limits(space)) is None:
        raise InputError(
            f"The actions are a {type(space).__name__} space. torchkrl needs Box, Discrete, "
            "MultiDiscrete or MultiBinary: wrap the environment."
        )
    (low, high), shape = limits, space.shape or ()
    names = [f"action{index}" for index in range(len(low))]
    bounds = low.astype(float).tolist(), high.astype(float).tolist()
    if max(map(abs, itertools.chain(*bounds))) >= UNBOUNDED:
        raise InputError("The actions are unbounded. Give the action space finite limits.")
    choices = None
    if not np.issubdtype(space.dtype, np.floating):
        levels = [range(int(least), int(most) + 1) for least, most in zip(*bounds, strict=True)]
        if math.prod(map(len, levels)) > MOST_CHOICES:
            raise InputError(f"There are over {MOST_CHOICES} distinct actions. Use a float Box.")
        choices = [list(map(float, choice)) for choice in itertools.product(*levels)]
    return Actions(names, *bounds, shape=shape, choices=choices, dtype=str(space.dtype))
