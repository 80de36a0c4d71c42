"""A run's metrics against its experience."""

import numpy as np
from matplotlib.figure import Figure

from torchkrl.plots.canvas import array, panels
from torchkrl.training.run import Run

# Measures of progress, the most telling first.
MEASURES = ("score", "eval_return", "train_return")
LABELS = {
    "score": "score (0 random, 1 optimal)",
    "eval_return": "evaluation return",
    "train_return": "return while training",
    "features": "features",
}


def best_measure(run: Run) -> str | None:
    """The most telling measure of progress that this run recorded."""
    for name in MEASURES:
        if name in run.metrics.columns and not run.metrics.column(name).isnan().all():
            return name
    return None


def curve(run: Run, name: str) -> Figure:
    """The mean over replicas, with their spread."""
    unit = f"{run.source.spent()[2]}s"
    values = array(run.metrics.column(name))
    known = ~np.isnan(values).all(1)
    values, experience = values[known], array(run.metrics.column(unit)).mean(1)[known]
    figure, (axes,) = panels()
    axes.plot(experience, np.nanmean(values, 1), marker=".", label="mean")
    if values.shape[1] > 1:
        for share, alpha, label in ((10, 0.3, "10% to 90%"), (0, 0.12, "all")):
            low, high = np.nanpercentile(values, [share, 100 - share], axis=1)
            axes.fill_between(experience, low, high, color="C0", alpha=alpha, lw=0, label=label)
        axes.legend(title=f"{values.shape[1]} replicas", loc="lower right")
    task = run.env.settings().get("id") or run.env.name
    axes.set(xlabel=unit, ylabel=LABELS[name], title=f"{run.learner.name} on {task}")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    return figure
