"""Figures of a GP learner: its values and its plan."""

import math

import numpy as np
from matplotlib.figure import Figure

from torchkrl.effort import effort
from torchkrl.learners.base import Chart
from torchkrl.planners.value.planner import ValuePlanner
from torchkrl.plots.canvas import array, panels
from torchkrl.plots.maps import sample, show
from torchkrl.spaces import wrap_axes

MOST_ITERATIONS_SHOWN, MOST_ARROWS = 6, 450


def value_by_iteration(planner: ValuePlanner, degrees: bool = False) -> Figure:
    """At the support points of a two-dimensional task."""
    support, history = planner.support, array(planner.solution.history)
    shown = sorted({*range(min(len(history), MOST_ITERATIONS_SHOWN - 1)), len(history) - 1})
    figure, axes = panels(3, math.ceil(len(shown) / 3), sharex=True, sharey=True)
    x, y = array(support.points * support.box.scales(degrees, support.points.device)).T
    levels = np.linspace(history[shown].min(), history[shown].max() + 1e-9, 30)
    for panel, iteration in zip(axes, shown, strict=False):
        drawn = panel.tricontourf(x, y, history[iteration], levels)
        title = f"after iteration {iteration}" if iteration else "at the start"
        panel.set(title=title, xlabel=support.box.names[0], ylabel=support.box.names[1])
    for panel in axes[len(shown) :]:
        panel.set_axis_off()
    figure.colorbar(drawn, ax=axes, label="value", format="%.3g")
    return figure


def transition_diagram(planner: ValuePlanner, degrees: bool = False) -> Figure:
    support = planner.support
    points = support.points[:: math.ceil(len(support) / MOST_ARROWS)]
    actions = planner.greedy(points)
    steps = wrap_axes(planner.mdp.dynamics.move(points, actions) - points, support.box.angles)
    survival = array(planner.mdp(points, actions).survival)
    figure, (axes,) = panels()
    figure.set_size_inches(7, 5.5)
    scales = support.box.scales(degrees, points.device)
    (x, y), (dx, dy), on = array(points * scales).T, array(steps * scales).T, survival >= 0.5
    style = {"angles": "xy", "scale_units": "xy", "scale": 1, "width": 0.0025, "cmap": "coolwarm"}
    arrows = axes.quiver(x[on], y[on], dx[on], dy[on], array(actions)[on, 0], **style)
    figure.colorbar(arrows, label=planner.mdp.dynamics.spaces()[1].names[0])
    if not on.all():
        axes.plot(x[~on], y[~on], "kx", ms=3, label="the episode likely ends")
        figure.legend(loc="outside lower center")
    names = support.box.names
    axes.set(title="the model's mean step under the policy", xlabel=names[0], ylabel=names[1])
    return figure


def return_distribution(planner: ValuePlanner, chart: Chart) -> Figure:
    fine = chart._replace(most_pixels=effort().map_pixels)
    moments = sample(fine, lambda row: planner.return_moments(row[0])[None])
    figure, (mean, deviation) = panels(2)
    show(mean, chart, moments[..., 0], "mean")
    show(deviation, chart, moments[..., 1].sqrt(), "standard deviation", cmap="magma")
    figure.suptitle("the discounted return, as the model predicts it")
    return figure
