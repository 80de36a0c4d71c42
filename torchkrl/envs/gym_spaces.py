"""Gymnasium's spaces in torchkrl's terms."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Env, spaces

from torchkrl.errors import InputError, check_count
from torchkrl.spaces import Actions, Space

MOST_OBSERVED, MOST_CHOICES = 64, 1000
# Environments write "unbounded" as the largest float32, too.
UNBOUNDED = 1e30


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


def observation_space(space: spaces.Space, declared: Sequence[Any]) -> Space:
    """`declared` holds the index of each raw angle, and [cosine, sine] indices for each pair."""
    if not isinstance(space, spaces.Box):
        raise InputError(
            f"The observations are a {type(space).__name__} space, and torchkrl needs a Box of a "
            "few numbers. Wrap the environment, as with gymnasium.wrappers.FlattenObservation."
        )
    size = math.prod(space.shape)
    if size > MOST_OBSERVED or len(space.shape) >= 3:
        raise InputError(
            f"The observations have shape {space.shape}, like an image. torchkrl needs a few state "
            f"variables, at most {MOST_OBSERVED}: wrap the environment so that it returns those."
        )
    groups = [list(item) if isinstance(item, list | tuple) else [item] for item in declared]
    indices = list(itertools.chain(*groups))
    for index in indices:
        check_count("Each index in env.angles", index, 0, size - 1)
    if len(set(indices)) < len(indices) or any(len(group) not in (1, 2) for group in groups):
        raise InputError(
            f"env.angles={declared} must list each angle once, as its index or as [cosine, sine]."
        )
    low, high = (
        np.where(np.abs(bound) < UNBOUNDED, bound, far).ravel().tolist()
        for bound, far in ((space.low.astype(float), -np.inf), (space.high.astype(float), np.inf))
    )
    return Space(
        [f"obs{index}" for index in range(size)],
        low,
        high,
        angles=[group[0] for group in groups if len(group) == 1],
        shape=space.shape,
        pairs=[group for group in groups if len(group) == 2],
    )


def action_space(space: spaces.Space) -> Actions:
    shape = space.shape or ()
    names = [f"action{index}" for index in range(math.prod(shape))]
    if isinstance(space, spaces.Discrete):
        low, high = np.array([space.start]), np.array([space.start + space.n - 1])
    elif isinstance(space, spaces.MultiDiscrete):
        low, high = space.start.ravel(), (space.start + space.nvec - 1).ravel()
    elif isinstance(space, spaces.MultiBinary):
        low, high = np.zeros(len(names), int), np.ones(len(names), int)
    elif isinstance(space, spaces.Box):
        low, high = space.low.ravel(), space.high.ravel()
    else:
        raise InputError(
            f"The actions are a {type(space).__name__} space. torchkrl needs Box, Discrete, "
            "MultiDiscrete or MultiBinary: wrap the environment."
        )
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
