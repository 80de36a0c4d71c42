"""Free runs: a model is given some rows of readings, and after them the inputs alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from torchkrl.dynamics import States, rollout
from torchkrl.effort import effort
from torchkrl.gp.regression import Normals, Weights
from torchkrl.gp.subsets import spread_out
from torchkrl.models.gp_law import GPLaw
from torchkrl.models.kalman import Belief, KalmanFilter, Walk
from torchkrl.models.learned import LearnedDynamics
from torchkrl.models.memory.series import Series

Paths = Float[Tensor, "run step reading"]

# More runs change no figure.
MOST_RUNS = 60
# A run that has diverged is held at this many typical steps, so that it stays a number.
FARTHEST = 1e6
# A step response is to this share of the action's range.
STEP_SHARE = 0.25


def warmed_up(kalman: KalmanFilter, states: States, readings: Paths, inputs: Paths) -> Belief:
    """The belief at the last of these rows of readings. `states` are those of the first."""
    actions = kalman.model.lags.actions
    belief = kalman.start(states, inputs[:, 0, :actions])
    for time in range(1, readings.shape[1]):
        seen = torch.cat([readings[:, time], inputs[:, time, actions:]], 1)
        belief = kalman.correct(kalman.predict(belief, inputs[:, time - 1, :actions]), seen)
    return belief


def run_freely(
    kalman: KalmanFilter, belief: Belief, inputs: Paths, spread: bool = False
) -> tuple[Paths, Paths]:
    """The readings after each row of inputs and, with `spread`, their variance before widening."""
    kalman, model, lags = replace(kalman, epistemic=spread), kalman.model, kalman.model.lags
    start = torch.cat([belief.states.flatten(), inputs.flatten()]).nan_to_num(0, 0, 0)
    far = FARTHEST * float(model.typical_change.max()) + float(start.abs().max())
    whole, size = spread or bool(kalman.walks), lags.space.size

    def move(rows: Tensor, row: Tensor) -> Tensor:
        states, actions = rows[:, :size].clamp(-far, far), row[:, : lags.actions]
        states[:, lags.uncertain : lags.uncertain + len(lags.disturbances)] = row[:, lags.actions :]
        if not whole:
            return model.after(states, actions, model.change(states, actions))
        return kalman.predict(kalman.unflattened(rows)._replace(states=states), actions).flattened()

    starts = belief.flattened() if whole else belief.states
    rows = rollout(move, lambda _, time: inputs[:, time], starts, inputs.shape[1]).states[1:]
    mean = rows[..., : lags.readings].transpose(0, 1).nan_to_num(far, far, -far)
    if not spread:
        return mean, 0 * mean
    variance = kalman.variance(kalman.unflattened(rows.flatten(0, 1))).unflatten(0, rows.shape[:2])
    return mean, variance.transpose(0, 1).nan_to_num(far**2, far**2, far**2).clamp(0, far**2)


def stepped_effects(model: LearnedDynamics) -> Float[Tensor, "up_and_down=2 stepped action"]:
    """The typical effects, after a step of each action in turn."""
    encoding, typical = model.encoding, model.typical_actions
    unit = 0 * typical, 0 * typical + 1
    low, high = unit if encoding.one_hot else encoding.actions.bounds(typical.device)
    moves = (STEP_SHARE * (high - low)).diag()
    return model.effects(model.actions_for(typical) + torch.stack([moves, -moves]))


def drawn_step_responses(
    model: LearnedDynamics, seen: Float[Tensor, "observed"], steps: int, normals: Normals
) -> Float[Tensor, "draw up_and_down=2 action step reading"]:
    """What a step of each action adds to a run from rest at `seen`. An angle's does not wrap."""
    actions = torch.cat([model.typical_actions[None], *stepped_effects(model)])
    if normals.any():
        model = model.drawn(normals.repeat_interleave(len(actions), 0))
    actions, kalman = actions.repeat(len(normals), 1), KalmanFilter(model)
    seen = seen.expand(len(actions), -1)
    inputs = torch.cat([actions, seen[:, model.readings :]], 1)[:, None].expand(-1, steps, -1)
    runs = run_freely(kalman, kalman.start(model.at_rest(seen), actions), inputs)[0]
    runs = runs.unflatten(0, (len(normals), -1))
    added = runs[:, 1:] - runs[:, :1]
    changes = added.diff(dim=2, prepend=0 * added[:, :, :1])
    return (added + (model.wrapped(changes) - changes).cumsum(2)).unflatten(1, (2, -1))


def step_responses(
    model: LearnedDynamics, seen: Float[Tensor, "observed"], steps: int
) -> Float[Tensor, "up_and_down=2 action step reading"]:
    """Those of the posterior mean."""
    return drawn_step_responses(model, seen, steps, model.normals(0))[0]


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
        index = torch.arange(total, device=device)
        warm_up = min(effort().warm_up_rows, series.typical_length // 4)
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
        self,
        model: LearnedDynamics,
        by_fold: Weights | None = None,
        spread: bool = False,
        walks: Sequence[Walk] = (),
    ) -> tuple[Paths, Paths]:
        """Of the model with each run's own fold left out, and their variance before widening."""
        if by_fold is not None:
            assert isinstance(model, GPLaw)
            model = model.varied(by_fold[self.fold])
        series, lags, kalman = self.series, model.lags, KalmanFilter(model, walks)
        before = self.starts[:, None] + torch.arange(-self.warm_up, 1, device=self.starts.device)
        states, inputs = lags.along(series)[0][before[:, 0]], lags.effects(series.inputs)
        states[:, lags.readings : lags.measured] = 0
        belief = warmed_up(kalman, states, series.readings[before], inputs[before])
        mean, variance = run_freely(kalman, belief, inputs[self.rows - 1], spread)
        return model.wrapped(mean - self.measured), variance

    def shortened(self, steps: int) -> "Runs":
        return self._replace(rows=self.rows[:, :steps], counted=self.counted[:, :steps])

    def rmse(self, errors: Paths, steps: int | None = None) -> Float[Tensor, "reading"]:
        return errors[:, :steps][self.counted[:, :steps]].square().mean(0).sqrt()
