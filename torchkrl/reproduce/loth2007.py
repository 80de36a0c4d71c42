"""Loth, Davy and Preux (2007), section V."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from torchkrl.envs.pendulum import OPTIMAL_RETURN, RANDOM_RETURN
from torchkrl.plots import maps
from torchkrl.plots.canvas import array, panels
from torchkrl.plots.sweep import compare, interval, pooled, read_result
from torchkrl.reproduce.claims import Claim
from torchkrl.reproduce.readings import READINGS
from torchkrl.training.run import Run

# The longest first, so that the workers finish together.
LABELS = {
    "long_td": "kernel TD(0.5)",
    "long_residual": "residual-gradient TD",
    "grid_symmetric": "15 x 15 grid, symmetric",
    "grid": "15 x 15 grid",
    "alpha_1": "kernel TD, alpha 1",
    "multi": "kernel TD, widths 0.15, 0.17, 0.2",
    "base": "kernel TD, alpha 0.77, width 0.15",
    "alpha_0625": "kernel TD, alpha 0.625",
    "symmetric": "kernel TD, symmetric",
    "residual": "residual-gradient TD",
}
FIGURES = {
    "1_alpha": ["alpha_1", "base", "alpha_0625"],
    "2_kernels": ["base", "multi"],
    "3_symmetry": ["base", "symmetric"],
    "4_grid": ["grid", "grid_symmetric", "base", "symmetric"],
    "5_feature_growth": ["long_td", "long_residual"],
}
BEST = "incremental_best"
OVERVIEW = {BEST: BEST, "grid": "tuned grid", "base": "the paper's kernel TD"}

EARLY, LATE, FEATURES = "mean score up to episode 50", "final score", "features"
GROWTH, RATIO = "final features over those halfway", "ratio of features"
NEGLIGIBLE = {EARLY: 0.01, LATE: 0.01, FEATURES: 1.0, GROWTH: 0.05, RATIO: 0.05}
# Of the short and the long experiments, in the usual reading and in the others.
REPLICAS, OTHER_REPLICAS = (200, 40), (100, 16)
# These two start so alike that they get a run of their own. An interval whose half width is below
# half the negligible margin always settles a claim, and that takes this many replicas.
CLOSE, CLOSE_REPLICAS = ("residual", "base"), 3200


class Statement(NamedTuple):
    """That a measure is greater in the first experiment, or within 10% of where it was."""

    text: str
    measure: str
    names: tuple[str, ...]


STATEMENTS = [
    Statement(text, measure, tuple(names))
    for text, measure, *names in [
        ("alpha 1 needs more features than 0.77.", FEATURES, "alpha_1", "base"),
        ("alpha 0.77 needs more features than 0.625.", FEATURES, "base", "alpha_0625"),
        ("The middle alpha gives a better policy than alpha 1.", LATE, "base", "alpha_1"),
        ("Three widths learn faster than one.", EARLY, "multi", "base"),
        ("Three widths keep the feature count (taken as within 10%).", RATIO, "multi", "base"),
        ("Symmetry learns faster.", EARLY, "symmetric", "base"),
        ("Without symmetry there are more features.", FEATURES, "base", "symmetric"),
        ("The grid does worse with symmetry than without.", LATE, "grid", "grid_symmetric"),
        ("Symmetric kernel TD learns faster than the grid.", EARLY, "symmetric", "grid"),
        ("Symmetric kernel TD ends better than the grid.", LATE, "symmetric", "grid"),
        ("Residual-gradient TD learns faster than kernel TD.", EARLY, "residual", "base"),
        (
            "Residual-gradient TD's features level off (taken as under 10% more).",
            GROWTH,
            "long_residual",
        ),
        (
            "Kernel TD's features grow more than residual-gradient TD's.",
            GROWTH,
            "long_td",
            "long_residual",
        ),
    ]
]


def quick(name: str) -> list[str]:
    length = ["train.episodes=100"] if "long" in name else ["train.episodes=50"]
    return ["replicas=4", "eval.every=25", *length]


def _statements(reading: str | None) -> list[Statement]:
    return [s for s in STATEMENTS if reading is None or any(map(READINGS[reading], s.names))]


def _place(name: str, reading: str | None) -> str:
    """An experiment's folder. The readings share those that they do not change."""
    if reading is None:
        return name
    return f"readings/{reading if READINGS[reading](name) else 'unchanged'}/{name}"


