"""A learned model whose change is a GP, with or without memory."""

from dataclasses import replace
from functools import cached_property
from typing import Self

from jaxtyping import Float
from torch import Tensor

from torchkrl.components import is_built_in
from torchkrl.dynamics import Controls, States
from torchkrl.gp.regression import GaussianProcess, Normals, Weights
from torchkrl.models.learned import Changes, LearnedDynamics, Slopes


class GPLaw(LearnedDynamics):
    """f is `gp` of the regressors that `lags` takes from the state and the action."""

    gp: GaussianProcess

    def change(self, states: States, actions: Controls) -> Changes:
        return self.gp.mean(self.lags.regressors(states, actions))

    def change_and_slopes(self, states: States, actions: Controls) -> tuple[Changes, Slopes]:
        change, slopes = self.gp.mean_and_slopes(self.lags.regressors(states, actions))
        return change, self.lags.by_state(states, slopes)

    def variance(self, states: States, actions: Controls) -> Changes:
        return self.gp.predict(self.lags.regressors(states, actions))[1]

    @property
    def draw_size(self) -> int:
        return self.gp.draw_size

    def drawn(self, normals: Normals) -> Self:
        return self.varied(self.gp.weights + self.gp.deviations(normals))

    def deviations(self, states: States, actions: Controls, normals: Normals) -> Tensor:
        gp, inputs = self.gp, self.lags.regressors(states, actions)
        kernels = gp.covariance((inputs - gp.input_mean) / gp.input_scale)
        moved = kernels @ gp.deviations(normals).permute(1, 2, 0)
        return moved.transpose(0, 1) * gp.target_scale[:, None]

    def varied(self, weights: Weights) -> Self:
        """With other weights for each row of a batch."""
        return replace(self, gp=self.gp.varied(weights))  # type: ignore[type-var]

    @property
    def centres(self) -> int:
        return len(self.gp.inputs)

    def is_compilable(self) -> bool:
        return all(map(is_built_in, (self, self.gp, self.lags, self.encoding)))

    @cached_property
    def typical_change(self) -> Float[Tensor, "reading"]:  # type: ignore[override]
        return self.gp.target_scale

    @cached_property
    def typical_actions(self) -> Float[Tensor, "action"]:  # type: ignore[override]
        return self.gp.input_mean[-len(self.lags.tapped) :][: self.lags.actions]
