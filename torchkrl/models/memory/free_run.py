"""Free runs: a model is given some rows of readings, and after them the inputs alone."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from torchkrl.effort import effort
from torchkrl.gp.subsets import spread_out
from torchkrl.models.memory.kalman import Belief, KalmanFilter
from torchkrl.models.memory.narx import Narx, Weights
from torchkrl.models.memory.series import Series
from torchkrl.spaces import wrap_axes

Paths = Float[Tensor, "run step reading"]

# More runs change no figure.
MOST_RUNS = 60
# A run that has diverged is held at this many standard deviations, so that it stays a number.
FARTHEST = 1e6
# A step response is to this share of the action's range.
STEP_SHARE = 0.25


def warmed_up(
    model: Narx, states: Tensor, readings: Paths, inputs: Paths, weights: Weights | None = None
) -> Belief:
    """The belief at the last of these rows of readings. `states` are those of the first."""
    kalman, actions = KalmanFilter(model), inputs.shape[2] - len(model.lags.disturbances)
    belief = kalman.start(states)
    for time in range(1, readings.shape[1]):
        belief = kalman.predict(belief, inputs[:, time - 1, :actions], weights)
        belief = kalman.correct(
            belief, torch.cat([readings[:, time], inputs[:, time, actions:]], 1)
        )
    return belief


def run_freely(
    model: Narx, belief: Belief, inputs: Paths, weights: Weights | None = None, spread: bool = False
) -> tuple[Paths, Paths]:
    """The readings after each row of inputs and, with `spread`, their variance before widening."""
    lags, kalman = model.lags, KalmanFilter(model, epistemic=True)
    size, measured = lags.readings, len(lags.disturbances)
    far = FARTHEST * float(model.gp.input_scale.max()) + float(model.gp.input_mean.abs().max())
    means, variances = [], []
    for row in inputs.unbind(1):
        states, actions = belief.states.clamp(-far, far), row[:, : row.shape[1] - measured]
        states[:, lags.uncertain : lags.uncertain + measured] = row[:, actions.shape[1] :]
        if spread:
            belief = kalman.predict(belief._replace(states=states), actions, weights)
            variances.append(belief.covariance.diagonal(0, 1, 2)[:, :size])
        else:
            change = model.gp.mean_with(lags.regressors(states, actions), weights)
            belief = belief._replace(states=model.after(states, actions, change))
        means.append(belief.states[:, :size])
    mean = torch.stack(means, 1).nan_to_num(far, far, -far)
    variance = torch.stack(variances, 1) if spread else 0 * mean
    return mean, variance.nan_to_num(far**2, far**2, far**2).clamp(0, far**2)


def stepped_effects(model: Narx) -> Float[Tensor, "up_and_down=2 stepped action"]:
    """The typical effects, after a step of each action in turn."""
    lags, typical = model.lags, model.typical_actions
    low, high = (
        (0 * typical, 0 * typical + 1)
        if lags.encoding.one_hot
        else lags.encoding.actions.bounds(typical.device)
    )
    moves = (STEP_SHARE * (high - low)).diag()
    return lags.effects(lags.causes(typical) + torch.stack([moves, -moves]))


def step_responses(
    model: Narx,
    seen: Float[Tensor, "observed"],
    steps: int,
    weights: Float[Tensor, "reading centre"] | None = None,
) -> Float[Tensor, "up_and_down=2 action step reading"]:
    """What a step of each action adds to a run from rest at `seen`. An angle's does not wrap."""
    lags, typical = model.lags, model.typical_actions
    actions = torch.cat([typical[None], *stepped_effects(model)])
    seen = seen.expand(len(actions), -1)
    belief = KalmanFilter(model).start(lags.at_rest(seen, typical.expand_as(actions)))
    inputs = torch.cat([actions, seen[:, lags.readings :]], 1)[:, None].expand(-1, steps, -1)
    each = None if weights is None else weights.expand(len(actions), -1, -1)
    runs = run_freely(model, belief, inputs, each)[0]
    added = runs[1:] - runs[0]
    changes = added.diff(dim=1, prepend=0 * added[:, :1])
    turns = wrap_axes(changes, lags.encoding.space.angles) - changes
    return (added + turns.cumsum(1)).unflatten(0, (2, -1))


class Runs(NamedTuple):
    """Free runs in a series, each within one stretch and one of `folds` blocks of time."""

    series: Series
    starts: Int[Tensor, "run"]
    fold: Int[Tensor, "run"]
    warm_up: int
    rows: Int[Tensor, "run step"]  # Those that are predicted.
    counted: Bool[Tensor, "run step"]
    spread: Float[Tensor, "reading"]  # The error of a constant.

    @classmethod
    def of(cls, series: Series, folds: int) -> "Runs":
        total, device = len(series.age), series.age.device
        index, warm_up = (
            torch.arange(total, device=device),
            min(effort().warm_up_rows, series.typical_length // 4),
        )
        blocks = index.tensor_split(folds)
        fold = torch.cat([torch.full_like(block, number) for number, block in enumerate(blocks)])
        left = series.left.minimum(torch.cat([block.flip(0) - block[:1] for block in blocks]))
        possible = index[(series.age >= warm_up) & (left > 0)]
        starts = possible[spread_out(len(possible), MOST_RUNS, device)]
        longest = int(left[starts].max()) if len(starts) else 0
        steps = index[1 : 1 + min(effort().longest_free_run, longest)]
        rows = (starts[:, None] + steps).clamp(max=total - 1)
        counted, spread = (
            steps <= left[starts, None],
            series.offsets(series).square().mean(0).sqrt(),
        )
        return cls(series, starts, fold[starts], warm_up, rows, counted, spread)

    @property
    def measured(self) -> Paths:
        return self.series.readings[self.rows]

    def errors(
        self, model: Narx, by_fold: Weights | None = None, spread: bool = False
    ) -> tuple[Paths, Paths]:
        """Of the model with each run's own fold left out, and their variance before widening."""
        series, weights = self.series, None if by_fold is None else by_fold[self.fold]
        before = self.starts[:, None] + torch.arange(-self.warm_up, 1, device=self.starts.device)
        states = model.lags.along(series)[0][before[:, 0]]
        states[:, model.lags.readings : model.lags.measured] = 0
        inputs = model.lags.effects(series.inputs)
        belief = warmed_up(model, states, series.readings[before], inputs[before], weights)
        mean, variance = run_freely(model, belief, inputs[self.rows - 1], weights, spread)
        return wrap_axes(mean - self.measured, model.lags.encoding.space.angles), variance

    def rmse(self, errors: Paths, steps: int | None = None) -> Float[Tensor, "reading"]:
        return errors[:, :steps][self.counted[:, :steps]].square().mean(0).sqrt()
