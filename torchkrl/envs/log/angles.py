"""A log's angles: into radians, and whether their values fit the declared unit."""

import math

import numpy as np
import torch

from torchkrl.envs.doubts import WRAPPED, looks_like_degrees, looks_like_radians
from torchkrl.envs.log.account import Account
from torchkrl.envs.log.layout import Layout
from torchkrl.envs.log.rows import Rows
from torchkrl.spaces import DEGREES


def in_radians(rows: Rows, layout: Layout) -> Rows:
    if not layout.degrees:
        return rows
    states = rows.states.copy()
    states[:, layout.angle_axes] /= DEGREES
    return rows._replace(states=states)


def unit_warnings(rows: Rows, layout: Layout, account: Account) -> list[str]:
    """From the rows as they were logged, since resampling would hide their wraps."""
    said = []
    for axis in layout.angle_axes if rows.joined.any() else ():
        name, values = layout.state[axis], torch.from_numpy(rows.states[:, axis].copy())
        steps = values.diff()[np.flatnonzero(rows.joined[1:])]
        other, fits_other = "degrees", looks_like_degrees
        if layout.degrees:
            other, fits_other = "radians", looks_like_radians
        if fits_other(values, steps):
            said.append(
                f"The angle {name!r} looks like {other}: in {account.path.name} it runs from "
                f"{values.min():.4g} to {values.max():.4g}, and it is read as {layout.angle_unit}. "
                f"If it is in {other}, this run is wrong: set env.angle_unit={other}."
            )
        elif not layout.degrees and (turns := np.ptp(values.numpy()) / math.tau) > WRAPPED:
            # A slow swing in degrees looks the same, so the user gets the figure to judge by.
            account.notes.append(
                f"{name!r} is read as radians, and so spans {turns:.3g} turns (env.angle_unit)."
            )
    return said
