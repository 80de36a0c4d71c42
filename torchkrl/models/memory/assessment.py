"""How good a model's free runs are, beside a linear model's and a constant's."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.gp.crossvalidation import Z_95
from torchkrl.models.memory.doubt import UNDER_LOAD
from torchkrl.models.memory.free_run import Paths, Runs
from torchkrl.models.memory.held_out import SHORT_RUN
from torchkrl.models.memory.narx import Narx
from torchkrl.models.memory.selection import Chosen
from torchkrl.models.memory.series import Series
from torchkrl.models.response import radius
from torchkrl.records import record

# A model must get below this share of another's error to count as better, and above the second to
# count as worse.
BETTER, WORSE = 0.95, 1.4
# Below these shares of a constant's error, it does not matter whether a linear model is as good,
# or better.
SIZEABLE, NOTICEABLE = 0.4, 0.1
# A run has diverged at this many times a constant's error.
DIVERGED = 20.0
# Where the sensors' noise explains all errors, the intervals still keep this much of the rest.
LEAST_WIDENING = 0.01


@record("free_run_errors")
class FreeRunErrors:
    """Root mean squares on held-out runs of up to `steps`. Each has a row for the first few steps.

    Attributes:
        widening: the factor on a run's variance with which 95% intervals cover 95% of those runs.
        example: the measured readings, the simulated ones and their deviation, in some long runs.
        rows: the row of each step of the example.
        unsteady: whether the model integrates or is unstable, so that any error grows in a run.
        loaded: whether it has a load, which no run can know.
        within_row: the inputs that seem to act on the readings of their own row.
        scales: the user's units for each of these, which have their angles in radians.
    """

    names: Sequence[str]
    steps: int
    model: Float[Tensor, "whole_and_short=2 reading"]
    linear: Float[Tensor, "whole_and_short=2 reading"]
    constant: Float[Tensor, "whole_and_short=2 reading"]
    linear_remembers: bool
    diverged: float
    widening: Float[Tensor, "reading"]
    example: Float[Tensor, "kind=3 step reading"]
    rows: Tensor
    scales: Float[Tensor, "reading"] | float = 1.0
    unsteady: bool = False
    loaded: bool = False
    within_row: Sequence[str] = ()

    def summary(self) -> dict[str, object]:
        columns = {"rmse": self.model, "linear_rmse": self.linear, "constant_rmse": self.constant}
        return {"free_run_steps": self.steps} | {
            f"free_run_{key}": dict(zip(self.names, (rows[0] * self.scales).tolist(), strict=True))
            for key, rows in columns.items()
        }


def _tiling(runs: Runs) -> list[int]:
    """Runs that follow one another, longest first, without overlap."""
    lengths, chosen = runs.counted.sum(1).tolist(), list[int]()
    spans = [(start, start + n) for start, n in zip(runs.starts.tolist(), lengths, strict=True)]
    for run in sorted(range(len(spans)), key=lambda run: -lengths[run]):
        if all(spans[run][0] > spans[i][1] or spans[i][0] > spans[run][1] for i in chosen):
            chosen.append(run)
    return sorted(chosen[:5])


def widening_for(
    errors: Paths, variance: Paths, sensor: Tensor, runs: Runs
) -> Float[Tensor, "reading"]:
    """The factor on the runs' variance with which 95% intervals cover 95% of their errors."""
    needed = ((errors / Z_95).square() - sensor) / (variance + 1e-300)
    return needed[runs.counted].quantile(0.95, 0).clamp(min=LEAST_WIDENING)


def assess(chosen: Chosen, test: Series | None = None) -> FreeRunErrors:
    """On `test`, if it has runs, and else on the blocks that were left out in turn."""
    model, runs, best, linear, within_row = chosen
    training = runs.series
    errors, variance = runs.errors(best.model, best.by_fold, spread=True)
    widening = widening_for(errors, variance, best.model.sensor, runs)
    # The runs saw the same few swings of the load as the fit did.
    widening = widening.maximum(UNDER_LOAD**2 * model.loaded)
    if test is not None and (apart := Runs.of(test, 1, runs.rows.shape[1])).counted.any():
        runs, (errors, variance) = apart, apart.errors(model, spread=True)
        rival = runs.errors(linear.model)[0]
    else:
        rival = runs.errors(linear.model, linear.by_fold)[0]
    columns = errors, rival, runs.series.offsets(training)[runs.rows]
    rmse = [torch.stack([runs.rmse(each), runs.rmse(each, SHORT_RUN)]) for each in columns]
    far = (errors.abs() > DIVERGED * (rmse[2][0] + 1e-100)).any(2) & runs.counted
    shown = _tiling(runs)
    parts = runs.measured, runs.measured + errors, (widening * variance + model.sensor).sqrt()
    example = torch.stack([part[shown][runs.counted[shown]] for part in parts])
    return FreeRunErrors(
        list(model.lags.encoding.space.names),
        runs.rows.shape[1],
        rmse[0],
        rmse[1],
        rmse[2],
        linear.model.lags.remembers,
        float(far.any(1).double().mean()),
        widening,
        example,
        runs.rows[shown][runs.counted[shown]],
        unsteady=isinstance(model, Narx) and radius(model) > 1 - 1 / runs.rows.shape[1],
        loaded=bool(model.loaded.any()),
        within_row=[model.input_names[i] for i in within_row],
    )


def shortcomings(errors: FreeRunErrors, remembers: bool, simulates: bool) -> list[str]:
    """Warnings. Unless the model `simulates` for its user, feedback forgives its long runs."""
    simulates = simulates and not errors.unsteady
    counted = slice(0, 1 if simulates and not errors.loaded else 2)
    said = [
        f"{name!r} moves with the readings of its own row. Either it only answers them, as under a "
        "controller at one setpoint, or it acts within the row. In that case move its column up by "
        "a row or, for `torchkrl identify`, name it in env.feedthrough."
        for name in errors.within_row
    ]
    ours, linear, constant = (
        rows * errors.scales for rows in (errors.model, errors.linear, errors.constant)
    )
    if simulates and errors.diverged:
        said.append(
            f"{errors.diverged:.0%} of the held-out free runs diverge. Unless the plant is "
            "unstable itself, trust the model for a few steps only, and gather more varied data."
        )
    for dim, name in enumerate(errors.names):
        own, rival, mean = (rows[counted, dim] for rows in (ours, linear, constant))
        figures = f"({own[0]:.3g} against {rival[0]:.3g})"
        worse = ((own > WORSE * rival) & (own > NOTICEABLE * mean))[0] and (own > rival).all()
        if worse and errors.linear_remembers and not remembers:
            said.append(
                f"The readings hide part of the state: a linear model with memory simulates "
                f"{name!r} better than this one {figures}. Use learner=gp_mpc or `torchkrl "
                "identify`, with learner.memory=auto."
            )
        elif mean[0] > 0 and (own > BETTER * mean).all():
            said.append(
                f"In free runs the model predicts {name!r} no better than a constant does "
                f"({own[0]:.3g} against {mean[0]:.3g}). Check that all inputs are named, and that "
                "they vary enough."
            )
        elif not errors.loaded and (
            (worse and simulates) or ((own > BETTER * rival) & (own > SIZEABLE * mean)).all()
        ):
            said.append(
                f"In free runs the model predicts {name!r} no better than a linear one does "
                f"{figures}, and much is unexplained. Look for inputs that are not named, or "
                "gather more data."
            )
    return said
