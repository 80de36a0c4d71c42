"""Results as text for the terminal."""

from statistics import fmean
from typing import TYPE_CHECKING, Any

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


def describe_table(rows: list[dict[str, Any]]) -> str:
    """Aligned columns, with each mean's 95% interval beside it."""

    def text(row: dict[str, Any], name: str) -> str:
        value, half = row[name], row.get(f"{name}_ci95")
        return (
            value
            if isinstance(value, str)
            else f"{value:.5g}" + (f" +- {half:.2g}" if half else "")
        )

    names = [name for name in rows[0] if not name.endswith("_ci95")] if rows else []
    columns = [[name, *(text(row, name) for row in rows)] for name in names]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "".join("  ".join(line).rstrip() + "\n" for line in zip(*padded, strict=True))


def describe_model(summary: dict[str, Any]) -> list[str]:
    if "model_rmse" not in summary:
        return []
    columns = {
        "1-step RMSE": "model_rmse",
        "no change": "baseline_rmse",
        "95% cover": "model_coverage",
    }
    if "multi_step_horizon" in summary:
        columns[f"{summary['multi_step_horizon']}-step RMSE"] = "multi_step_rmse"
        columns["no change "] = "multi_step_baseline_rmse"
    width = max(13, *map(len, summary["model_rmse"]))
    used, given = summary["model_rows"][0], summary["transitions"][0]
    lines = [
        f"The model uses {used:,} of {given:,} transitions.",
        f"{'held out':<{width}}" + "".join(f"{title.strip():>14}" for title in columns),
    ]
    for name in summary["model_rmse"]:
        lines.append(
            f"{name:<{width}}" + "".join(f"{summary[key][name]:14.3g}" for key in columns.values())
        )
    if "model_predicted_return" in summary:
        lines.append(
            f"Predicted by the model, not measured: a discounted return of "
            f"{summary['model_predicted_return']:.4g} over 100 steps from logged states."
        )
    return lines


def describe_run(run: "Run") -> str:
    summary = run.summary
    shown = {name: summary[name] for name in (*run.env.measures, "features", "transitions")}
    trained = (
        f"Trained {summary['learner']} on {summary['env']} in {summary['train_seconds']:.1f} s."
    )
    lines = [
        *describe_model(summary),
        *(f"{key:<14}{summary[key][0]}" for key in ("horizon", "repeat") if summary.get(key)),
        describe_measures(shown),
        f"{trained} Run folder: {run.folder}",
    ]
    return "\n".join(lines)
