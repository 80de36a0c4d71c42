"""The tables of each part of the firmware, from the controller that it follows."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.export.firmware.program import Program
from torchkrl.models.memory.kalman import DISPROOF, KalmanFilter
from torchkrl.models.observer import Observer
from torchkrl.planners.tracking import loop as looping
from torchkrl.planners.tracking import tracker as tracking
from torchkrl.planners.tracking.loop import TrackingLoop
from torchkrl.policies.sparse import Confined, GreedyQ

# The cost of errors is sampled at so many times.
SAMPLES = 14
NEWTON_STEPS = 6
# With more readings and actions than this, the model that bridges a lost reading is linear.
MOST_FOR_PRODUCTS = 7


def add_expansion(program: Program, policy: Any, origin: Float[Tensor, "dim"]) -> None:
    """The firmware counts the policy's inputs from `origin`."""
    inner: Any = policy.controller if isinstance(policy, Confined) else policy
    expansion, scaling = inner.expansion, inner.expansion.scaling
    sources, turns, outputs = scaling.sources, len(scaling.angles), expansion.outputs
    box = (policy.bounds.middle, policy.bounds.radius) if inner is not policy else None
    middle, radius = (
        (part[sources] for part in box) if box else (origin[sources], np.full(len(sources), np.inf))
    )
    middle, shift = middle - origin[sources], scaling.shift - origin[sources]
    centres = scaling(expansion.centres)[0]
    program.define(DIMS=len(sources), FEATURES=len(centres), OUTPUTS=outputs)
    program.define(ANGLES=bool(turns or program.constants.get("ANGLES")))
    program.indices(
        x_source=sources, x_function=[0] * (len(sources) - 2 * turns) + [1] * turns + [2] * turns
    )
    program.indices(tags=expansion.kinds * (outputs + 1) + expansion.owners % (outputs + 1))
    program.floats(x_middle=middle, x_radius=radius, x_shift=shift, x_factor=1 / scaling.divisor)
    program.floats(
        centres=centres, weights=expansion.weights, precisions=expansion.kernel.precisions(scaling)
    )
    program.define(CANDIDATES=outputs * isinstance(inner, GreedyQ))
    if isinstance(inner, GreedyQ):
        program.floats(candidates=inner.options)
    program.parts.append("expansion")
    program.scratch += len(sources) + outputs
    program.operations += len(centres) * (4 * len(sources) + 20 + outputs)


def add_plain(
    program: Program, steps: tuple[Tensor, Tensor, Tensor] | None, origin: Tensor
) -> None:
    """`steps` are observations, actions and the model's next observations, if there is a model."""
    program.state["seen"] = program.constants["OBSERVED"]
    program.parts.append("plain")
    if steps is None or not program.constants["BRIDGE"]:
        program.define(BRIDGE=0)
        return
    points = torch.cat(steps[:2], 1)
    shift, scale = points.mean(0), points.std(0).where(points.std(0) > 0, 1.0)
    z = torch.nn.functional.pad((points - shift) / scale, (1, 0), value=1.0)
    products = z.shape[1] if points.shape[1] <= MOST_FOR_PRODUCTS else 1
    terms = torch.cat([z[:, i, None] * z[:, i:] for i in range(products)], 1)
    gram = terms.T @ terms + 1e-4 * len(z) * torch.ones_like(terms[0]).diag()
    program.define(PRODUCTS=products)
    shift[: len(origin)] -= origin
    program.floats(z_shift=shift, z_factor=1 / scale)
    program.floats(polynomial=torch.linalg.solve(gram, terms.T @ (steps[2] - steps[0])).T)
    program.operations += 3 * terms.shape[1] * steps[0].shape[1]


def add_filter(
    program: Program, kalman: KalmanFilter, observer: Observer, origin: Float[Tensor, "observed"]
) -> Float[Tensor, "state"]:
    """Returns the origin from which the firmware counts the model's state."""
    model, lags = kalman.model, kalman.model.lags
    lowest = lags.encoding.actions.bounds("cpu")[0]
    lowest = 0 * model.typical_actions if lags.encoding.one_hot else lowest
    seen = torch.nn.functional.pad(origin[observer.singles], (0, len(observer.pairs)))
    states = lags.at_rest(seen[None], lowest[None])[0]
    values = torch.cat([states[: lags.uncertain], lags.history(states, lowest)[lags.tapped]])
    law, size, angles = tracking.law_of(model), lags.readings, lags.encoding.space.angles
    inputs, taps, loads = len(lags.dead_times), len(lags.tapped), size * (kalman.drift is not None)
    centres, belief = law.centres.shape[1], lags.uncertain + loads
    program.define(READINGS=size, MEASURED=lags.measured, LAGS=len(lags.poles), LOADS=loads)
    program.define(INPUTS=inputs, DISTURBANCES=len(lags.disturbances), PAST=lags.past * inputs)
    program.define(TAPS=taps, REGRESSORS=len(law.mean), LAW_CENTRES=centres, ANGLES=bool(angles))
    program.define(ONE_HOT=lags.encoding.one_hot, PAIRS=len(observer.pairs), KNOTS=0)
    if lags.curve is not None:
        program.define(KNOTS=lags.curve.values.shape[1])
        program.floats(curve=lags.curve.values - lowest[:, None])
    sources = [*law.sources, *range(lags.uncertain, lags.uncertain + taps)]
    program.indices(z_source=sources)
    program.floats(z_shift=law.mean - values[sources].numpy())
    program.indices(z_function=[*law.functions, *[0] * taps], tapped=lags.tapped)
    program.indices(is_angle=[dim in angles for dim in range(size)])
    program.indices(first_source=[*observer.singles, *(pair[0] for pair in observer.pairs)])
    if observer.pairs:
        program.indices(
            sine_source=[-1] * len(observer.singles) + [pair[1] for pair in observer.pairs]
        )
    program.floats(z_factor=1 / law.scale, trend=law.trend, poles=law.poles)
    if centres:
        program.floats(
            law_centres=law.centres.T, law_precisions=law.precisions, law_weights=law.weights
        )
    low, high = (end - states[:size] for end in model.ends)
    program.floats(reading_low=low, reading_high=high, typical=model.typical_actions - lowest)
    program.floats(
        process=model.process, sensor=model.sensor.clamp(min=1e-30), first_variance=model.spread
    )
    if loads:
        program.floats(drift=kalman.drift, disproof=DISPROOF * model.sensor.sqrt())
    program.state |= {"x": lags.space.size, "load": max(loads, 1), "covariance": belief**2}
    program.parts.append("filter")
    program.scratch += (size + 2) * (lags.uncertain + taps) + 3 * len(law.mean) + 4 * size
    program.operations += (
        law_operations(program) + 4 * belief * size * lags.uncertain + 2 * size * belief**2
    )
    return states


