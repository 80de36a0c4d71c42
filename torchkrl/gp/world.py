"""A learned model of what follows a state and an action."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.envs.rewards import StateReward
from torchkrl.gp.coordinates import Coordinates
from torchkrl.gp.regression import GaussianProcess
from torchkrl.gp.termination import Fence, Pits
from torchkrl.records import record
from torchkrl.spaces import wrap_axes

States = Float[Tensor, "point dim"]
Controls = Float[Tensor, "point action"]
Numbers = Float[Tensor, "point"]


class Outcome(NamedTuple):
    """With chance `survival`: `reward`, and s' ~ N(mean, variance). Otherwise the episode ends.

    `final` is the chance of that times its reward. `doubt` is the model's own uncertainty about
    s', as a share of how much steps vary.
    """

    mean: States
    variance: States
    reward: Numbers
    survival: Numbers
    final: Numbers
    doubt: Numbers

    @property
    def expected_reward(self) -> Numbers:
        return torch.addcmul(self.final, self.survival, self.reward)

    def ending(self, goes_on: Numbers, reward: Numbers | float) -> "Outcome":
        """With one more way to end, which earns `reward`."""
        final = self.final + self.survival * (1 - goes_on) * reward
        return self._replace(survival=self.survival * goes_on, final=final)


@record("learned_reward")
class LearnedReward:
    """A GP of r(s, a), held within limits because it can extrapolate wildly.

    `blur` is the variance of the leading inputs, over which the GP's mean is averaged.
    """

    gp: GaussianProcess
    low: float
    high: float
    blur: Float[Tensor, "input"] | None = None

    @cached_property
    def smoothed(self) -> GaussianProcess:
        return self.gp if self.blur is None else self.gp.smoothed(self.blur)

    def __call__(self, inputs: Tensor, blurred: bool = False) -> Numbers:
        gp = self.smoothed if blurred else self.gp
        return gp.mean(inputs)[:, 0].clamp(max=self.high, min=self.low)


@record("world")
class World:
    """`dynamics` predicts the change of each coordinate. Only `endings` stop the return."""

    coordinates: Coordinates
    dynamics: GaussianProcess
    reward: StateReward | LearnedReward
    endings: Sequence[Fence | Pits]

    def next_state(self, states: States, actions: Controls) -> tuple[States, States]:
        """The mean and variance of the next observed state, with no limit applied."""
        change, variance = self.dynamics.predict(self.coordinates.inputs(states, actions))
        return states + change, variance + self.dynamics.noise

    def __call__(
        self, states: States, actions: Controls, blur: Tensor | float = 0.0, sure: bool = False
    ) -> Outcome:
        """`blur` is variance added where the reward and the chance of ending are worked out.

        `sure` leaves out the model's own uncertainty, which is most of the cost.
        """
        inputs = self.coordinates.inputs(states, actions)
        if sure:
            change, uncertainty = self.dynamics.mean(inputs), torch.zeros_like(states)
        else:
            change, uncertainty = self.dynamics.predict(inputs)
        mean = wrap_axes(states + change, self.coordinates.space.angles)
        variance = uncertainty + self.dynamics.process_noise
        doubt = (uncertainty / (self.dynamics.target_scale.square() + 1e-30)).mean(1)
        nothing = torch.zeros_like(doubt)
        outcome = Outcome(mean, variance, nothing, nothing + 1, nothing, doubt)
        for ending in self.endings:
            outcome = outcome.ending(*ending(mean, variance + blur))
        mean = mean.clamp(*self.coordinates.space.bounds(mean.device))
        if isinstance(self.reward, StateReward):
            reward = self.reward.expected(mean, variance + blur)
        else:
            reward = self.reward(inputs, blurred=isinstance(blur, Tensor))
        return outcome._replace(mean=mean, reward=reward)
