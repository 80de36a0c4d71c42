"""A filter's and a tracker's tables in the firmware. They are those that the Numba code reads."""

import math

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.envs import Task
from torchkrl.export.firmware.program import Program
from torchkrl.gp.regression import Normals
from torchkrl.models.kalman import KalmanFilter
from torchkrl.models.observer import Observer
from torchkrl.models.tables import Law, law_of, lowest_effects, noise_of, state_origin
from torchkrl.planners.tracking.tables import Ahead, Memory, Problem, Programme, Work, memory_sizes
from torchkrl.planners.tracking.tracker import Tracker
from torchkrl.policies.watching.tables import findings_sizes, thresholds_of, with_longer_history
from torchkrl.policies.watching.watch import Watch
from torchkrl.spaces import as_array

# Flags in a `Memory`, which C keeps as bytes.
FLAGS = ("action_known", "aimed", "unreachable")
# The most floats of flash that a linear law's responses may take, to save RAM and time.
MOST_TABULATED = 300
# Of a `Problem`: the shell has the first four.
LEFT_OUT = ("origin", "unit", "observation_low", "observation_high", "own_cost")


def _law_operations(law: Law) -> int:
    regressors, centres = law.law_centres.shape
    return law.readings * (5 * regressors + centres * (6 * regressors + 20))


def _scratch_floats(law: Law) -> int:
    """With what the law itself keeps on the stack."""
    values = law.uncertain + len(law.tap_input)
    return (law.readings + 1) * values + law.readings + law.effects + 3 * len(law.z_source)


def _predicting_floats(law: Law, belief: int) -> int:
    """The whole covariance, and what moves it."""
    return belief**2 + (belief + 2) * law.readings


def add_filter(
    program: Program,
    kalman: KalmanFilter,
    observer: Observer,
    origin: Float[Tensor, "observed"],
    draws: Normals,
) -> Float[Tensor, "state"]:
    """Returns the origin from which the firmware counts the model's state."""
    model, pairs = kalman.model, observer.pairs
    seen = torch.nn.functional.pad(origin[observer.singles], (0, len(pairs)))
    law, noise = law_of(model, seen, draws), noise_of(kalman, seen)
    # The shell has the actions' bounds, rounded inwards.
    program.add(law, leave=("action_low", "action_high", "own_law"))
    belief = law.uncertain + len(noise.drift)
    lower = np.tri(belief, dtype=bool).ravel()[: len(noise.steady)]
    program.add(noise._replace(sensor=noise.sensor.clip(1e-30), steady=noise.steady[lower]))
    program.define(TAPS=len(law.tap_input), LAGS=len(law.poles), KNOTS=law.curve.shape[1])
    program.define(REGRESSORS=len(law.z_source), LAW_CENTRES=law.law_centres.shape[1])
    program.define(SCENARIOS=len(law.trend), LOADS=len(noise.drift), PAIRS=len(pairs))
    program.define(ANGLES=bool(law.is_angle.any()), ONE_HOT=model.encoding.one_hot)
    bounded = bool(np.isfinite([noise.reading_low, noise.reading_high]).any())
    program.define(STEADY=bool(len(noise.steady)), BOUNDED=bounded)
    program.indices(first_source=[*observer.singles, *(pair[0] for pair in pairs)])
    program.indices(
        sine_source=[-1] * len(observer.singles) + [pair[1] for pair in pairs] if pairs else []
    )
    program.floats(typical=model.typical_actions - lowest_effects(model))
    program.state |= {
        "x": law.state_size,
        "load": max(len(noise.drift), 1),
        "covariance": math.comb(belief + 1, 2),
    }
    program.parts += ["model", "filter", "observer"]
    program.scratch += _scratch_floats(law) + _predicting_floats(law, belief) + len(seen)
    program.operations += _law_operations(law) + 2 * belief * law.readings * (
        2 * law.uncertain + belief
    )
    return state_origin(model, seen)


def _known(law: Law, problem: Problem) -> np.ndarray:
    """How many of the unknowns have acted by each sample."""
    times = problem.sample_times[:, None] - law.tap_delay
    counts = problem.block_of[times.clip(0)] * law.effects + law.tap_input + 1
    return (counts * (times >= 0) * (law.tap_input < law.effects)).max(1)


def _responses(tracker: Tracker, known: np.ndarray) -> np.ndarray:
    """Of each reading at each sample to the known unknowns. They are its rows if it has a limit."""
    from torchkrl.planners.tracking.numba_tracker import plan_once

    law, memory = tracker.law, tracker.memory(as_array(tracker.first_state(1))[0])
    scales, unknowns = np.ones((len(known), law.readings)), len(memory.plan)
    limited = np.arange(law.readings)
    problem = tracker.problem._replace(limited=limited, limit_scales=scales, bounded_moves=0)
    work, programme = Work.of(law, problem), Programme.of(unknowns, scales.size)
    x, found = np.zeros(law.state_size), np.zeros((2, law.readings))
    scratch, *_, schedule = tracker.scratch()
    plan_once(law, problem, Ahead.of(), x, found, memory, scratch, work, programme, schedule)
    rows = programme.rows.reshape(*scales.shape, unknowns).swapaxes(0, 1)
    return rows[:, np.arange(unknowns) < known[:, None]]


