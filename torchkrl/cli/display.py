"""Results as text for the terminal."""

from statistics import fmean
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchkrl.training.run import Run


def describe_measures(measures: dict[str, list[float | None]]) -> str:
    lines = []
    for name, values in measures.items():
        known = [value for value in values if value is not None]
        if known:
            line = f"{name:<14}{fmean(known):.5g}"
            if min(known) < max(known):
                line += f"  (mean of {len(known)} replicas, {min(known):.5g} to {max(known):.5g})"
            lines.append(line)
    return "\n".join(lines)


def describe_run(run: "Run") -> str:
    summary = run.summary
    shown = {name: summary[name] for name in (*run.env.measures, "features", "transitions")}
    return (
        f"{describe_measures(shown)}\n"
        f"Trained {summary['learner']} on {summary['env']} in {summary['train_seconds']:.1f} s. "
        f"Run folder: {run.folder}"
    )
