"""Dynamics with memory: a nonlinear autoregressive model with inputs (NARX), whose law is a GP."""

from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from torchkrl.dynamics import Controls, Dynamics, Prediction, States
from torchkrl.gp.regression import GaussianProcess
from torchkrl.models.gp_dynamics import GPDynamics
from torchkrl.models.memory.lags import Lags
from torchkrl.records import record
from torchkrl.spaces import Actions, Space

Changes = Float[Tensor, "point reading"]
Weights = Float[Tensor, "point reading centre"]


@record("narx")
class Narx(Dynamics):
    """y' = y + f(regressors) + process noise, where the sensors add their own noise to y.

    Attributes:
        process: the variance of the first noise, and `sensor` that of the second.
        ratio: the quotient of the two with which f was fitted. A GP of single steps has none.
        variants: weights of f that the data would allow as well, from a jackknife.
    """

    lags: Lags
    gp: GaussianProcess
    process: Float[Tensor, "reading"]
    sensor: Float[Tensor, "reading"]
    ratio: float | None = None
    variants: Weights | None = None

    @classmethod
    def of(cls, dynamics: GPDynamics) -> "Narx":
        """The same law, with no memory."""
        gp = dynamics.gp
        return cls(Lags.none(dynamics.encoding), gp, gp.process_noise, gp.sensor_noise)

    def spaces(self) -> tuple[Space, Actions]:
        return self.lags.space, self.lags.encoding.actions

    @property
    def typical_actions(self) -> Float[Tensor, "action"]:
        """The mean of those in the data, encoded."""
        lags = self.lags
        return self.gp.input_mean[-len(lags.tapped) :][
            : len(lags.dead_times) - len(lags.disturbances)
        ]

    def after(self, states: States, actions: Controls, change: Changes) -> States:
        """The next states. At a bound, the change that is remembered is the one that happened."""
        readings = states[..., : self.lags.readings]
        change = change.clamp(*(end - readings for end in self.ends))
        return self.lags.wrapped(self.lags.shifted(states, actions, change))

    @cached_property
    def ends(self) -> tuple[Tensor, Tensor]:
        """The bounds of the readings. Angles have none."""
        space = self.lags.encoding.space
        low, high = space.bounds(self.process.device)
        low[list(space.angles)], high[list(space.angles)] = -torch.inf, torch.inf
        return low, high

    def move(self, states: States, actions: Controls) -> States:
        return self.after(states, actions, self.gp.mean(self.lags.regressors(states, actions)))

    def predict(self, states: States, actions: Controls, epistemic: bool = True) -> Prediction:
        certain, size = super().predict(states, actions), self.lags.readings
        unknown = 0 * states[:, :size]
        if epistemic:
            unknown = self.gp.predict(self.lags.regressors(states, actions))[1]
        certain.variance[:, :size] = unknown + self.process
        share = (unknown / (self.gp.target_scale.square() + 1e-30)).mean(1)
        return certain._replace(epistemic=share)

    def change(
        self, states: States, actions: Controls, weights: Weights | None = None
    ) -> tuple[Changes, Float[Tensor, "point reading uncertain"]]:
        """f, and its derivatives by the uncertain part of the state."""
        change, slopes = self.gp.mean_and_slopes(self.lags.regressors(states, actions), weights)
        return change, self.lags.by_state(states, slopes)

    @cached_property
    def shift(
        self,
    ) -> tuple[Float[Tensor, "uncertain uncertain"], Float[Tensor, "uncertain reading"]]:
        """F and E, such that the uncertain part x of the state moves to F x + E f."""
        lags, size = self.lags, self.lags.readings
        identity = self.process.new_ones(lags.measured).diag()
        kept = identity.roll(size, 0)
        kept[: 2 * size], kept[:size] = 0.0, identity[:size]
        entering = identity[:, :size] + (identity[:, size : 2 * size] if lags.order else 0)
        poles = self.process.new_tensor(lags.poles).diag()
        return torch.block_diag(kept, poles), pad(entering, (0, 0, 0, len(poles)))

    @cached_property
    def spread(self) -> Float[Tensor, "uncertain"]:
        """The variance of the uncertain part when only one row of readings is known."""
        lags, gp = self.lags, self.gp
        steps = gp.target_scale.square() + gp.target_mean.square()
        inputs = gp.input_scale[-len(lags.tapped) :][: len(lags.poles)].square()
        return torch.cat([self.sensor, steps.repeat(lags.order), inputs])
