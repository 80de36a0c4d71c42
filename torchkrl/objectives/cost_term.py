"""A cost of the user's own, which both predictive planners add to theirs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from torchkrl.components import Component
from torchkrl.dynamics import Controls, Numbers, States
from torchkrl.errors import InputError
from torchkrl.models.learned import LearnedDynamics
from torchkrl.records import record


@dataclass(eq=False)
class CostTerm(Component, ABC):
    """A dataclass of settings that prices one step. The planners take two derivatives of it."""

    @abstractmethod
    def __call__(
        self, readings: Float[Tensor, "point reading"], actions: Controls
    ) -> Float[Tensor, "point"]:
        """In the plant's units, but for angles, which are in radians."""


@record("state_cost")
class StateCost:
    """A `CostTerm` of a model's states and effects."""

    term: CostTerm
    model: LearnedDynamics

    @classmethod
    def of(cls, term: CostTerm, model: LearnedDynamics, states: States) -> "StateCost":
        """Once it has been tried on these states."""
        cost = cls(term, model)
        found = cost(states, model.typical_actions.expand(len(states), -1))
        if not (
            isinstance(found, Tensor) and found.shape == states.shape[:1] and found.isfinite().all()
        ):
            raise InputError(
                f"{type(term).__name__} must give a tensor with one finite cost for each of the "
                f"{len(states)} rows, and gave shape {tuple(getattr(found, 'shape', ()))}."
            )
        return cost

    def __call__(self, states: States, effects: Controls) -> Numbers:
        readings = self.model.wrapped(states[:, : self.model.readings])
        return self.term(readings, self.model.actions_for(effects))
