"""A user's own `Dynamics` as a learned model, with its noises measured on the data."""

from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.dynamics import Controls, Dynamics, States
from torchkrl.envs import Transitions
from torchkrl.errors import InputError
from torchkrl.models.encoding import Encoding
from torchkrl.models.learned import Changes, LearnedDynamics, Slopes
from torchkrl.models.memory.lags import Lags
from torchkrl.models.memory.narx import Narx
from torchkrl.models.memory.priors import linear_prior
from torchkrl.models.memory.series import Series
from torchkrl.records import check_storable, record
from torchkrl.spaces import wrap_axes

# The process noise keeps this share of the errors, or a filter would stop reading its sensors.
LEAST_PROCESS = 0.01


@record("given_dynamics")
class GivenDynamics(LearnedDynamics):
    """`linear` is the linear law nearest to `dynamics` on the data, and holds the data's scales."""

    dynamics: Dynamics
    linear: Narx
    process: Float[Tensor, "reading"]
    sensor: Float[Tensor, "reading"]

    @classmethod
    def on(cls, dynamics: Dynamics, encoding: Encoding, data: Transitions) -> "GivenDynamics":
        """Noise in a reading makes the errors of the steps on either side of it opposite."""
        _check(dynamics, encoding, data)
        lags = Lags.none(encoding)
        series = Series.of(encoding, data, [])
        angles = encoding.space.angles
        moved = dynamics.move(data.states, data.actions)
        errors = wrap_axes(data.next_states - moved, angles)
        total = errors.square().mean(0)
        opposite = -(errors * errors.roll(-1, 0))[data.continues].mean(0).nan_to_num(0)
        sensor = opposite.clamp(0 * total, (1 - LEAST_PROCESS) * total / 2)
        gp = linear_prior(lags, series, series.left > 0)
        changes = wrap_axes(moved - data.states, angles)
        gp = gp.given(*gp.standardised(encoding(data.states, data.actions), changes))
        noises = total - 2 * sensor, sensor
        return cls(dynamics, Narx(lags, gp, *noises), *noises)

    @cached_property
    def lags(self) -> Lags:  # type: ignore[override]
        return self.linear.lags

    @cached_property
    def encoding(self) -> Encoding:  # type: ignore[override]
        return self.linear.encoding

    @cached_property
    def typical_change(self) -> Float[Tensor, "reading"]:  # type: ignore[override]
        return self.linear.typical_change

    @cached_property
    def typical_actions(self) -> Float[Tensor, "action"]:  # type: ignore[override]
        return self.linear.typical_actions

    def change(self, states: States, actions: Controls) -> Changes:
        return wrap_axes(self.dynamics.move(states, actions) - states, self.encoding.space.angles)

    def change_and_slopes(self, states: States, actions: Controls) -> tuple[Changes, Slopes]:
        moves = self.dynamics.linearise(states, actions)[..., : self.readings]
        return self.change(states, actions), moves - torch.ones_like(self.sensor).diag()

    def variance(self, states: States, actions: Controls) -> Changes:
        return self.dynamics.predict(states, actions).variance

    def stand_in(self) -> Narx:
        return Narx(self.lags, self.linear.gp, self.process, self.sensor)


def _check(dynamics: Dynamics, encoding: Encoding, data: Transitions) -> None:
    name = type(dynamics).__name__
    if not isinstance(dynamics, Dynamics):
        raise InputError(f"own_dynamics must return a Dynamics, and {name} is none.")
    check_storable(dynamics)
    if encoding.one_hot:
        raise InputError(f"A plan mixes numbered actions, which {name} cannot. Use a Box of them.")
    moved = dynamics.move(data.states, data.actions)
    if moved.shape != data.states.shape or not moved.isfinite().all():
        raise InputError(
            f"{name}.move must give a finite row of {list(encoding.space.names)} for each state in "
            f"the data. It gave shape {tuple(moved.shape)} for {tuple(data.states.shape)}, with "
            f"{int((~moved.isfinite()).sum())} entries that are not finite."
        )
