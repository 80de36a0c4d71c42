"""A tracking problem as plain arrays, which the Numba and the C code both read."""

import math
from typing import Any, NamedTuple

import numpy as np

from torchkrl.models.tables import Array, Law


class Problem(NamedTuple):
    """A `Tracker`. The unknowns are each block's effects, as shares of their ranges.

    The cost and the limits are sampled at some of the horizon's steps, each standing for
    `sample_weights` of them. The law is linearised anew at those and where `relinearised` says.
    """

    iterations: int
    newton_steps: int
    outputs_outnumber: int  # Whether there are more outputs than actions to move them.
    block_of: Array  # [step]
    relinearised: Array  # [step]
    block_lengths: Array
    shifted: Array  # The block of the last plan in which each block starts, one step on.
    ramps: Array  # A block's jump stands for a ramp of so many steps.
    sample_times: Array
    sample_weights: Array

    outputs: Array
    spread: Array
    error_weights: Array  # [stage, reading]
    setpoint_low: Array
    setpoint_high: Array
    tolerance: Array  # A setpoint that is missed by less is reached.
    small_error: float
    small_move: float
    move_weight: float
    least_slope: float
    max_move: Array
    bounded_moves: int  # The moves between blocks: all of them under a `max_move`, or else none.
    move_scale: float  # The root of the penalty on passing it there.
    options: Array  # [option, action], for actions with levels.

    limited: Array  # The readings that have a limit.
    limit_low: Array  # [stage, reading]
    limit_high: Array
    limit_scales: Array  # [sample, limited]: the root of the penalty on passing one.
    noise_variance: Array
    discrepancy: float
    deviations: float
    widest_margin: float

    band_deviations: float
    ripple: Array  # How far switching between levels swings each reading.
    doubt: Array  # The share of a predicted change by which each reading may miss it.
    scheduled: Array  # The readings that the economic plan holds: the outputs, then any others.
    most_stages: int
    move_price: float  # In steps at the action's price.
    farthest: int  # The rows of a table that it reads.
    tail: int  # The steps that it goes on past them.

    trades: Array  # [trade, action]
    pulls: Array  # [trade, action]: the step along a trade for each share that an action is off.
    idles: Array  # Whether a trade must leave one of its actions idle.
    preferred_share: Array  # Or -1.
    switching: float  # The weight on a split that is not the economic plan's.
    lead: int  # That split is the one so many steps ahead.
    idle_share: Array
    first_guess: Array
    opposed: float
    overridden: float
    origin: Array  # These four are a `Guard`'s, and serve to read an `Ahead`.
    unit: Array
    observation_low: Array
    observation_high: Array
    own_cost: int = 0  # The address of a function that adds a cost to the quadratic programme.


class Ahead(NamedTuple):
    """What is known of the future, in the user's units. A table may have no rows.

    Row k holds k steps ahead, and the last row from then on.
    """

    profile: Array  # [row, output], as are a band's ends.
    band_low: Array  # NaN for an output that has no band.
    band_high: Array
    forecast: Array  # [row, disturbance]
    prices: Array  # [row, action]

    @classmethod
    def of(cls, band: Any = None, prices: Any = None) -> "Ahead":
        """A constant band, as its low and its high ends, and constant prices."""
        low, high = (None, None) if band is None else band
        rows = None, low, high, None, prices
        return cls._make(np.zeros((0, 0)) if x is None else np.array([x], float) for x in rows)


class Memory(NamedTuple):
    """What a tracker keeps from one step to the next, in this order in one row of numbers.

    Attributes:
        action_known: whether `action` is known to be in force, and is not a guess.
        aimed: whether there are setpoints.
        command: what an action with levels follows in the mean, and else the action itself.
        residue: what rounding the command to those levels has left over (error diffusion).
        preferred: where the actions were last put from outside.
        setpoint: each output's for now. In a band, it is the point nearest to the reading.
    """

    action_known: Array
    aimed: Array
    unreachable: Array
    action: Array
    command: Array
    residue: Array
    preferred: Array
    setpoint: Array
    plan: Array