def _add_ahead(program: Program, tracker: Tracker, ahead: Ahead) -> None:
    """The caller's tables, and the economic plan if the objective has a band or prices."""
    law, problem = tracker.law, tracker.problem
    banded = np.flatnonzero(~np.isnan(ahead.band_low))
    economic = bool(len(banded) or (len(ahead.prices) and len(problem.trades)))
    priced = economic and bool(len(ahead.prices))
    widths = {"profile": len(problem.outputs), "forecast": law.inputs - law.effects}
    widths |= {"band_low": len(banded), "band_high": len(banded), "prices": law.effects * priced}
    program.pointers = {table: width for table, width in widths.items() if width}
    program.define(BANDS=len(banded), PRICED=priced, ECONOMIC=economic)
    columns = np.full(len(problem.outputs) * bool(len(banded)), -1)
    columns[banded] = range(len(banded))
    program.indices(band_column=columns)
    if not economic:
        return
    ends = np.r_[ahead.band_low, ahead.band_high][:, banded]
    program.floats(declared_band=ends, declared_prices=ahead.prices)
    program.define(SCHEDULED=len(problem.scheduled))
    program.parts += ["simplex", "economy"]


def add_tracker(program: Program, tracker: Tracker, declared: Ahead) -> None:
    law, problem = tracker.law, tracker.problem
    (samples, limited), horizon = problem.limit_scales.shape, len(problem.block_of)
    program.add(problem, leave=LEFT_OUT)
    program.define(HORIZON=horizon, BLOCKS=len(problem.ramps), SAMPLES=samples, LIMITED=limited)
    program.define(STAGES=len(problem.error_weights), TRADES=len(problem.trades))
    sizes = zip(Memory._fields, memory_sizes(law, problem), strict=True)
    program.state |= {name: size for name, size in sizes if name not in FLAGS}
    program.parts += ["qp", "ahead", "prediction", "redundancy"]
    _add_ahead(program, tracker, declared)
    program.parts += ["tracker", "preview"]
    known = _known(law, problem)
    program.define(LONGEST_DELAY=law.tap_delay.max())
    program.define(RESPONSES=(responses := int(known.sum())))
    program.indices(sample_starts=[0, *known.cumsum()])
    tabulated = bool(law.linear) and law.readings * responses <= MOST_TABULATED
    program.define(TABULATED=tabulated)
    program.floats(responses=_responses(tracker, known) if tabulated else ())

    unknowns, rows = program.state["plan"], samples * limited + problem.bounded_moves
    triangle, values = math.comb(unknowns + 1, 2), law.uncertain + len(law.tap_input)
    programme = triangle + 3 * unknowns + (0 if tabulated else limited * responses) + 2 * rows + 3
    work = 5 * law.readings + 2 * values + 3 * law.effects + samples * limited + 2
    directions = 0 if tabulated else law.uncertain
    deepest = max((directions + law.readings) * unknowns, triangle + 2 * unknowns + 5 * rows // 4)
    # The filter has left the stack by then.
    predicting = _predicting_floats(law, law.uncertain + law.readings)
    program.scratch += max(programme + work + deepest - predicting, 0)

    laws = 1 if law.linear else 1 + int(problem.relinearised[1:].sum())
    following = horizon * 3 * law.readings * values + laws * _law_operations(law)
    condensing = (
        horizon * unknowns * (2 * law.readings + 1) * directions
        + samples * 2 * len(problem.outputs) * triangle
    )
    newton = unknowns**3 // 3 + 4 * unknowns**2 + rows * (4 * unknowns + 2 * triangle)
    program.operations += bool(limited) * len(law.trend) * (following + 2 * _law_operations(law))
    program.operations += problem.iterations * (
        following + condensing + problem.newton_steps * newton
    )
    program.operations += 6 * problem.trades.size * (problem.iterations * unknowns + 3)
    if program.constants["ECONOMIC"]:
        _count_economy(program, law, problem)


def _count_economy(program: Program, law: Law, problem: Problem) -> None:
    """Its operations are for tables of a horizon, and two pivots for each variable."""
    columns = problem.most_stages * law.effects
    rows = columns + problem.most_stages * len(problem.scheduled)
    schedule = (
        (rows + 1) * columns + 7 * (rows + columns) + (law.uncertain + law.readings) * columns
    )
    reference = len(problem.sample_times) * len(problem.outputs)
    program.scratch += schedule + reference + _scratch_floats(law)
    steps = len(problem.block_of) + problem.tail
    program.operations += steps * columns * (2 * law.readings + 1) * law.uncertain
    program.operations += (rows + columns) * 4 * rows * (columns + 5)


def add_watch(program: Program, watch: Watch | None, tracker: Tracker, task: Task) -> None:
    """Its scratch is less than a plan's, and has left the stack by then."""
    if watch is None:
        return
    thresholds = thresholds_of(watch, tracker.law, tracker.problem, task)
    law = with_longer_history(tracker.law, thresholds)
    program.add(thresholds)
    fits = bool(watch.adapt or thresholds.candidates > 1 or watch.changed_gain.isfinite().any())
    program.define(FITS=fits, ADAPTS=bool(watch.adapt), STATE_SIZE=law.state_size)
    program.state |= {"x": law.state_size, **findings_sizes(law, thresholds)}
    program.parts += ["screening", "response"] + ["adaptation"] * fits
    entries, values = law.uncertain + law.readings, law.uncertain + len(law.tap_input)
    rolling = 2 * law.readings * (values + entries * law.effects) * law.effects
    fitting = 2 * thresholds.candidates * (rolling + 12 * law.effects**3)
    program.operations += (1 + fits) * _law_operations(law) + fits * fitting
    program.operations += program.operations * thresholds.latest_used // tracker.horizon // 4
