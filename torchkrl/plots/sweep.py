"""Many runs in one figure and one table, grouped by what differs between them."""

import csv
import io
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from matplotlib.figure import Figure
from scipy import stats

from torchkrl.errors import InputError
from torchkrl.plots.canvas import panels, save
from torchkrl.plots.curves import LABELS, MEASURES
from torchkrl.training import checkpoint
from torchkrl.training.folder import LAST, SUMMARY, write_atomically
from torchkrl.training.metrics import Metrics

logger = logging.getLogger(__name__)

# Keys that make repeats of one experiment, or do not bear on its result.
POOLED = ("seed", "replicas", "device", "hydra", "report", "checkpoint.seconds", "eval.every")


class Result(NamedTuple):
    """A finished run, as far as a comparison needs it. `unit` is that of its budget."""

    choices: dict[str, str]
    metrics: Metrics
    unit: str
    findings: dict[str, Any]


def interval(samples: np.ndarray) -> tuple[Any, Any]:
    """The mean over the last axis, and the half width of its 95% Student interval."""
    count = samples.shape[-1]
    if count < 2:
        return samples.mean(-1), np.full(samples.shape[:-1], np.nan)[()]
    return samples.mean(-1), stats.t.ppf(0.975, count - 1) * stats.sem(samples, axis=-1)


def _flattened(prefix: str, spec: Any) -> Iterator[tuple[str, str]]:
    if isinstance(spec, dict) and "component" in spec:
        yield prefix, spec["component"]
        for key, value in spec["settings"].items():
            yield from _flattened(f"{prefix}.{key}", value)
    else:
        yield prefix, json.dumps(spec)


def read_result(folder: Path) -> Result:
    """A run's choices are its overrides or, if it was trained from Python, all its settings."""
    state, overrides = checkpoint.read(folder), folder / ".hydra/overrides.yaml"
    if overrides.exists():
        pairs = (text.lstrip("+").partition("=") for text in yaml.safe_load(overrides.read_bytes()))
        choices = {key: value for key, _, value in pairs if not key.startswith(POOLED)}
    else:
        choices = dict([*_flattened("learner", state["learner"]), *_flattened("env", state["env"])])
    unit = "episodes" if state["settings"]["transitions"] is None else "transitions"
    return Result(choices, Metrics.from_state(state["metrics"]), unit, state["findings"])


def find_runs(paths: Sequence[Path]) -> list[Path]:
    folders = []
    for path in paths:
        found = sorted(file.parents[1] for file in path.rglob(LAST))
        if not found:
            raise InputError(f"There is no run in {path}. Give a run folder, or a sweep's folder.")
        folders += found
        for failure in sorted(path.rglob("error.txt")):
            logger.warning("%s failed: %s", failure.parent, failure.read_text("utf-8").strip())
    return list({folder.resolve(): folder for folder in folders}.values())


def grouped(folders: Sequence[Path]) -> dict[str, list[Result]]:
    results = []
    for folder in folders:
        try:
            if not (folder / SUMMARY).exists():
                raise InputError(f"{folder} has not finished.")
            results.append(read_result(folder))
        except InputError as error:
            logger.warning("%s It is left out.", error)
    if not results:
        raise InputError("None of the runs has finished. Continue each with `torchkrl resume`.")
    keys = dict.fromkeys(key for result in results for key in result.choices)
    differing = [key for key in keys if len({result.choices.get(key) for result in results}) > 1]
    groups: dict[str, list[Result]] = {}
    for result in results:
        label = " ".join(
            f"{key}={result.choices[key]}" for key in differing if key in result.choices
        )
        groups.setdefault(label or ("defaults" if differing else "all runs"), []).append(result)
    return groups


def _column(result: Result, name: str) -> np.ndarray:
    metrics = result.metrics
    known = name in metrics.columns
    return metrics.column(name).numpy() if known else np.nan * metrics.column("update").numpy()


def pooled(results: Sequence[Result], name: str, unit: str) -> tuple[np.ndarray, np.ndarray]:
    """Mean experience [report], and values [report, replica], at the updates that all report."""
    updates = [_column(result, "update")[:, 0] for result in results]
    shared = [np.isin(own, list(set(own).intersection(*updates))) for own in updates]
    experience, values = (
        np.hstack(
            [_column(result, column)[rows] for result, rows in zip(results, shared, strict=True)]
        )
        for column in (unit, name)
    )
    whole = ~np.isnan(values).any(1)
    return experience[whole].mean(1), values[whole]


def compare(groups: dict[str, list[Result]], names: Sequence[str]) -> Figure:
    units = {result.unit for results in groups.values() for result in results}
    unit = units.pop() if len(units) == 1 else "transitions"
    figure, axes = panels(len(names))
    figure.set_figheight(3.8 + 0.22 * len(groups))
    for panel, name in zip(axes, names, strict=True):
        for index, (label, results) in enumerate(groups.items()):
            experience, values = pooled(results, name, unit)
            mean, half = interval(values)
            text = f"{label} (n = {values.shape[1]})"
            style = {"marker": "." * (len(mean) < 40), "ls": ["-", "--", ":"][index // 10 % 3]}
            (line,) = panel.plot(experience, mean, label=text, **style)
            panel.fill_between(
                experience, mean - half, mean + half, color=line.get_color(), alpha=0.2, lw=0
            )
        panel.set(xlabel=unit, ylabel=LABELS[name])
        panel.grid(alpha=0.3)
    legend = axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", title="means with 95% confidence bands")
    return figure


def draw_sweep(folders: Sequence[Path], figures: Path, table: Path) -> list[dict[str, Any]]:
    """Write the curves and the table of final results, and return the table's rows."""
    groups = grouped(folders)
    everything = [result for results in groups.values() for result in results]
    shown = [
        name
        for name in MEASURES
        if not any(np.isnan(_column(r, name)[-1]).all() for r in everything)
    ]
    save(compare(groups, [*shown[:1], "features"]), figures / "comparison.png")
    rows = []
    for label, results in groups.items():
        replicas = sum(len(result.metrics.reports[-1]) for result in results)
        row: dict[str, Any] = {"group": label, "runs": len(results), "replicas": replicas}
        for name in (*shown[:1], "features", "transitions"):
            finals = [result.findings.get(name, _column(result, name)[-1]) for result in results]
            mean, half = interval(np.hstack(finals))
            row |= {name: float(mean), f"{name}_ci95": None if np.isnan(half) else float(half)}
        rows.append(row)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    # A spreadsheet would run a cell that starts like a formula.
    writer.writerows(row | {"group": row["group"].lstrip("=+-@")} for row in rows)
    write_atomically(table, text.getvalue().encode())
    return rows
