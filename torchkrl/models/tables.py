"""A model and its filter as plain arrays, which the Numba and the C code both read.

Both count readings and disturbances from an origin, so that a float keeps their small changes, and
each effect from its lowest.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.dynamics import derivatives
from torchkrl.gp.expansion import Expansion
from torchkrl.gp.regression import Normals
from torchkrl.models.gp_law import GPLaw
from torchkrl.models.kalman import DISPROOF, KalmanFilter
from torchkrl.models.learned import LearnedDynamics
from torchkrl.models.memory.smoothing import NO_SIGNAL
from torchkrl.spaces import as_tables, embedded_dims

Array = np.ndarray
STRAIGHT, COSINE, SINE = 0, 1, 2


class Law(NamedTuple):
    """A `LearnedDynamics`. `Lags` gives the state's layout, and the meaning of the first sizes.

    Its `values` are the uncertain state and then the taps: input `tap_input[j]`, as it was
    `tap_delay[j]` steps before. Regressor i is (`z_function` of value `z_source` - `z_shift`) times
    `z_factor`. The law is a linear trend in those plus Gaussians. Scenario 0 is its posterior mean,
    and the others are draws.
    """

    readings: int
    measured: int
    uncertain: int
    effects: int
    inputs: int
    state_size: int
    linear: int
    tap_input: Array
    tap_delay: Array
    poles: Array
    is_angle: Array
    action_low: Array
    action_high: Array
    curve: Array  # [action, knot]
    z_source: Array
    z_function: Array
    z_shift: Array
    z_factor: Array
    trend: Array  # [scenario, reading, 1 + regressor]
    law_centres: Array  # [regressor, centre]
    law_precisions: Array  # [reading, regressor]
    law_weights: Array  # [scenario, reading, centre]
    typical_change: Array
    own_law: int = 0  # The address of a function that takes the place of the trend and Gaussians.


class Noise(NamedTuple):
    """A `KalmanFilter` with a load or with no walking parameters."""

    process: Array  # [reading, reading], as is `drift`.
    sensor: Array
    drift: Array
    start_variance: Array
    start_load_variance: Array
    steady: Array  # Flat. If it is not empty, it stands for those two.
    reading_low: Array
    reading_high: Array
    disproof: Array
    jump: Array


class Scratch(NamedTuple):
    """What the law reads and writes. In C these are on the stack.

    The last three correct the model, and in C are in the state. Each effect counts 1 + `surplus`
    times as far from its `pivot`, and comes `late` steps later.
    """

    values: Array
    change: Array
    slopes: Array  # [reading, value]
    effect: Array
    z: Array
    terms: Array
    forcing: Array  # [reading, direction], flat.
    surplus: Array
    pivot: Array
    late: Array

    @classmethod
    def of(cls, law: Law, directions: int) -> "Scratch":
        """For so many directions in the state at once."""
        values, forcing = law.uncertain + len(law.tap_input), law.readings * directions
        sizes = values, law.readings, (law.readings, values), law.effects, *law.law_centres.shape
        floats = [np.zeros(size) for size in (*sizes, forcing, law.effects, law.effects)]
        return cls._make([*floats, np.zeros(1, np.int64)])


def lowest_effects(model: LearnedDynamics) -> Float[Tensor, "action"]:
    lowest = model.encoding.actions.bounds(model.sensor.device)[0]
    return 0 * model.typical_actions if model.encoding.one_hot else lowest


def state_origin(model: LearnedDynamics, seen: Float[Tensor, "observed"]) -> Float[Tensor, "state"]:
    """From the origin of the readings and the disturbances."""
    return model.at_rest(seen[None], lowest_effects(model)[None])[0]


def _value_origin(
    model: LearnedDynamics, seen: Float[Tensor, "observed"]
) -> Float[Tensor, "value"]:
    lags, state = model.lags, state_origin(model, seen)
    return torch.cat(
        [state[: lags.uncertain], lags.history(state, lowest_effects(model))[lags.tapped]]
    )


def _expansion(model: GPLaw, origin: Float[Tensor, "value"], draws: Normals) -> dict[str, Any]:
    gp, lags, angles = model.gp, model.lags, model.encoding.space.angles
    weights = [gp.weights, *(gp.weights + gp.deviations(draws) if len(draws) else ())]
    laws = [Expansion.of_mean(gp.varied(each)) for each in weights]
    lines = lags.readings - len(angles)
    sources = [*embedded_dims(lags.readings, angles), *range(lags.readings, len(origin))]
    functions = [STRAIGHT] * lines + [COSINE] * len(angles) + [SINE] * len(angles)
    centres = len(gp.inputs) * bool(gp.prior.signal.max() > NO_SIGNAL)
    first_rows = torch.stack([law.forms[:, 0] for law in laws])
    return {
        "linear": not (centres or angles),
        "z_source": sources,
        "z_function": functions + [STRAIGHT] * (len(sources) - len(functions)),
        "z_shift": gp.input_mean - origin[sources],
        "z_factor": 1 / gp.input_scale,
        "trend": torch.cat([first_rows[..., :1], 2 * first_rows[..., 1:]], 2),
        "law_centres": gp.inputs[:centres].T,
        "law_precisions": laws[0].precisions,
        "law_weights": torch.stack([law.weights[:, :centres] for law in laws]),
    }


def law_of(model: LearnedDynamics, seen: Float[Tensor, "observed"], draws: Normals) -> Law:
    """Counted from the origin `seen`, with a scenario for each of the `draws`."""
    lags, like = model.lags, model.stand_in()
    assert isinstance(like, GPLaw)
    expansion = _expansion(
        like, _value_origin(model, seen), draws if model.is_compilable() else draws[:0]
    )
    expansion["linear"] &= model.is_compilable()
    low, high = model.encoding.actions.bounds(seen.device)
    curve = torch.stack([low, high], 1) if lags.curve is None else lags.curve.values
    delays, inputs = np.divmod(lags.tapped, len(lags.dead_times))
    return as_tables(
        Law,
        readings=lags.readings,
        measured=lags.measured,
        uncertain=lags.uncertain,
        effects=lags.actions,
        inputs=len(lags.dead_times),
        state_size=lags.space.size,
        tap_input=inputs,
        tap_delay=delays,
        poles=np.array(lags.poles, float),
        is_angle=[dim in model.encoding.space.angles for dim in range(lags.readings)],
        action_low=low,
        action_high=high,
        curve=curve - low[:, None],
        typical_change=model.typical_change.where(model.typical_change > 0, 1.0),
        **expansion,
    )


def own_law(
    model: LearnedDynamics, seen: Float[Tensor, "observed"], scratch: Scratch
) -> Callable[[], None]:
    """A function that does the compiled law's work with the model's own `change`."""
    lags, origin = model.lags, _value_origin(model, seen)
    history = torch.ones_like(lags.history(state_origin(model, seen), lowest_effects(model))).diag()

    def change(values: Tensor) -> Tensor:
        uncertain = values[:, : lags.uncertain]
        inputs = values[:, lags.uncertain :] @ history[lags.tapped]
        return model.change(
            torch.cat([uncertain, inputs[:, lags.actions :]], 1), inputs[:, : lags.actions]
        )

    def evaluate() -> None:
        found = derivatives(change, origin + origin.new_tensor(scratch.values[None]))
        scratch.change[:], scratch.slopes[:] = (part[0].cpu().numpy() for part in found)

    return evaluate


def noise_of(kalman: KalmanFilter, seen: Float[Tensor, "observed"]) -> Noise:
    model, spread = kalman.model, kalman.start_spread
    low, high = (end - seen[: model.readings] for end in model.bounds)
    start = kalman.start_variance
    return as_tables(
        Noise,
        process=kalman.process,
        sensor=kalman.sensor,
        drift=kalman.covariance_of(kalman.walks[0].drift) if kalman.walks else kalman.process[:0],
        start_variance=start,
        start_load_variance=(spread * model.typical_change).square(),
        steady=start[:0] if kalman.steady is None else kalman.steady.flatten(),
        reading_low=low,
        reading_high=high,
        disproof=DISPROOF * kalman.sensor.sqrt(),
        jump=start[:0] if kalman.jump is None else kalman.jump,
    )
