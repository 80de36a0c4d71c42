"""Which figures a run gets."""

from collections.abc import Iterator
from pathlib import Path

import torch
from matplotlib.figure import Figure

from torchkrl.envs import ParkOnHill
from torchkrl.learners import GPMPC, Identification
from torchkrl.learners.gp import GPLearner
from torchkrl.learners.model_learner import ModelLearner
from torchkrl.planners.value.planner import ValuePlanner
from torchkrl.plots import gp
from torchkrl.plots.canvas import save
from torchkrl.plots.controller import controller_report, looking_ahead, sensitivity
from torchkrl.plots.curves import best_measure, curve
from torchkrl.plots.hill import car_path
from torchkrl.plots.maps import value_and_policy
from torchkrl.plots.report import model_report
from torchkrl.plots.trial import trial
from torchkrl.report.clock import Clock
from torchkrl.report.run import timing
from torchkrl.training.run import Run


def figures(run: Run) -> Iterator[tuple[str, Figure]]:
    learner, clock = run.learner, Clock.of(timing(run))
    if isinstance(learner, ModelLearner) and learner.learned(0):
        errors = learner.free_runs[0], getattr(learner, "errors", None)
        if any(errors):
            yield "model_report", model_report(run.model(0), *errors, clock)
    if isinstance(learner, GPMPC) and (predicted := learner.predicted):
        spaces = learner.task.observations, learner.task.actions
        yield "controller_report", controller_report(predicted, *spaces, clock)
        if predicted.frequencies is not None:
            yield "sensitivity", sensitivity(predicted, clock)
        if predicted.profile is not None:
            yield "looking_ahead", looking_ahead(predicted, *spaces, clock)
    if run.metrics.reports and not (isinstance(learner, Identification) or learner.task.tracking):
        if measure := best_measure(run):
            yield "learning_curve", curve(run, measure)
        yield "features", curve(run, "features")
    if (chart := learner.chart(0)) is None:
        return
    yield "value_and_policy", value_and_policy(learner, chart)
    if isinstance(run.env, ParkOnHill):
        yield "hill", car_path(run.env, learner)
    if isinstance(learner, GPLearner) and (agent := learner.agents[0]):
        if chart.space.size == 2 and isinstance(planner := agent.planner, ValuePlanner):
            yield "value_by_iteration", gp.value_by_iteration(planner, learner.task.degrees)
            yield "transitions", gp.transition_diagram(planner, learner.task.degrees)
            if learner.task.model is not None:
                yield "return_distribution", gp.return_distribution(planner, chart)
        if isinstance(learner, GPMPC):
            yield "trial", trial(learner, clock)


@torch.no_grad()
def draw_run(run: Run, folder: Path) -> dict[str, bytes]:
    """Returns the PNG files that it wrote, by name."""
    return {name: save(figure, folder / f"{name}.png") for name, figure in figures(run)}
