"""What every learned model offers: its value, Jacobians, variance and draws."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchkrl.dynamics import Controls, Dynamics, Prediction, States
from torchkrl.gp.regression import Normals
from torchkrl.models.encoding import Encoding
from torchkrl.models.memory.lags import Lags
from torchkrl.spaces import Actions, Space
from torchkrl.streams import Streams

Changes = Float[Tensor, "point reading"]
Slopes = Float[Tensor, "point reading uncertain"]

# A posterior with more dimensions is sampled so many times.
MOST_AXES = 64


class LearnedDynamics(Dynamics):
    """y' = y + f(state, action) + process noise, where the sensors add their own noise to y.

    The state begins with the readings y. A model with no memory is the case in which that is all.
    Behind an actuator curve, the model's actions are the `effects` of the plant's.

    Attributes:
        encoding: of the readings and the actions.
        lags: the layout of the state, which is for `models/` alone.
        process: the variance of the first noise, and `sensor` that of the second.
        drift, persistence: of a load that wandered in the data, as in `Noise`.
        typical_change: the standard deviation of a step in the data.
        typical_actions: the mean effects in the data, encoded.
    """

    encoding: Encoding
    lags: Lags
    process: Float[Tensor, "reading"]
    sensor: Float[Tensor, "reading"]
    drift: Float[Tensor, "reading"] | float = 0.0
    persistence: Float[Tensor, "reading"] | float = 0.0
    typical_change: Float[Tensor, "reading"]
    typical_actions: Float[Tensor, "action"]

    @abstractmethod
    def change(self, states: States, actions: Controls) -> Changes:
        """The posterior mean of f."""

    @abstractmethod
    def change_and_slopes(self, states: States, actions: Controls) -> tuple[Changes, Slopes]:
        """With its Jacobian by the part of the state that a filter estimates."""

    @abstractmethod
    def variance(self, states: States, actions: Controls) -> Changes:
        """The posterior variance of f."""

    @property
    def draw_size(self) -> int:
        """How many standard normals make one draw of f from the posterior."""
        return 0

    def drawn(self, normals: Normals) -> Self:
        """A model in which row i of a batch follows draw i. Zeros give the mean."""
        return self

    def normals(self, draws: int, purpose: str = "posterior") -> Normals:
        """For the mean and then for so many draws, which a purpose fixes."""
        streams = Streams.seeded(0, 1, self.sensor.device)
        drawn = streams.normal(purpose, 0, draws * bool(self.draw_size), self.draw_size)[0]
        return torch.nn.functional.pad(drawn, (0, 0, 1, 0))

    def axes(self) -> Normals:
        """Directions in the posterior, whose effects have squares that add up to a variance."""
        if self.draw_size > MOST_AXES:
            return self.normals(MOST_AXES)[1:] / MOST_AXES**0.5
        return self.sensor.new_ones(self.draw_size).diag()

    def deviations(
        self, states: States, actions: Controls, normals: Normals
    ) -> Float[Tensor, "point reading draw"]:
        """Of f from its mean, in each draw."""
        return states.new_zeros(len(states), self.readings, len(normals))

    @property
    def centres(self) -> int:
        """The size of its kernel expansion."""
        return 0

    def is_compilable(self) -> bool:
        """Whether compiled code and exports can stand in for its methods."""
        return False

    def stand_in(self) -> "LearnedDynamics":
        """Itself or else a compilable likeness, for searches that need many runs."""
        return self

    def spaces(self) -> tuple[Space, Actions]:
        return self.lags.space, self.encoding.actions

    @cached_property
    def bounds(self) -> tuple[Float[Tensor, "reading"], Float[Tensor, "reading"]]:
        """Of the readings. Angles have none."""
        space = self.encoding.space
        low, high = space.bounds(self.sensor.device)
        low[list(space.angles)], high[list(space.angles)] = -torch.inf, torch.inf
        return low, high

    def after(self, states: States, actions: Controls, change: Changes) -> States:
        """The next states. At a bound, the change that is remembered is the one that happened."""
        change = change.clamp(*(end - states[..., : self.readings] for end in self.bounds))
        return self.wrapped(self.lags.shifted(states, actions, change))

    def on_states(self, change: Changes) -> States:
        """What so much more change of the readings adds to the next states."""
        sizes = self.lags.space.size, self.lags.actions
        states, actions = (change.new_zeros(len(change), size) for size in sizes)
        return self.lags.shifted(states, actions, change)

    def move(self, states: States, actions: Controls) -> States:
        return self.after(states, actions, self.change(states, actions))

    def predict(self, states: States, actions: Controls, epistemic: bool = True) -> Prediction:
        certain = super().predict(states, actions)
        unknown = self.variance(states, actions) if epistemic else 0 * states[:, : self.readings]
        certain.variance[:, : self.readings] = unknown + self.process
        share = (unknown / (self.typical_change.square() + 1e-30)).mean(1)
        return certain._replace(epistemic=share)

    @property
    def start_variance(self) -> Float[Tensor, "uncertain"]:
        """Of what a filter estimates, when only one row of readings is known."""
        return self.sensor

    @property
    def readings(self) -> int:
        return self.encoding.space.size

    @property
    def loaded(self) -> Bool[Tensor, "reading"]:
        """Where a load, and not white noise, made most of the slow errors in the data."""
        return self.process * (1 - self.persistence) ** 2 < self.drift

    @property
    def remembers(self) -> bool:
        return self.lags.remembers

    @property
    def needs_filter(self) -> bool:
        """Whether the state is more than the readings."""
        return self.lags.space.size > self.readings

    @property
    def hides_state(self) -> bool:
        """Whether the readings show only part of the state, or show it with noise."""
        return self.needs_filter or bool(self.sensor.any())

    @property
    def has_curve(self) -> bool:
        return self.lags.curve is not None

    @property
    def order(self) -> int:
        """How many past changes of the readings it remembers."""
        return self.lags.order

    @property
    def past_inputs(self) -> int:
        """How many past steps of the inputs it remembers."""
        return self.lags.past

    @property
    def dead_times(self) -> Sequence[int]:
        """In steps, from each action and then each disturbance to the first reading it moves."""
        return self.lags.dead_times

    @property
    def longest_dead_time(self) -> int:
        """Of any input to any reading."""
        return max(map(max, self.lags.pair_dead_times))

    @property
    def input_names(self) -> list[str]:
        return self.lags.input_names

    def memory(self) -> dict[str, Any]:
        """For the summary."""
        return self.lags.described()

    def wrapped(self, states: States) -> States:
        """With the readings' angles within half a turn."""
        return self.lags.wrapped(states)

    def seen(self, states: States) -> States:
        """The readings and the disturbances."""
        return self.lags.seen(states)

    def at_rest(self, seen: States, actions: Controls | None = None) -> States:
        """The states after these, and these or the typical effects, have long been the same."""
        typical = self.typical_actions.expand(seen.shape[0], -1)
        return self.lags.at_rest(seen, typical if actions is None else actions)

    def effects(self, actions: Controls) -> Controls:
        """The plant's actions, through any actuator curve."""
        return self.lags.effects(actions)

    def actions_for(self, effects: Controls) -> Controls:
        """The plant's actions that have these effects."""
        return self.lags.actions_for(effects)
