"""Which figures a run gets."""

from collections.abc import Iterator
from pathlib import Path

import torch
from matplotlib.figure import Figure

from torchkrl.plots.canvas import save
from torchkrl.plots.curves import best_measure, curve
from torchkrl.plots.maps import value_and_policy
from torchkrl.training.run import Run


def figures(run: Run) -> Iterator[tuple[str, Figure]]:
    if measure := best_measure(run):
        yield "learning_curve", curve(run, measure)
    yield "features", curve(run, "features")
    if chart := run.learner.chart(0):
        yield "value_and_policy", value_and_policy(run.learner, chart)


@torch.no_grad()
def draw_run(run: Run, folder: Path) -> None:
    for name, figure in figures(run):
        save(figure, folder / f"{name}.png")