def memory_sizes(law: Law, problem: Problem) -> list[int]:
    return [1, 1, 1, *[law.effects] * 4, len(problem.outputs), len(problem.ramps) * law.effects]


class Programme(NamedTuple):
    """Minimise d' hessian d + 2 slope' d, plus the square of how far each of `rows` times d lies
    outside `below` to `above`, for the change d of a plan that stays within `least` and `most`.

    `hessian` is its lower triangle, row by row. `rows` is flat. The rest is scratch space.
    Solving uses up `hessian`, `slope`, `below` and `above`.
    """

    hessian: Array
    slope: Array
    least: Array
    most: Array
    rows: Array
    below: Array
    above: Array
    factor: Array
    step: Array
    held: Array
    side: Array

    @classmethod
    def of(cls, unknowns: int, rows: int) -> "Programme":
        triangle = math.comb(unknowns + 1, 2)
        sizes = triangle, *[unknowns] * 3, rows * unknowns, rows, rows, triangle, unknowns
        return cls(*map(np.zeros, (*sizes, unknowns, rows)))


class Work(NamedTuple):
    """Scratch space for a decision. In C these are on the stack."""

    load: Array  # Of the scenario that is being followed.
    path: Array  # The uncertain state along the plan.
    about: Array  # The values at which the law was last linearised.
    pace: Array  # The readings' change at this step.
    earlier_pace: Array
    entry: Array  # For each tap, the unknown that it reads, or -1.
    directions: Array  # The derivatives of `path` by the unknowns, flat.
    last: Array  # The shares from which the first move counts.
    gain: Array  # The curves' slopes there.
    shares: Array
    variance: Array  # [sample, limited], flat.
    rest_variance: Array
    estimate_variance: Array
    seen: Array
    reference: Array  # [sample, output], flat: where the economic plan takes the outputs.
    sampled: Array  # For an own cost: [sample, reading, unknowns and then the reading itself].

    @classmethod
    def of(cls, law: Law, problem: Problem) -> "Work":
        readings, effects, taps = law.readings, law.effects, len(law.tap_input)
        unknowns, samples = len(problem.ramps) * effects, len(problem.sample_times)
        sizes: dict[str, Any] = dict.fromkeys(cls._fields, readings)
        sizes |= dict.fromkeys(["last", "gain", "shares"], effects)
        sizes |= {
            "path": law.uncertain,
            "about": law.uncertain + taps,
            "directions": law.uncertain * unknowns,
            "variance": samples * len(problem.limited),
            "reference": samples * len(problem.outputs),
            "seen": readings + law.inputs - effects,
            "sampled": (samples, readings, unknowns + 1),
        }
        return cls._make(map(np.zeros, sizes.values()))._replace(entry=np.zeros(taps, np.int64))


class Schedule(NamedTuple):
    """The economic plan's linear programme, and scratch space for it.

    Its variables are the shares in each stage, their moves, and the scheduled readings after each.
    A variable stays from `least` to `most`. It costs its `weight` times how far it lies outside
    `low` to `high`.

    Attributes:
        tableau: [row, column], flat: how each `basic` variable moves with each `free` one.
        piece: whether a basic variable is below its interval (-1), in it, or above it (1).
        rate: for each column, how the basic variables' cost changes with it.
        ends: the step before which each stage ends.
        directions: the derivatives of the path by the shares, flat.
    """

    value: Array
    least: Array
    most: Array
    low: Array
    high: Array
    weight: Array
    piece: Array
    rate: Array
    tableau: Array
    directions: Array
    basic: Array
    free: Array
    ends: Array

    @classmethod
    def of(cls, columns: int, rows: int, entries: int = 0) -> "Schedule":
        """For a state of so many `entries`."""
        sizes = *[rows + columns] * 6, rows, columns, rows * columns, entries * columns
        counts = [np.zeros(size, np.int64) for size in (rows, columns, columns)]
        return cls(*map(np.zeros, sizes), *counts)
