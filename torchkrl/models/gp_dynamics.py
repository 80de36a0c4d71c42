"""Dynamics learned as one GP for each coordinate's change."""

from jaxtyping import Bool
from torch import Tensor

from torchkrl.dynamics import Controls, Dynamics, Prediction, States
from torchkrl.envs import Transitions
from torchkrl.gp.regression import GaussianProcess
from torchkrl.gp.training import fit_gp
from torchkrl.models.encoding import Encoding
from torchkrl.records import record
from torchkrl.spaces import Actions, Space, wrap_axes


@record("gp_dynamics")
class GPDynamics(Dynamics):
    """s' = s + f(encoding(s, a)) + noise, where f has the posterior `gp`."""

    encoding: Encoding
    gp: GaussianProcess

    def spaces(self) -> tuple[Space, Actions]:
        return self.encoding.space, self.encoding.actions

    def move(self, states: States, actions: Controls) -> States:
        change = self.gp.mean(self.encoding(states, actions))
        return wrap_axes(states + change, self.encoding.space.angles)

    def predict(self, states: States, actions: Controls, epistemic: bool = True) -> Prediction:
        if not epistemic:
            certain = super().predict(states, actions)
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
    )
    return GPDynamics(encoding, gp)
