"""A user's own cost term, which both predictive planners take."""

from dataclasses import dataclass

from torchkrl.objectives.cost_term import CostTerm


@dataclass(eq=False)
class Fuel(CostTerm):
    """A price on the square of the first action."""

    price: float = 1.0

    def __call__(self, readings, actions):
        return self.price * actions[:, 0] ** 2
