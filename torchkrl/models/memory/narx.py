"""Dynamics with memory: a nonlinear autoregressive model with inputs (NARX), whose law is a GP.

With an actuator curve in front, it is a Hammerstein model.
"""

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
    """`ratio` is the process noise over the sensor noise with which the law was fitted.

    A GP of single steps has none.
    """

    lags: Lags
    gp: GaussianProcess
    process: Float[Tensor, "reading"]
    sensor: Float[Tensor, "reading"]
    ratio: float | None = None

    @classmethod
    def of(cls, model: GPLaw) -> "Narx":
        """The same law, with its noises as fields."""
        ratio = model.ratio if isinstance(model, Narx) else None
        return cls(model.lags, model.gp, model.process, model.sensor, ratio)

    @cached_property
    def encoding(self) -> Encoding:  # type: ignore[override]
        return self.lags.encoding

    @cached_property
    def start_variance(self) -> Float[Tensor, "uncertain"]:
        lags, gp = self.lags, self.gp
        steps = gp.target_scale.square() + gp.target_mean.square()
        inputs = gp.input_scale[-len(lags.tapped) :][: len(lags.poles)].square()
        return torch.cat([self.sensor, steps.repeat(lags.order), inputs])
