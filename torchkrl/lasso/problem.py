"""What the two back ends take, return and agree on."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from jaxtyping import Bool, Float, Int
from torch import Tensor

# Every tolerance is relative, so that scaling the features or the targets changes nothing.
# A candidate whose correlation falls this nearly as fast as lam never catches up with it.
PARALLEL = 1e-11
# Events nearer to each other than this share of lam's scale cannot be told apart in float64.
ROUNDING = 1e-14
# Above `Problems.finest`, lam keeps at least this share in one step, or it would lose its digits.
FALL = 1e-3
# A `gap` relative to less than this may have underflowed, and certifies nothing.
TINY = 1e-280
# A column whose distance from the active span is below this share of its norm is in that span.
IN_SPAN = 1e-11
# The largest `gap` that counts as solved.
SOLVED = 1e-9
# Above this `gap`, one Newton step on the active weights is tried against rounding.
ROUGH = 1e-11


class Status(IntEnum):
    """Why a descent ended. Below `INEXACT`, the weights solve the LASSO at the returned `lam`."""

    LAMBDA_MIN = 0
    RESIDUAL_RATIO = 1
    MAX_ACTIVE = 2
    MAX_STEPS = 3
    INEXACT = 4


class Problems(NamedTuple):
    """Float64 problems in groups, each group sharing one feature matrix."""

    features: Float[Tensor, "group row column"]
    targets: Float[Tensor, "group target row"]
    penalty: Float[Tensor, "group target column"]
    mask: Bool[Tensor, "group target column"]
    base_weights: Float[Tensor, "group target column"]
    lambda_min: Float[Tensor, "group target"]
    lambda_ratio: float
    residual_ratio: float
    max_active: int
    max_steps: int
    freezes: bool  # False if `base_weights` is known to be zero.
    finest: float = math.inf  # lam's scale starts at lam_0, and follows lam down to this.


class Solutions(NamedTuple):
    """A back end's answer. `gap` is NaN where the first products were not finite."""

    weights: Float[Tensor, "group target column"]
    lam: Float[Tensor, "group target"]
    status: Int[Tensor, "group target"]
    steps: Int[Tensor, "group target"]
    gap: Float[Tensor, "group target"]
    path_lam: Float[Tensor, "group target knot"]
    path_weights: Float[Tensor, "group target knot column"]


# A back end, which also takes the number of knots to record.
Solver = Callable[[Problems, int], Solutions]
