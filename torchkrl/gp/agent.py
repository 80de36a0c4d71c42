"""One replica's model and plan, and the greedy actions that follow from them."""

from functools import cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.gp.moments import ReturnMoments
from torchkrl.gp.planner import Plan, worth
from torchkrl.gp.search import Search, Tried, best_of
from torchkrl.gp.value import Interpolator
from torchkrl.gp.world import Controls, Outcome, States, World
from torchkrl.records import record
from torchkrl.spaces import Space, wrap_axes

Observations = Float[Tensor, "point observed"]
CHUNK = 256


@record("outlook")
class Outlook:
    """The world as the planner takes it.

    Values are known only in a box, and a plan would lean on its sides as on a wall. So passing a
    side of `known` costs `toll` for each unit. And each step ends the return at its `worst` with
    a chance of `distrust` times the model's doubt.
    """

    world: World
    blur: Float[Tensor, "dim"]
    known: Space
    toll: Float[Tensor, "dim"]
    distrust: float
    worst: float

    def __call__(
        self, states: States, actions: Controls, sure: bool = False, caution: Tensor | float = 1.0
    ) -> Outcome:
        outcome = self.world(states, actions, self.blur, sure)
        beyond = outcome.mean - outcome.mean.clamp(*self.known.bounds(states.device))
        outcome = outcome._replace(reward=outcome.reward - beyond.abs() @ self.toll)
        if self.distrust:
            outcome = outcome.ending((outcome.doubt * caution * -self.distrust).exp(), self.worst)
        return outcome


@record("agent")
class Agent:
    """Outside `home` it acts as at the nearest state inside, where values still have a slope.

    Given `trusted` support points, it likewise keeps within a spacing of the nearest of those.
    """

    outlook: Outlook
    plan: Plan
    search: Search
    gamma: float
    home: Space
    trusted: States | None = None

    @property
    def world(self) -> World:
        return self.outlook.world

    @property
    def interpolator(self) -> Interpolator:
        return self.plan.value.interpolator

    def greedy(self, states: States) -> Controls:
        caution = torch.ones_like(states[:, :1])
        if self.trusted is not None:
            support = self.interpolator.support
            offsets = wrap_axes(states[:, None] - self.trusted, support.box.angles)
            offset, _ = best_of(offsets, -(offsets / support.spacing).square().sum(-1))
            excess = offset - offset.clamp(-support.spacing, support.spacing)
            states = states - excess
            # Out there no action is familiar. Caution would only repeat those that led the log to
            # its edge, which point outwards.
            caution = (caution - (excess / support.spacing).abs().sum(1)[:, None]).clamp(min=0.0)
        if not self.interpolator.extrapolates:
            states = self.home.clamped(states)

        def worth_of(tried: Tried) -> Tensor:
            model = partial(self.outlook, caution=caution.expand(-1, tried.shape[1]).flatten())
            return worth(model, self.plan.value, self.gamma, states, tried)

        return self.search(worth_of, states.shape[0])[0]

    def act(self, observations: Observations) -> Controls:
        return self.greedy(self.world.coordinates.states(observations))

    def value(self, observations: Observations) -> Float[Tensor, "point"]:
        states = self.world.coordinates.states(observations)
        return self.plan.value.expected(states, torch.zeros_like(states))

    @cached_property
    def moments(self) -> ReturnMoments:
        def policy(states: States) -> Controls:
            return torch.cat([self.greedy(part) for part in states.split(CHUNK)])

        return ReturnMoments(self.world, policy, self.interpolator.support.box, self.gamma)

    def return_moments(self, observations: Observations) -> Float[Tensor, "point 2"]:
        return self.moments(self.world.coordinates.states(observations))
