"""Dynamics with memory: a nonlinear autoregressive model with inputs (NARX), whose law is a GP.

With an actuator curve in front, it is a Hammerstein model.
"""

from dataclasses import fields
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.gp.regression import GaussianProcess
from torchkrl.models.encoding import Encoding
from torchkrl.models.gp_law import GPLaw
from torchkrl.models.memory.lags import Lags
from torchkrl.records import record


@record("narx")
class Narx(GPLaw):
    """A law on `lags`, with the noises that it leaves. One fitted `as_runs` has no load."""

    lags: Lags
    gp: GaussianProcess
    process: Float[Tensor, "reading"]
    sensor: Float[Tensor, "reading"]
    drift: Float[Tensor, "reading"] | float = 0.0
    persistence: Float[Tensor, "reading"] | float = 0.0
    as_runs: bool = False

    @classmethod
    def of(cls, model: GPLaw) -> "Narx":
        """The same law, with its noises as fields."""
        if isinstance(model, Narx):
            return cls(*(getattr(model, field.name) for field in fields(Narx)))
        return cls(model.lags, model.gp, model.process, model.sensor)

    @cached_property
    def encoding(self) -> Encoding:  # type: ignore[override]
        return self.lags.encoding

    @cached_property
    def start_variance(self) -> Float[Tensor, "uncertain"]:
        lags, gp = self.lags, self.gp
        steps = gp.target_scale.square() + gp.target_mean.square()
        inputs = gp.input_scale[-len(lags.tapped) :][: len(lags.poles)].square()
        return torch.cat([self.sensor, steps.repeat(lags.order), inputs])
