"""Functions of the state, drawn over its first two coordinates or along its only one."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from torchkrl.effort import effort
from torchkrl.learners.base import Chart, Learner
from torchkrl.plots.canvas import array, panels

# More marks would hide the map.
MOST_MARKS = 600


def in_degrees(chart: Chart) -> Chart:
    """The same chart with its angles in degrees. `observe` still gives what a controller takes."""
    scales = chart.space.scales(True, chart.centres.device)
    low, high = ((end * scales).tolist() for end in chart.space.bounds(scales.device))
    return Chart(
        replace(chart.space, low=low, high=high),
        chart.centres * scales,
        lambda points: chart.observe(points / scales),
        most_pixels=chart.most_pixels,
        data=None if chart.data is None else chart.data * scales,
        goal=chart.goal and (scales.new_tensor(chart.goal) * scales).tolist(),
    )


def sample(chart: Chart, function: Callable[[Tensor], Tensor]) -> Tensor:
    """`function` of the observations on an image's pixels, the other coordinates at mid-range."""
    flat = chart.space.size == 1
    pixels = min(effort().map_pixels, chart.most_pixels) * (4 if flat else 1)
    steps = torch.linspace(0, 1, pixels, dtype=torch.float64, device=chart.centres.device)
    unit = steps.new_full((1 if flat else pixels, pixels, chart.space.size), 0.5)
    unit[..., 0] = steps
    if not flat:
        unit[..., 1] = steps[:, None]
    rows = chart.observe(chart.space.spread(unit))
    return torch.cat([function(row[None]) for row in rows])


def show(axes: Any, chart: Chart, image: Tensor, title: str, **style: Any) -> None:
    space = chart.space
    axes.set(title=title, xlabel=space.names[0], xlim=(space.low[0], space.high[0]))
    axes.locator_params(axis="x", nbins=5)
    if space.size == 1:
        axes.plot(np.linspace(space.low[0], space.high[0], image.shape[1]), array(image[0]))
        return
    extent = space.low[0], space.high[0], space.low[1], space.high[1]
    drawn = axes.imshow(array(image), origin="lower", extent=extent, aspect="auto", **style)
    axes.figure.colorbar(drawn, ax=axes)
    axes.set(ylabel=space.names[1], ylim=extent[2:])


def _mark(axes: Any, chart: Chart) -> None:
    """The data or else the policy's centres, and the goal."""
    points, label = (chart.centres, "centres") if chart.data is None else (chart.data, "data")
    label = f"{len(points):,} centres" if chart.data is None else label
    marks = array(
        points[:: math.ceil(len(points) / MOST_MARKS) or 1] if chart.data is not None else points
    )
    x, y = [*(chart.goal or ()), math.nan, math.nan][:2]
    if chart.space.size == 1:
        edge = axes.get_xaxis_transform()
        axes.plot(marks[:, 0], 0 * marks[:, 0] + 0.02, "k|", alpha=0.4, transform=edge, label=label)
    else:
        size = 9 if len(marks) < 400 else 3
        axes.scatter(*marks.T[:2], s=size, c="black", ec="white", lw=size / 20, label=label)
    if math.isfinite(x + y):
        axes.plot(x, y, "*", ms=15, c="lime", mec="black", label="goal")
    elif math.isfinite(x) or math.isfinite(y):
        line, at = (axes.axvline, x) if math.isfinite(x) else (axes.axhline, y)
        line(at, c="green", ls="--", label="goal")


def value_and_policy(learner: Learner, chart: Chart) -> Figure:
    controller, chart = learner.controller(0), in_degrees(chart) if learner.task.degrees else chart
    names = learner.task.actions.names
    figure, axes = panels(1 + len(names))
    show(axes[0], chart, sample(chart, controller.value), "value")
    actions = sample(chart, controller)
    for index, name in enumerate(names):
        show(axes[1 + index], chart, actions[..., index], f"policy: {name}", cmap="coolwarm")
    for panel in axes:
        _mark(panel, chart)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    notes = ["replica 0"] * (learner.replicas > 1)
    notes += ["other coordinates at mid-range"] * (chart.space.size > 2)
    figure.suptitle(learner.name + f" ({'; '.join(notes)})" * bool(notes))
    return figure
