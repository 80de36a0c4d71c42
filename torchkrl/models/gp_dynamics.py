"""Dynamics learned as one GP for each coordinate's change."""

from functools import cached_property

from jaxtyping import Bool, Float
from torch import Tensor

from torchkrl.dynamics import Controls, Dynamics, Prediction, States
from torchkrl.envs import Transitions
from torchkrl.gp.regression import GaussianProcess
from torchkrl.gp.training import fit_gp
from torchkrl.models.encoding import Encoding
from torchkrl.models.gp_law import GPLaw
from torchkrl.models.learned import Changes
from torchkrl.models.memory.lags import Lags
from torchkrl.records import record
from torchkrl.spaces import Actions, Space, wrap_axes


@record("gp_dynamics")
class GPDynamics(GPLaw):
    """s' = s + f(encoding(s, a)) + noise, where f is an exact GP of single steps."""

    encoding: Encoding
    gp: GaussianProcess

    @cached_property
    def lags(self) -> Lags:  # type: ignore[override]
        return Lags.none(self.encoding)

    @cached_property
    def process(self) -> Float[Tensor, "reading"]:  # type: ignore[override]
        return self.gp.process_noise

    @cached_property
    def sensor(self) -> Float[Tensor, "reading"]:  # type: ignore[override]
        return self.gp.sensor_noise

    def spaces(self) -> tuple[Space, Actions]:
        return self.encoding.space, self.encoding.actions

    def change(self, states: States, actions: Controls) -> Changes:
        return self.gp.mean(self.encoding(states, actions))

    def move(self, states: States, actions: Controls) -> States:
        """Past the bounds too, where an objective may find that the episode has ended."""
        return wrap_axes(states + self.change(states, actions), self.encoding.space.angles)

    def predict(self, states: States, actions: Controls, epistemic: bool = True) -> Prediction:
        if not epistemic:
            certain = Dynamics.predict(self, states, actions)
            return certain._replace(variance=certain.variance + self.gp.process_noise)
        change, variance = self.gp.predict(self.encoding(states, actions))
        share = (variance / (self.gp.target_scale.square() + 1e-30)).mean(1)
        mean = wrap_axes(states + change, self.encoding.space.angles)
        return Prediction(mean, variance + self.gp.process_noise, share)


def unless_rare(rows: Bool[Tensor, "row"]) -> Bool[Tensor, "row"]:
    """These rows, or all rows if the exceptions are the rule."""
    return rows | (rows.sum() < len(rows) / 2)


def smooth_steps(space: Space, data: Transitions) -> Transitions:
    """A terminal step and a step into a limit may each break the smooth law of the others."""
    low, high = space.bounds(data.states.device)
    limited = ((data.next_states == low) | (data.next_states == high)).any(1)
    return data.rows(unless_rare(~data.terminated & ~limited))


def fit_dynamics(
    encoding: Encoding,
    data: Transitions,
    most_rows: int,
    logged: bool = False,
    previous: GPDynamics | None = None,
    **options: bool,
) -> GPDynamics:
    """From transitions between states, starting at the hyperparameters of `previous`."""
    steps = smooth_steps(encoding.space, data)
    gp = fit_gp(
        encoding(steps.states, steps.actions),
        wrap_axes(steps.next_states - steps.states, encoding.space.angles),
        encoding.scale(encoding(data.states, data.actions)),
        most_rows=most_rows,
        previous=previous.gp if previous else None,
        logged=logged,
        continues=steps.continues,
        **options,
    )
    return GPDynamics(encoding, gp)