def law_operations(program: Program) -> int:
    readings, regressors, centres = (
        program.constants[k] for k in ("READINGS", "REGRESSORS", "LAW_CENTRES")
    )
    return readings * (5 * regressors + centres * (6 * regressors + 20))


def add_tracker(program: Program, loop: TrackingLoop, origin: Float[Tensor, "observed"]) -> None:
    from torchkrl.planners.tracking import numba_solver as solver

    tracker, lags = loop.tracker, loop.tracker.model.lags
    ends, actions, goal = tracker.ends, len(tracker.max_move), tracker.arrays[1]
    first, unknowns = min(lags.dead_times[:actions]), len(ends) * actions
    times = first + (np.linspace(0, 1, SAMPLES) ** 2 * (tracker.horizon - 1 - first)).round()
    times = np.unique([*times, *range(first, min(first + 4, tracker.horizon))]).astype(int)
    edges = np.r_[times[0] - 0.5, (times[1:] + times[:-1]) / 2, times[-1] + 0.5]
    ramps = [1.0] + [
        (min(end, 2 * last) - before) / 2
        for before, (last, end) in zip([0, *ends], itertools.pairwise(ends), strict=False)
    ]
    program.define(
        BLOCKS=len(ends),
        HORIZON=tracker.horizon,
        ITERATIONS=tracking.ITERATIONS,
        NEWTON_STEPS=NEWTON_STEPS,
    )
    program.define(
        MOVE_WEIGHT=float(tracker.move_weight),
        LEAST_SLOPE=tracking.LEAST_SLOPE,
        UNREST=looping.UNREST,
    )
    program.define(
        SMALL_ERROR=solver.SMALL_ERROR, SMALL_MOVE=solver.SMALL_MOVE, SOFT=solver.SOFT / 10
    )
    program.define(SPARE=solver.OVERSHOOT / (1 + solver.OVERSHOOT))
    limited = bool(np.isfinite([goal.least, goal.most]).any())
    program.define(SAMPLES=len(times), LIMITED=limited)
    program.scratch += unknowns + limited * len(times) * lags.readings
    program.floats(
        ramps=ramps,
        sample_weights=np.diff(edges),
        max_move=tracker.max_move * (1 - 1e-6),
    )
    program.indices(ends=ends, shifted=tracker.shifted, sample_times=times, outputs=loop.outputs)
    program.floats(spread=goal.spread, error_weights=goal.weights, typical_change=goal.steps)
    program.floats(firmness=goal.firmness[times])
    program.floats(tolerance=tracker.tolerance, jump=loop.jump)
    program.floats(typical=tracker.first_guess.numpy() * goal.span)
    for name, (low, high) in {
        "aim": tracker.aims,
        "limit": tracker.limits.bounds("cpu"),
        "setpoint": loop.setpoint_bounds,
        "observation": loop.observation_bounds,
    }.items():
        shift = origin[: len(low)]
        program.floats(**{f"{name}_low": low - shift, f"{name}_high": high - shift})
    program.define(TRADES=len(tracker.trades))
    if len(tracker.trades):
        program.define(OPPOSED=solver.OPPOSED, OVERRIDDEN=looping.OVERRIDDEN)
        program.floats(trades=tracker.trades, idle_share=tracker.idle)
        program.state["preferred"] = actions
        program.parts.append("redundancy")
        program.operations += 6 * tracker.trades.numel() * (tracking.ITERATIONS * unknowns + 3)
    program.state |= {
        "wish": actions,
        "owed": actions,
        "plan": unknowns,
        "setpoint": len(loop.outputs),
    }
    program.parts.append("tracker")
    triangle = math.comb(unknowns + 1, 2)
    program.scratch += triangle + unknowns + 5 * (lags.readings + actions)
    program.scratch += max(
        lags.uncertain * (unknowns + 3) + 4 * len(lags.tapped), triangle + 2 * unknowns
    )
    following = tracker.horizon * (unknowns + 2) * (2 * lags.readings + 1) * lags.uncertain
    following += len(times) * (law_operations(program) + 2 * lags.readings * triangle)
    program.operations += tracking.ITERATIONS * (
        following + NEWTON_STEPS * (unknowns**3 // 3 + 4 * unknowns**2)
    )
