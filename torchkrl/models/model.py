"""The learned model, as users hold it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from torchkrl.models.gp_dynamics import GPDynamics
from torchkrl.models.observer import Observer


@dataclass(frozen=True)
class Model:
    """A run's GP dynamics, with the map from observations to their states."""

    observer: Observer
    dynamics: GPDynamics

    @property
    def states(self) -> list[str]:
        """The names of the state's coordinates. A cosine and its sine are one angle."""
        return list(self.observer.space.names)

    def inputs(self, observations: ArrayLike, actions: ArrayLike) -> torch.Tensor:
        """The GP's inputs for rows of observations and actions."""
        sizes = self.observer.observations.size, self.dynamics.encoding.actions.size
        seen, taken = (
            self.dynamics.gp.inputs.new_tensor(np.reshape(rows, (-1, size)))
            for rows, size in zip((observations, actions), sizes, strict=True)
        )
        return self.dynamics.encoding(self.observer.states(seen), taken)

    def gpytorch(self) -> Any:
        """An `ExactGP` from `inputs` to the change of the state, with a batch entry for each."""
        from torchkrl.gp.fitting import FittedModel

        return FittedModel(self.dynamics.gp)