def experiments(reading: str | None = None) -> dict[str, list[str]]:
    """Each run's folder and overrides."""
    needed = {name for statement in _statements(reading) for name in statement.names}
    short, long = OTHER_REPLICAS if reading else REPLICAS
    runs = {
        _place(name, reading): [
            f"experiment=loth2007/{name}",
            f"replicas={long if 'long' in name else short}",
            *(READINGS[reading](name) if reading else []),
        ]
        for name in LABELS
        if name in needed
    }
    if reading:
        return runs
    early = [f"replicas={CLOSE_REPLICAS}", "train.episodes=50"]
    runs |= {f"early/{name}": [f"experiment=loth2007/{name}", *early] for name in CLOSE}
    return runs | {BEST: [f"experiment={BEST}", "replicas=12"]}


def figures(folder: Path) -> Iterator[tuple[str, Figure]]:
    for title, names in FIGURES.items():
        groups = {LABELS[name]: [read_result(folder / name)] for name in names}
        yield title, compare(groups, ["features"] if "growth" in title else ["score", "features"])
    yield "overview", _overview(folder)


def _overview(folder: Path) -> Figure:
    """The paper's learner beside the grid and our best, and what the best one has learned."""
    figure, (curves, values) = panels(2)
    for name, label in OVERVIEW.items():
        result = read_result(folder / name)
        episodes, scores = pooled([result], "score", "episodes")
        (mean, half), features = interval(scores), result.metrics.last()["features"].mean()
        curves.plot(episodes, mean, ".-", label=f"{label}, {features:.0f} features")
        curves.fill_between(episodes, mean - half, mean + half, alpha=0.2, lw=0)
    curves.set(title="Swinging up a pendulum", xlabel="episodes", ylabel="score", ylim=(0.8, 1))
    curves.grid(alpha=0.3)
    curves.legend(loc="lower right", fontsize="small")
    learner: Any = Run.open(folder / BEST, device="cpu").learner
    chart = learner.chart(0)
    image = maps.sample(chart, learner.controller(0).value)
    maps.show(values, chart, image, f"A value function and its {len(chart.centres)} centres")
    values.scatter(*array(chart.centres).T, s=14, c="white", ec="black", lw=0.6)
    return figure


def _measured(folder: Path, measure: str) -> np.ndarray:
    metrics = read_result(folder).metrics
    episodes, features = (
        metrics.column("episodes")[:, 0].numpy(),
        metrics.column("features").numpy(),
    )
    if measure in (EARLY, LATE):
        # The score's scale, which a run itself reports for the standard starts alone.
        gained = metrics.column("eval_return").numpy() - RANDOM_RETURN
        scores = gained / (OPTIMAL_RETURN - RANDOM_RETURN)
        return scores[episodes <= 50].mean(0) if measure == EARLY else scores[-1]
    halfway = features[episodes >= episodes[-1] / 2][0]
    return features[-1] / halfway if measure == GROWTH else features[-1]


def claims(folder: Path, reading: str | None = None) -> list[Claim]:
    """Replicas are paired: both experiments give each the same starts."""
    found = []
    for text, measure, names in _statements(reading):
        runs = folder / "early" if names == CLOSE and not reading else folder
        shown = [_measured(runs / _place(name, reading), measure) for name in names]
        if measure == RATIO:
            shown = [shown[0] / shown[1]]
        if len(shown) == 2:
            margin = shown[0] - shown[1]
        else:
            margin = 0.1 - np.sign(shown[0].mean() - 1) * (shown[0] - 1)
        found.append(Claim(text, measure, shown, margin, NEGLIGIBLE[measure]))
    return found
