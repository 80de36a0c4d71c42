"""What a log's actions show: their limits and levels, and whether their effect can be told."""

import itertools
import math
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.envs.transitions import Transitions
from torchkrl.spaces import wrap_axes

# An action with more levels than this is taken to be continuous.
MOST_LEVELS = 9
# Beside a switched action, continuous ones get a grid with about this many choices in all.
MOST_CHOICES = 81
# An action follows from the state if that predicts it with this share of a constant guess's error.
UNEXPLAINED = 0.2
# That test compares every pair of ROWS rows, but for those close in time: in one of BLOCKS blocks.
ROWS, BLOCKS = 1000, 10


def is_switched(column: Float[Tensor, "row"], low: float | None, high: float | None) -> bool:
    """Two levels, or a few that it keeps returning to. A limit that is no level says otherwise."""
    levels, holds = column.unique().tolist(), len(column.unique_consecutive())
    few = len(levels) == 2 or len(levels) <= min(MOST_LEVELS, holds // 2)
    return few and all(limit is None or limit in levels for limit in (low, high))


def choices(
    logged: Float[Tensor, "row action"],
    switched: Sequence[int],
    low: Sequence[float],
    high: Sequence[float],
) -> list[list[float]]:
    """The logged combinations of the switched actions alone, since others may be interlocked."""
    settings = [
        {axis: [level] for axis, level in zip(switched, row, strict=True)}
        for row in logged[:, switched].unique(dim=0).tolist()
        if all(low[axis] <= level <= high[axis] for axis, level in zip(switched, row, strict=True))
    ]
    room = (MOST_CHOICES / max(len(settings), 1)) ** (1 / max(len(low) - len(switched), 1))
    steps = max(2 * math.floor((room - 1) / 2), 2)  # Even, so that the middle is on the grid.
    grids = {
        axis: [min(least + (most - least) * i / steps, most) for i in range(steps + 1)]
        for axis, (least, most) in enumerate(zip(low, high, strict=True))
    }
    rows = [list(row) for held in settings for row in itertools.product(*(grids | held).values())]
    return sorted(rows, key=lambda row: sum(map(abs, row)))  # Ties go to the mildest action.


def follows_from_the_rest(data: Transitions, axis: int, angles: Sequence[int]) -> bool:
    """Whether the state and the other actions predict this action, in blocks of time left out.

    The nearest row predicts a switching law, and a plane through the nearest rows a smooth one.
    """
    every = math.ceil(len(data.states) / ROWS)
    states, actions = data.states[::every], data.actions[::every]
    target, others = actions[:, axis], [*range(axis), *range(axis + 1, actions.shape[1])]
    inputs = torch.column_stack([wrap_axes(states, angles), actions[:, others]])
    inputs = (inputs - inputs.mean(0)) / inputs.std(0).clamp(min=1e-300)
    blocks = torch.arange(len(target), device="cpu") * BLOCKS // len(target)
    distances = torch.cdist(inputs, inputs).masked_fill(blocks[:, None] == blocks, math.inf)
    count = 4 * (inputs.shape[1] + 1)
    near = distances.topk(min(count, len(target) // 2), largest=False).indices
    offsets = torch.nn.functional.pad(inputs[near] - inputs[:, None], (1, 0), value=1.0)
    planar = (torch.linalg.pinv(offsets) @ target[near, None])[:, 0, 0]
    guesses = torch.stack([target[near[:, 0]], planar.clamp(target.min(), target.max())])
    error = (guesses - target).abs().mean(1).min()
    return bool(error < UNEXPLAINED * (target - target.median()).abs().mean())
