"""The checks of a tracker's inputs as plain arrays, which the Numba and the C code both read."""

import math
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.envs import Task
from torchkrl.models.tables import Array
from torchkrl.spaces import as_tables

Box = tuple[Float[Tensor, "observed"], Float[Tensor, "observed"]]


class Guard(NamedTuple):
    """Bounds count from `origin`, in radians. An observation times `unit` is in radians."""

    bridge: int
    origin: Array
    unit: Array
    wraps: Array
    known_low: Array  # Beyond these, an observation is far from the data.
    known_high: Array
    observation_low: Array  # It counts only up to these.
    observation_high: Array
    declared_low: Array  # The task's limits.
    declared_high: Array
    safe_action: Array  # Empty if there is none.


class Progress(NamedTuple):
    """Whether the filter is running, and for how many steps a reading has been lost."""

    begun: Array
    bridged: Array


def guard_of(task: Task, origin: Float[Tensor, "observed"], known: Box, counted: Box) -> Guard:
    scales, far = task.scales(origin.device), torch.full_like(origin, math.inf)
    limits = task.limits.bounds(origin.device) if task.limits else (-far, far)
    # Rounded as a reading is, so that one on a limit is not past it.
    declared = [(end * scales - origin) * (1 / scales) for end in limits]
    return as_tables(
        Guard,
        bridge=min(task.bridge_steps, 2**30),
        origin=origin,
        unit=1 / scales,
        wraps=[dim in task.observations.angles for dim in range(len(origin))],
        known_low=known[0] - origin,
        known_high=known[1] - origin,
        observation_low=counted[0] - origin,
        observation_high=counted[1] - origin,
        declared_low=declared[0],
        declared_high=declared[1],
        safe_action=np.array(task.safe_action or (), float),
    )
