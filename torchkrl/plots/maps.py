"""Functions of the state, drawn over its first two coordinates."""

from collections.abc import Callable
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from torchkrl.learners.base import Chart, Learner
from torchkrl.plots.canvas import array, panels

PIXELS = 61


def sample(chart: Chart, function: Callable[[Tensor], Tensor]) -> Tensor:
    """`function` of the observations on an image's pixels, the other coordinates at mid-range."""
    pixels = min(PIXELS, chart.most_pixels)
    steps = torch.linspace(0, 1, pixels, dtype=torch.float64, device=chart.centres.device)
    unit = steps.new_full((pixels, pixels, chart.space.size), 0.5)
    unit[..., 0], unit[..., 1:2] = steps, steps[:, None, None]
    rows = chart.observe(chart.space.spread(unit))
    return torch.cat([function(row[None]) for row in rows])


def show(axes: Any, chart: Chart, image: Tensor, title: str, **style: Any) -> None:
    space = chart.space
    flat = space.size == 1
    extent = (space.low[0], space.high[0], *((-1, 1) if flat else (space.low[1], space.high[1])))
    drawn = axes.imshow(array(image), origin="lower", extent=extent, aspect="auto", **style)
    axes.figure.colorbar(drawn, ax=axes)
    axes.set(title=title, xlabel=space.names[0], xlim=extent[:2], ylim=extent[2:])
    if flat:
        axes.set_yticks([])
    else:
        axes.set_ylabel(space.names[1])


def value_and_policy(learner: Learner, chart: Chart) -> Figure:
    controller = learner.controller(0)
    names = learner.task.actions.names
    figure, axes = panels(1 + len(names))
    show(axes[0], chart, sample(chart, controller.value), "value")
    actions = sample(chart, controller)
    for index, name in enumerate(names):
        show(axes[1 + index], chart, actions[..., index], f"policy: {name}", cmap="coolwarm")
    centres = array(torch.nn.functional.pad(chart.centres, (0, 1)))
    size = 9 if len(centres) < 400 else 2
    for panel in axes:
        panel.scatter(centres[:, 0], centres[:, 1], s=size, c="black", ec="white", lw=size / 20)
    notes = [f"dots: {len(centres)} centres"]
    if learner.replicas > 1:
        notes.append("replica 0")
    if chart.space.size > 2:
        notes.append("other coordinates at mid-range")
    figure.suptitle(f"{learner.name} ({'; '.join(notes)})")
    return figure
