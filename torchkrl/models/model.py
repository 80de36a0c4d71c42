"""The learned model, as users hold it."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from torchkrl.dynamics import Controls, States
from torchkrl.errors import InputError, check_count, check_number
from torchkrl.labels import as_numbers
from torchkrl.models.description import Description, describe
from torchkrl.models.gp_law import GPLaw
from torchkrl.models.kalman import KalmanFilter
from torchkrl.models.learned import LearnedDynamics
from torchkrl.models.memory.free_run import run_freely, warmed_up
from torchkrl.models.memory.series import Series
from torchkrl.models.observer import Observer

# A simulation has left the data at this share of the data's range beyond it.
MARGIN = 0.25
BEHAVIOURS = ("settles", "integrates", "integrates twice", "unstable")


class StateSpace(NamedTuple):
    """x' = A x + B u and y = C x + D u, in deviations from an operating point."""

    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    D: np.ndarray


@dataclass(frozen=True)
class Model:
    """A run's dynamics, on NumPy arrays in the plant's own units.

    `seen` holds the observations that it learned from, `widening` calibrates its intervals, and
    `feedthrough` indexes the inputs that act within their own row. With `degrees`, its methods
    take and give angles in degrees, while these fields stay in radians. `sample_time` is in the
    unit of the log's time column.
    """

    observer: Observer
    dynamics: LearnedDynamics
    seen: Float[Tensor, "row observed"]
    widening: Float[Tensor, "reading"] | float = 1.0
    feedthrough: Sequence[int] = ()
    degrees: bool = False
    sample_time: float | None = None

    @property
    def states(self) -> list[str]:
        """The names of the readings that it predicts. A cosine and its sine are one angle."""
        return list(self.dynamics.lags.encoding.space.names)

    @property
    def memory(self) -> dict[str, Any]:
        return self.dynamics.lags.described()

    @property
    def _readings(self) -> Sequence[str]:
        names = self.observer.observations.names
        return names[: len(names) - len(self.dynamics.lags.disturbances)]

    @property
    def _reading_scales(self) -> Float[Tensor, "reading"]:
        scales = self.observer.observations.scales(self.degrees, self.seen.device)
        return scales[: len(self._readings)]

    @property
    def _state_scales(self) -> Float[Tensor, "state"]:
        return self.dynamics.lags.encoding.space.scales(self.degrees, self.seen.device)

    def _rows(self, label: str, given: ArrayLike | None, names: Sequence[str]) -> Tensor:
        """As [..., row, column]. A flat array is one column, or else one row."""
        signals = [*self.observer.observations.names, *self.dynamics.lags.encoding.actions.names]
        try:
            array = as_numbers([] if given is None else given, names, f"the {label}", signals)
        except InputError:
            raise
        except (TypeError, ValueError) as error:
            raise InputError(f"{label} must be an array of numbers: {error}.") from error
        if not names:
            if array.size:
                raise InputError(f"This model has no {label}. Leave them out.")
            return self.seen.new_zeros(1, 0)
        if array.ndim < 2:
            array = array.reshape(-1, 1) if len(names) == 1 else array.reshape(1, -1)
        if array.shape[-1] != len(names) or not array.size:
            raise InputError(f"{label} needs rows of {list(names)}, and has shape {array.shape}.")
        if not np.isfinite(array).all():
            raise InputError(
                f"The {label} hold NaN or infinity, or a masked value. Fill or cut those rows."
            )
        return self.seen.new_tensor(array)

    def _signals(
        self, readings: ArrayLike, actions: ArrayLike, disturbances: ArrayLike | None
    ) -> tuple[Tensor, Tensor, Tensor, torch.Size]:
        """The readings as given and as states, the model's inputs, and the shape of the batch."""
        lags = self.dynamics.lags
        given = self._rows("readings", readings, self._readings)
        taken = self._rows("actions", actions, lags.encoding.actions.names)
        measured = self._rows("disturbances", disturbances, lags.disturbances)
        if given.shape[-2] > (rows := taken.shape[-2]) or measured.shape[-2] not in (1, rows):
            raise InputError(
                f"There are {rows} rows of actions. They must span the given readings and the run "
                "after them, and disturbances need as many rows or one."
            )
        try:
            batch = torch.broadcast_shapes(*(part.shape[:-2] for part in (given, taken, measured)))
        except RuntimeError as error:
            raise InputError(f"The batches differ in shape: {error}") from error
        parts = lags.encoding.of_actions(taken), measured
        inputs = torch.cat([part.expand(*batch, rows, -1) for part in parts], -1)
        inputs = inputs.reshape(-1, *inputs.shape[-2:])
        given = given.expand(*batch, -1, -1).reshape(-1, *given.shape[-2:])
        measured = inputs[:, : given.shape[1], parts[0].shape[-1] :]
        states = self.observer.states(torch.cat([given / self._reading_scales, measured], 2))
        direct = list(self.feedthrough)
        inputs[:, :-1, direct] = inputs[:, 1:, direct]
        return given, states[..., : lags.readings], inputs, batch

    def _at_rest(self, readings: Tensor, inputs: Tensor) -> tuple[States, Controls]:
        lags = self.dynamics.lags
        actions, measured = inputs.tensor_split([inputs.shape[1] - len(lags.disturbances)], 1)
        return lags.at_rest(torch.cat([readings, measured], 1), actions), actions

    def _observed(self, readings: Tensor) -> Tensor:
        """In the user's units. Where there are disturbances there are no pairs."""
        observed = self.observer.observe(readings) if self.observer.pairs else readings
        return observed * self._reading_scales

    @torch.no_grad()
    def simulate(
        self,
        readings: ArrayLike,
        actions: ArrayLike,
        disturbances: ArrayLike | None = None,
        *,
        interval: float | None = None,
    ) -> Any:
        """A free run with a row for each row of `actions`, whose first rows are `readings`.

        Leading axes are a batch. With an `interval` such as 0.95, it returns the run and the low
        and high ends of that interval for a measured reading.
        """
        if interval is not None:
            check_number("interval", interval, "(0, 1)")
        given, states, inputs, batch = self._signals(readings, actions, disturbances)
        known, model, runs = given.shape[1], self.dynamics, [given] * 3
        if known < inputs.shape[1]:
            inputs = model.lags.effects(inputs)
            start = self._at_rest(states[:, 0], inputs[:, 0])[0]
            belief = warmed_up(
                kalman := KalmanFilter.with_own_load(model), start, states, inputs[:, :known]
            )
            mean, variance = run_freely(
                kalman, belief, inputs[:, known - 1 : -1], model if interval else None
            )
            half = (
                NormalDist().inv_cdf(0.5 + (interval or 0) / 2)
                * (self.widening * variance + model.sensor).sqrt()
            )
            ends = self._ends(mean, half)
            runs = [torch.cat([given, part], 1) for part in (self._observed(mean), *ends)]
            self._warn_if_outside(runs[0])
        arrays = tuple(run.reshape(*batch, *run.shape[1:]).cpu().numpy() for run in runs)
        return arrays if interval else arrays[0]

    def _ends(self, mean: Tensor, half: Tensor) -> tuple[Tensor, Tensor]:
        """An arc's cosine and sine may be extreme anywhere along it."""
        half[..., self.observer.space.size - len(self.observer.pairs) :].clamp_(max=np.pi)
        shares = np.linspace(-1, 1, 33 if self.observer.pairs else 2)
        along = torch.stack(
            [self._observed((mean + share * half).clamp(*self.dynamics.bounds)) for share in shares]
        )
        return along.amin(0), along.amax(0)

    def _warn_if_outside(self, runs: Float[Tensor, "run row reading"]) -> None:
        low, high = self.seen[:, : runs.shape[2]].aminmax(dim=0)
        outside = (runs - runs.clamp(low, high)).abs() > MARGIN * (high - low) + 1e-9 * high.abs()
        outside[..., list(self.observer.observations.angles)] = False
        if outside.any():
            row, dim = outside.any(0).nonzero()[0].tolist()
            warnings.warn(
                f"The simulation leaves the data or diverges at row {row}: {self._readings[dim]!r} "
                f"was seen from {low[dim]:.4g} to {high[dim]:.4g}, and reaches "
                f"{runs[..., dim].min():.4g} to {runs[..., dim].max():.4g}.",
                RuntimeWarning,
                stacklevel=4,
            )

    def _point(
        self, readings: ArrayLike | None, action: ArrayLike | None, disturbances: ArrayLike | None
    ) -> tuple[States, Controls]:
        """At rest, with the data's mean for whatever is not given."""
        lags, size, mean = self.dynamics.lags, len(self._readings), self.seen.mean(0)
        typical = self.dynamics.typical_actions[None]
        typical = (
            lags.encoding.nearest_action(typical)
            if lags.encoding.one_hot
            else lags.actions_for(typical)
        )
        defaults = [
            part.tolist() for part in (mean[:size] * self._reading_scales, typical, mean[size:])
        ]
        parts = zip((readings, action, disturbances), defaults, strict=True)
        _, states, inputs, batch = self._signals(*(b if a is None else a for a, b in parts))
        if batch or inputs.shape[1] > 1:
            raise InputError("An operating point is one row each of readings and inputs.")
        return self._at_rest(states[:, 0], lags.effects(inputs[:, 0]))

    def linearise(
        self,
        readings: ArrayLike | None = None,
        action: ArrayLike | None = None,
        disturbances: ArrayLike | None = None,
    ) -> StateSpace:
        """Discrete matrices about a point that has long been held, by default the data's mean.

        The inputs are the actions and then the disturbances, and the outputs are `states`.
        """
        lags, (state, taken) = self.dynamics.lags, self._point(readings, action, disturbances)
        moves = self.dynamics.linearise(state, taken)[0].cpu().numpy()
        if lags.curve is not None:
            moves[:, len(moves) :] *= lags.curve.slopes(lags.actions_for(taken)).cpu().numpy()
        units = np.ones(moves.shape[1])  # Of the readings and their past changes.
        units[: lags.measured] = self._state_scales.tolist() * (1 + lags.order)
        moves = units[: len(moves), None] * moves / units
        measured = [*range(lags.uncertain, lags.uncertain + len(lags.disturbances))]
        kept = [dim for dim in range(len(moves)) if dim not in measured]
        a, b = moves[kept][:, kept], moves[kept][:, [*range(len(moves), moves.shape[1]), *measured]]
        # The model sees such an input a row early. Taking its effect out of the state undoes that.
        direct = b * np.isin(np.arange(b.shape[1]), self.feedthrough)
        c = np.eye(lags.readings, len(kept))
        return StateSpace(a, b - direct + a @ direct, c, c @ direct)

    def description(
        self,
        readings: ArrayLike | None = None,
        action: ArrayLike | None = None,
        disturbances: ArrayLike | None = None,
    ) -> Description:
        """In steps and radians."""
        found = describe(self.dynamics, *self._point(readings, action, disturbances))
        # The model sees such an input a row early.
        direct = list(self.feedthrough)
        found.lag[..., direct] = (found.lag[..., direct] - 1).clamp(min=0)
        return found

    def in_own_units(self, found: Description) -> Description:
        step = self.sample_time or 1.0
        gain = found.gain * self._state_scales[:, None] / step**found.integrations
        return found._replace(gain=gain, dead_time=step * found.dead_time, lag=step * found.lag)

    def pairs(self, found: Description) -> list[dict[str, Any]]:
        """The rows of `describe`."""
        found, rows = self.in_own_units(found), []
        inputs = list(enumerate(self.dynamics.input_names))[self.dynamics.encoding.one_hot :]
        for (which, name), (dim, reading) in product(inputs, enumerate(self.states)):
            row: dict[str, Any] = {"input": name, "reading": reading}
            for key in ("gain", "dead_time", "lag"):
                values = getattr(found, key)[:, dim, which].tolist()
                row |= dict(zip((key, f"{key}_low", f"{key}_high"), values, strict=True))
            kind = -1 if found.unstable[dim, which] else int(found.integrations[dim, which])
            rows.append(row | {"behaviour": BEHAVIOURS[kind]})
        return rows

    @torch.no_grad()
    def describe(
        self,
        readings: ArrayLike | None = None,
        action: ArrayLike | None = None,
        disturbances: ArrayLike | None = None,
    ) -> Any:
        """A DataFrame of each input's gain, dead time and lag to each reading, with 95% ranges.

        They hold about a point, by default the data's mean. Times are in the unit of `sample_time`,
        or else in steps. `behaviour` says whether the pair settles, integrates or is unstable.
        """
        import pandas as pd  # It is slow to import.

        return pd.DataFrame(self.pairs(self.description(readings, action, disturbances)))

    def as_env(
        self,
        reward: Callable[..., Any] | None = None,
        *,
        steps: int = 200,
        noise: bool = False,
        disturbances: ArrayLike | None = None,
        observe_disturbances: bool = False,
    ) -> Any:
        """A Gymnasium environment, whose episodes start at rest at a reading from the data.

        `reward` takes batches (readings, actions, next_readings), and is 0 by default. With
        `noise`, the plant and its sensors have theirs. `reset` takes `options={"readings": ...}`.
        The disturbances stay as given. They are in `info` and, with `observe_disturbances`, after
        the readings in each observation, where a policy and a log's reward function expect them.
        """
        from torchkrl.envs.gym_model import ModelEnv

        check_count("steps", steps)
        model, size, lags = self.dynamics, len(self._readings), self.dynamics.lags
        held = lags.seen(self._point(None, None, disturbances)[0])[0, lags.readings :].cpu().numpy()

        def drawn(rng: np.random.Generator, variance: Tensor) -> Tensor:
            return noise * variance.sqrt() * variance.new_tensor(rng.normal(size=len(variance)))

        def read(rng: np.random.Generator, state: States) -> tuple[States, np.ndarray]:
            readings = self._observed(state[:, : lags.readings] + drawn(rng, model.sensor))
            self._warn_if_outside(readings[None])
            return state, readings[0].cpu().numpy()

        def start(rng: np.random.Generator, readings: Any) -> tuple[States, np.ndarray]:
            logged = (
                self.seen[rng.integers(len(self.seen)), :size] * self._reading_scales
            ).tolist()
            return read(
                rng, self._point(logged if readings is None else readings, None, disturbances)[0]
            )

        def move(rng: np.random.Generator, state: States, action: np.ndarray) -> Any:
            taken = lags.effects(state.new_tensor(action[None]))
            change = model.change(state, taken) + drawn(rng, model.process)
            return read(rng, model.after(state, taken, change))

        actions = lags.encoding.actions
        return ModelEnv(start, move, size, actions, reward, steps, held, observe_disturbances)

    def inputs(
        self, observations: ArrayLike, actions: ArrayLike, disturbances: ArrayLike | None = None
    ) -> Tensor:
        """The GP's inputs. For a model with memory, the rows must follow one another in time."""
        _, states, inputs, batch = self._signals(observations, actions, disturbances)
        if batch or states.shape[1] != inputs.shape[1]:
            raise InputError("inputs takes as many rows of actions as of observations.")
        lags = self.dynamics.lags
        series = Series.unbroken(states[0], inputs[0], lags.encoding.space.angles)
        return lags.regressors(*lags.along(series))

    def gpytorch(self) -> Any:
        """An `ExactGP` from `inputs` to the change of `states`, with a batch entry for each."""
        from torchkrl.gp.fitting import FittedModel

        if not isinstance(self.dynamics, GPLaw):
            raise InputError("This run's model is your own Dynamics, which is no GP.")
        gp, scales = self.dynamics.gp, self._state_scales
        return FittedModel(
            replace(gp, target_mean=gp.target_mean * scales, target_scale=gp.target_scale * scales)
        )
