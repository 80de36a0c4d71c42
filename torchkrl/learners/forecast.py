"""Where readings are heading, by a first-order model with dead time that is refitted at each step.

The fit is least squares on low-pass filtered rows, once for each of a few dead times. It serves
the excitation, which needs to know which way an action pushes long before a GP can be fitted.
"""

from functools import cache
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

# A fit takes no more rows.
MOST_ROWS = 200
DEAD_TIMES = (0, 1, 2, 3, 4, 6, 8, 11, 15, 20)
# The filter's pole. Without it the sensor's noise would pass for a fast plant.
POLE = 0.8
# A gain counts once it is so many standard errors from zero. As Student's t does, that grows when
# the rows are few: it is double with so many degrees of freedom.
SIGNIFICANT, FEW = 3.5, 8
# The forecast is for so many steps after the dead time.
LOOK_AHEAD = 10
# The load is the mean of so many last residuals.
LOAD_ROWS = 3
# On the decay, the gains and the constant. It settles what the rows leave open.
RIDGE = 1e-4
# In standard deviations of a reading. No fit is taken to be better.
LEAST_ERROR = 1e-3


class Forecast(NamedTuple):
    """The readings if the last inputs hold, and what a change of each input would add.

    A gain that the rows do not show is zero.
    """

    held: Float[Tensor, "reading"]
    gains: Float[Tensor, "reading input"]


@cache
def _low_pass(device: torch.device) -> Float[Tensor, "row row"]:
    rows = torch.arange(MOST_ROWS, dtype=torch.float64, device=device)
    return ((1 - POLE) * POLE ** (rows[:, None] - rows)).tril()


def forecast(
    readings: Float[Tensor, "row reading"],
    inputs: Float[Tensor, "row input"],
    age: Int[Tensor, "row"],
) -> Forecast:
    """A row's inputs led to its readings, and span about 1. `age` counts its stretch's rows."""
    rows, dead = torch.arange(len(age), device=age.device), age.new_tensor(DEAD_TIMES)
    scale = readings.std(0, correction=0) + 1e-100
    levels, inputs = ((readings - readings[-1]) / scale).T, inputs - inputs[-1]
    delayed = inputs[(rows - age.minimum(dead[:, None])).clamp(min=0)]
    follows = (age > 0) & (rows > 0)
    low_pass = _low_pass(age.device)[: len(age), : len(age)] * follows

    # All of these are [reading, dead time, row, column].
    shape = (len(levels), len(dead), len(rows), -1)
    before = levels.roll(1, 1)
    changes = ((levels - before) @ low_pass.T)[:, None, :, None]
    pushes = (delayed.mT.contiguous() @ low_pass.T).mT
    parts = (before @ low_pass.T)[:, None, :, None], pushes, low_pass.sum(1, True)
    regressors = torch.cat([part.expand(shape) for part in parts], 3)
    count = regressors.shape[3]
    inverse = torch.linalg.inv(regressors.mT @ regressors + RIDGE * scale.new_ones(count).diag())
    weights = inverse @ (regressors.mT @ changes)
    residuals = changes - regressors @ weights
    misfit, best = residuals.square().sum((2, 3)).min(1)

    own = torch.arange(len(levels), device=age.device), best
    weights, dead = weights[own][..., 0], dead[best, None]
    freedom = (follows.sum() - count).double().clamp(min=1e-9)
    variance = misfit / freedom + LEAST_ERROR**2
    doubt = (inverse[own].diagonal(0, 1, 2) * variance[:, None]).sqrt()
    gains = (weights * (weights.abs() > SIGNIFICANT * (1 + FEW / freedom) * doubt))[:, 1:-1]
    pace = weights[:, -1] + residuals[own][:, -LOAD_ROWS:, 0].mean(1)

    # Each step's share in the forecast: first those whose inputs are on their way.
    steps = torch.arange(DEAD_TIMES[-1] + LOOK_AHEAD, device=age.device)
    later = dead + LOOK_AHEAD - 1 - steps
    shares = (1 + weights[:, :1]).clamp(0, 1) ** later.clamp(min=0) * (later >= 0)
    coming = inputs[(rows[-1] - (dead - 1 - steps).clamp(min=0).minimum(age[-1])).clamp(min=0)]
    change = (shares * (pace[:, None] + (coming * gains[:, None]).sum(2))).sum(1)
    reach = (shares * (steps >= dead)).sum(1)
    return Forecast(readings[-1] + scale * change, (scale * reach)[:, None] * gains)
