"""A reward that is learned from its samples."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from jaxtyping import Float
from torch import Tensor

from torchkrl.dynamics import Controls, Numbers, States
from torchkrl.envs import Transitions
from torchkrl.gp.crossvalidation import left_out
from torchkrl.gp.expansion import Expansion
from torchkrl.gp.regression import GaussianProcess
from torchkrl.gp.subsets import spread_out
from torchkrl.gp.training import fit_gp
from torchkrl.models.encoding import Encoding
from torchkrl.records import record
from torchkrl.spaces import embedded_dims, varying

# A share of the rewards' variance. Their kinks and jumps need more slack than dynamics do.
LEAST_NOISE = 1e-3
# A trajectory ends at the reward's very peak, which slack would round off.
FINE_NOISE = 1e-5
# How far it may go past the best and the worst seen, in their difference. A planner seeks out
# every overestimate, and avoids every underestimate.
HEADROOM, LEGROOM = 0.2, 5.0
# The actions' part is clear at so many of the GP's errors. Beside it, this share is negligible.
CLEAR, NEGLIGIBLE = 3.0, 0.01
# A reward is rough if its GP errs by this share of its standard deviation.
ROUGH = 0.2


@record("learned_reward")
class LearnedReward:
    """A GP of r(s, a), held within limits because it can extrapolate wildly.

    `smoothing` is a variance of the state over which its mean is averaged. With `on_arrival`, s is
    the state that the action leads to.
    """

    encoding: Encoding
    gp: GaussianProcess
    low: float
    high: float
    smoothing: Float[Tensor, "dim"] | None = None
    on_arrival: bool = False

    @cached_property
    def smoothed(self) -> GaussianProcess:
        if self.smoothing is None:
            return self.gp
        space = self.encoding.space
        return self.gp.smoothed(self.smoothing[embedded_dims(space.size, space.angles)])

    def __call__(self, states: States, actions: Controls) -> Numbers:
        mean = self.smoothed.mean(self.encoding(states, actions))[:, 0]
        return mean.clamp(max=self.high, min=self.low)

    def deviation(self, states: States, actions: Controls) -> Numbers:
        """The posterior's standard deviation."""
        return self.gp.predict(self.encoding(states, actions))[1][:, 0].sqrt()

    def expansion(self) -> Expansion:
        return Expansion.of_mean(self.gp)

    def errors(self, data: Transitions) -> Numbers:
        """On stretches that are left out, in the rewards' standard deviation."""
        states = data.next_states if self.on_arrival else data.states
        rows = self.gp.standardised(self.encoding(states, data.actions), data.rewards[:, None])
        return left_out(self.gp, *rows)[1][0]

    def is_rough(self, data: Transitions) -> bool:
        """Whether its slopes say little: it is constant, or it cannot follow the rewards."""
        return not self.gp.target_scale.any() or bool(self.errors(data).square().mean() > ROUGH**2)

    def of_states(self, data: Transitions) -> Numbers:
        """The rewards seen, less what the actions added, where the GP can tell that.

        If the actions made nearly all the difference, they are all alike.
        """
        states = data.next_states if self.on_arrival else data.states
        whole, best = self(states, data.actions), data.actions[data.rewards.argmax()]
        bare = self(states, best.expand_as(data.actions))
        added = whole - bare
        if not added.std(correction=0) > CLEAR * (data.rewards - whole).std(correction=0):
            return data.rewards
        return bare * (bare.max() - bare.min() > NEGLIGIBLE * (added.max() - added.min()))

    def is_flat(self, states: States, actions: Controls) -> bool:
        """Whether, over these rows, the state matters far less than the action or not at all."""
        states, actions = (
            part[spread_out(len(part), 500, part.device)] for part in (states, actions)
        )
        by_state = self(states, actions[:1].expand_as(actions))
        by_action = self(states[:1].expand_as(states), actions)
        return not varying(by_state[:, None]) or bool(by_state.std() < 0.05 * by_action.std())


def fit_reward(
    encoding: Encoding,
    states: States,
    actions: Controls,
    rewards: Numbers,
    most_rows: int,
    previous: object = None,
    least_noise: float = LEAST_NOISE,
    **options: Any,
) -> LearnedReward:
    """The trend is quadratic, as most costs in control are."""
    inputs = encoding(states, actions)
    gp = fit_gp(
        inputs,
        rewards[:, None],
        encoding.scale(inputs),
        degree=2,
        least_noise=least_noise,
        most_rows=most_rows,
        previous=previous.gp if isinstance(previous, LearnedReward) else None,
        **options,
    )
    worst, best = float(rewards.min()), float(rewards.max())
    spread = best - worst
    return LearnedReward(encoding, gp, worst - LEGROOM * spread, best + HEADROOM * spread)


def fit_fine_reward(
    encoding: Encoding, data: Transitions, most_rows: int, previous: object, **options: Any
) -> LearnedReward:
    """Of the state that a step leaves or of the one it arrives in, whichever predicts better.

    Environments pay for either, and in terms of the other the reward takes in the dynamics too.
    """
    sides = [False, True]
    if isinstance(previous, LearnedReward) and not options.get("restart"):
        sides = [previous.on_arrival]

    def fitted(on_arrival: bool) -> LearnedReward:
        rows = data.next_states if on_arrival else data.states, data.actions, data.rewards
        reward = fit_reward(
            encoding, *rows, most_rows, previous, FINE_NOISE, all_rows=True, **options
        )
        return replace(reward, on_arrival=on_arrival)

    rewards = [fitted(side) for side in sides]
    return (
        min(rewards, key=lambda reward: float(reward.errors(data).abs().mean()))
        if len(rewards) > 1
        else rewards[0]
    )
