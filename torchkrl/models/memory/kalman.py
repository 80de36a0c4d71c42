"""The extended Kalman filter of a model with memory."""

from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from torchkrl.dynamics import Controls, States
from torchkrl.models.memory.narx import Narx, Weights
from torchkrl.records import record
from torchkrl.spaces import wrap_axes

# Of a step's variance. It keeps the gain defined where neither model nor sensor has any noise.
LEAST_NOISE = 1e-12
# A reading that is this many deviations of its noise past the model's bound disproves the bound.
DISPROOF = 3.0


class Belief(NamedTuple):
    """`covariance` is that of the states' uncertain part, and then of the load."""

    states: States
    load: Float[Tensor, "point load"]
    covariance: Float[Tensor, "point entry entry"]

    def flattened(self) -> Float[Tensor, "point entry"]:
        return torch.cat([part.flatten(1) for part in self], 1)


@record("kalman_filter")
class KalmanFilter:
    """Estimates of a model's state from noisy readings.

    With `drift` it also estimates a load: a term in each reading's change that the model lacks,
    and that walks at random with this variance. With `epistemic`, it trusts the readings more
    where the model knows less.
    """

    model: Narx
    drift: Float[Tensor, "*point reading"] | None = None
    epistemic: bool = False

    @cached_property
    def _matrices(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """F and E with the load appended, the covariance that the load adds, and the sensors'."""
        (kept, entering), model = self.model.shift, self.model
        sensor = (model.sensor + LEAST_NOISE * model.gp.target_scale.square() + 1e-100).diag()
        if self.drift is None:
            return kept, entering, 0 * kept, sensor
        size = len(sensor)
        both = torch.block_diag(kept, torch.ones_like(model.sensor).diag())
        both[:-size, -size:] = entering
        return (
            both,
            pad(entering, (0, 0, 0, size)),
            pad(self.drift, (len(kept), 0)).diag_embed(),
            sensor,
        )

    @property
    def size(self) -> int:
        """Of a belief as one row of numbers."""
        return sum(self._sizes)

    @cached_property
    def _sizes(self) -> list[int]:
        lags, load = self.model.lags, 0 if self.drift is None else self.drift.shape[-1]
        return [lags.space.size, load, (lags.uncertain + load) ** 2]

    def unflattened(self, rows: Float[Tensor, "point entry"]) -> Belief:
        states, load, covariance = rows.split(self._sizes, 1)
        return Belief(states, load, covariance.unflatten(1, self._matrices[0].shape))

    def start(
        self,
        states: States,
        load: Tensor | None = None,
        load_variance: Tensor | float = 0.0,
        unrest: float = 1.0,
    ) -> Belief:
        """From states whose readings were measured, and whose changes and lags are a guess.

        That is off by about `unrest` times their deviation in the data.
        """
        spread = self.model.spread.clone()
        spread[self.model.lags.readings :] *= unrest**2
        load = states[:, :0] if load is None else load
        variance = torch.cat([spread.expand(states.shape[0], -1), 0 * load + load_variance], 1)
        return Belief(states, load, variance.diag_embed())

    def predict(self, belief: Belief, actions: Controls, weights: Weights | None = None) -> Belief:
        model, (states, load, covariance) = self.model, belief
        kept, entering, drift, _ = self._matrices
        change, slopes = model.change(states, actions, weights)
        if self.drift is not None:
            change, slopes = change + load, pad(slopes, (0, load.shape[1]))
        noise = model.process
        if self.epistemic:
            noise = (noise + model.gp.predict(model.lags.regressors(states, actions))[1])[:, None]
        moves = kept + entering @ slopes
        covariance = moves @ covariance @ moves.mT + (entering * noise) @ entering.T + drift
        if self.drift is None:
            return Belief(model.after(states, actions, change), load, covariance)
        low, high = (end - states[:, : model.lags.readings] for end in model.ends)
        slack = DISPROOF * model.sensor.sqrt()
        change = change.clamp(low, high).where((low <= slack) & (high >= -slack), change)
        moved = model.lags.wrapped(model.lags.shifted(states, actions, change))
        return Belief(moved, load, covariance)

    def rebased(
        self, belief: Belief, actions: Controls, seen: States, jump: Float[Tensor, "reading"]
    ) -> Belief:
        """A prediction, moved to each reading that is more than a `jump` from it.

        No load makes such a jump, so the plant is expected to go on changing as it did. The jump
        back from a wild reading then leaves the belief as it was.
        """
        size, (states, load, covariance) = len(jump), belief
        errors = seen[:, :size] - states[:, :size]
        moved = torch.cat([states[:, :size] + errors * (errors.abs() > jump), states[:, size:]], 1)
        before, after = (self.model.change(each, actions)[0] for each in (states, moved))
        return Belief(moved, load + before - after, covariance)

    def correct(self, belief: Belief, seen: States) -> Belief:
        """`seen` is the readings and then the disturbances."""
        lags, (states, load, covariance) = self.model.lags, belief
        size, uncertain, sensor = lags.readings, lags.uncertain, self._matrices[3]
        errors = wrap_axes(seen[:, :size] - states[:, :size], lags.encoding.space.angles)
        solved = torch.linalg.solve_ex(covariance[:, :size, :size] + sensor, covariance[:, :size])
        gain = solved.result.mT
        step = (gain @ errors[..., None])[..., 0]
        # Joseph's form stays positive where the sensors are exact.
        covariance = covariance - gain @ covariance[:, :size]
        covariance = covariance - (covariance[..., :size] - gain @ sensor) @ gain.mT
        known = states[:, uncertain + len(lags.disturbances) :]
        states = torch.cat([states[:, :uncertain] + step[:, :uncertain], seen[:, size:], known], 1)
        return Belief(lags.wrapped(states), load + step[:, uncertain:], covariance)
