"""Dynamics learned as one GP for each coordinate's change."""

from dataclasses import replace
from functools import cached_property

from jaxtyping import Bool, Float
from torch import Tensor

from torchkrl.dynamics import Controls, Dynamics, Prediction, States
from torchkrl.envs import Transitions
from torchkrl.gp.regression import GaussianProcess, solve_each
from torchkrl.gp.training import fit_gp
from torchkrl.models.encoding import Encoding
from torchkrl.models.gp_law import GPLaw
from torchkrl.models.learned import Changes
from torchkrl.models.memory.lags import Lags
from torchkrl.records import record
from torchkrl.spaces import Actions, Space, varying, wrap_axes

# A jolt's error is this share of a typical step, and this many median errors. If over `MOST_JOLTS`
# of the steps are jolts, it is the model that is wrong.
JOLT, JOLT_ERRORS, MOST_JOLTS = 0.5, 8.0, 0.15
# The fit that finds them is too stiff to bend to them, and is repeated without those found.
SMOOTH_LENGTH, SMOOTH_NOISE, TRIMMINGS = 2.5, 0.01, 3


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


def without_jolts(known: GPDynamics, data: Transitions) -> Transitions:
    """Without the few steps that a smooth copy of the model cannot follow.

    Those are contacts or false readings, and a fit through them is spoiled everywhere.
    """
    gp, encoding = known.gp, known.encoding
    lengths, noise = gp.prior.lengths.clamp(min=SMOOTH_LENGTH), 0 * gp.prior.noise + SMOOTH_NOISE
    smooth = replace(gp, prior=replace(gp.prior, lengths=lengths, noise=noise, sensor=None))
    inputs = (encoding(data.states, data.actions) - gp.input_mean) / gp.input_scale
    changes = wrap_axes(data.next_states - data.states, encoding.space.angles)
    targets = (changes - gp.target_mean) / changes.std(0).where(varying(changes), 1.0)
    features, kept = smooth.features(inputs)[0], data.valid
    for _ in range(TRIMMINGS):
        gram = features[..., kept] @ features[..., kept].mT
        gram.diagonal(dim1=1, dim2=2).add_(SMOOTH_NOISE)
        weights = solve_each(gram, features[..., kept] @ targets[kept].T[..., None])
        errors = ((features.mT @ weights)[..., 0].T - targets).abs()
        kept = (errors <= (JOLT_ERRORS * errors.median(0).values).clamp(min=JOLT)).all(1)
    return data.rows(kept) if (~kept).sum() <= MOST_JOLTS * len(kept) else data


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
