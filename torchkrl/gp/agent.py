"""One replica's model and plan, and the greedy actions that follow from them."""

from collections.abc import Sequence
from functools import partial

from jaxtyping import Float
from torch import Tensor

from torchkrl.gp.planner import Plan, worth
from torchkrl.gp.search import Search
from torchkrl.gp.termination import Fence
from torchkrl.gp.world import Controls, Outcome, States, World
from torchkrl.records import record
from torchkrl.spaces import Space

Observations = Float[Tensor, "point observed"]


@record
class Outlook:
    """The world as the planner takes it.

    Passing one of the `edges` of what is known ends the return at its worst possible value. So
    does any step, with chance `distrust` times the model's doubt about it.
    """

    world: World
    blur: Float[Tensor, "dim"]
    edges: Sequence[Fence]
    distrust: float
    worst: float

    def __call__(self, states: States, actions: Controls) -> Outcome:
        outcome = self.world(states, actions, self.blur)
        for edge in self.edges:
            outcome = outcome.ending(*edge(outcome.mean, outcome.variance + self.blur))
        if self.distrust:
            outcome = outcome.ending((outcome.doubt * -self.distrust).exp(), self.worst)
        return outcome


@record
class Agent:
    """Outside `home` it acts as at the nearest state inside, where values still have a slope."""

    outlook: Outlook
    plan: Plan
    search: Search
    gamma: float
    home: Space

    @property
    def world(self) -> World:
        return self.outlook.world

    def best(self, states: States) -> tuple[Controls, Float[Tensor, "point"]]:
        """The greedy actions and their worth."""
        states = self.home.clamped(states)
        worth_of = partial(worth, self.outlook, self.plan.value, self.gamma, states)
        return self.search(worth_of, states.shape[0])

    def act(self, observations: Observations) -> Controls:
        return self.best(self.world.coordinates.states(observations))[0]

    def value(self, observations: Observations) -> Float[Tensor, "point"]:
        return self.best(self.world.coordinates.states(observations))[1]
