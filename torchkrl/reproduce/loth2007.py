"""Loth, Davy and Preux (2007), section V."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from torchkrl.plots.sweep import compare, read_result
from torchkrl.reproduce.claims import Claim, at_most, exceeds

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
EARLY, LATE = "mean score up to episode 50", "final score"
GROWTH = "final features over those halfway"


def quick(name: str) -> list[str]:
    length = ["train.episodes=100"] if name.startswith("long") else ["train.episodes=50"]
    return ["replicas=4", "eval.every=25", *length]


def figures(folder: Path) -> Iterator[tuple[str, Figure]]:
    for title, names in FIGURES.items():
        groups = {LABELS[name]: [read_result(folder / name)] for name in names}
        yield title, compare(groups, ["features"] if "growth" in title else ["score", "features"])


def claims(folder: Path) -> list[Claim]:
    metrics = {name: read_result(folder / name).metrics for name in LABELS}

    def measured(name: str, measure: str) -> np.ndarray:
        column = metrics[name].column("score" if measure in (EARLY, LATE) else "features").numpy()
        episodes = metrics[name].column("episodes")[:, 0].numpy()
        if measure == GROWTH:
            return column[-1] / column[episodes >= halfway][0]
        return column[episodes <= 50].mean(0) if measure == EARLY else column[-1]

    def more(text: str, measure: str, first: str, second: str) -> Claim:
        return exceeds(text, measure, measured(first, measure), measured(second, measure))

    halfway = float(metrics["long_td"].last()["episodes"][0]) / 2
    change = measured("multi", "features") / measured("base", "features")
    return [
        more("alpha 1 needs more features than 0.77.", "features", "alpha_1", "base"),
        more("alpha 0.77 needs more features than 0.625.", "features", "base", "alpha_0625"),
        more("The middle alpha gives a better policy than alpha 1.", LATE, "base", "alpha_1"),
        more("Three widths learn faster than one.", EARLY, "multi", "base"),
        Claim(
            "Three widths keep the feature count (taken as within 10%).",
            "ratio of features",
            [change],
            0.1 - np.sign(change.mean() - 1) * (change - 1),
        ),
        more("Symmetry learns faster.", EARLY, "symmetric", "base"),
        more("Without symmetry there are more features.", "features", "base", "symmetric"),
        more("The grid does worse with symmetry than without.", LATE, "grid", "grid_symmetric"),
        more("Symmetric kernel TD learns faster than the grid.", EARLY, "symmetric", "grid"),
        more("Symmetric kernel TD ends better than the grid.", LATE, "symmetric", "grid"),
        more("Residual-gradient TD learns faster than kernel TD.", EARLY, "residual", "base"),
        at_most(
            "Residual-gradient TD's feature count levels off (taken as under 10% more).",
            GROWTH,
            measured("long_residual", GROWTH),
            1.1,
        ),
        more(
            "Kernel TD's feature count grows more than residual-gradient TD's.",
            GROWTH,
            "long_td",
            "long_residual",
        ),
    ]
