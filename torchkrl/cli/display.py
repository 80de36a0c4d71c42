"""Results as text for the terminal."""

from statistics import fmean
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchkrl.training.run import Run

MOST_PAIRS = 24
NOTES = {
    "integrates": "Where a pair integrates, its gain is the slope that a unit step leaves.",
    "unstable": (
        "Where a pair is unstable, it runs away by a factor of e in its lag. Its gain is that "
        "between its rests, whose sign may be the opposite of its first move's."
    ),
}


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


def describe_memory(memory: dict[str, Any]) -> str:
    def by_name(key: str, text: str) -> list[str]:
        return [text.format(name, value) for name, value in memory[key].items() if value]

    parts = [f"past rows: {memory['past_readings']}"] * bool(memory["past_readings"])
    parts += by_name("dead_time", "dead time of {0}: {1}")
    parts += by_name("hidden_lag", "hidden lag of {0}: {1}")
    said = f"Memory, in steps: {'; '.join(parts)}." if parts else "Memory: none."
    said += "".join(by_name("actuator_curve", " {0} acts through a curve."))
    for name, ends in memory["saturation"].items():
        said += f" {name} stops at {' and '.join(f'{end:g}' for end in ends if end is not None)}."
    return said


def describe_free_runs(summary: dict[str, Any]) -> list[str]:
    if "free_run_rmse" not in summary:
        return []
    title = f"held-out free runs of up to {summary['free_run_steps']} steps"
    keys = {"RMSE": "rmse", "linear model": "linear_rmse", "constant": "constant_rmse"}
    rows = [
        {title: name}
        | {head: f"{summary[f'free_run_{key}'][name]:.3g}" for head, key in keys.items()}
        for name in summary["free_run_rmse"]
    ]
    return [describe_memory(summary["memory"]), describe_table(rows).rstrip()]


def describe_plant(summary: dict[str, Any]) -> list[str]:
    if not (pairs := summary.get("plant")):
        return []

    def figure(row: dict[str, Any], key: str) -> str:
        value, low, high = (row[key + end] for end in ("", "_low", "_high"))
        ends = ("no bound" if end is None else f"{end:.3g}" for end in (low, high))
        return "unknown" if value is None else f"{value:.3g} ({' to '.join(ends)})"

    rows = [
        {key: row[key] for key in ("input", "reading")}
        | {key.replace("_", " "): figure(row, key) for key in ("gain", "dead_time", "lag")}
        | {"": row["behaviour"]}
        for row in pairs[:MOST_PAIRS]
    ]
    unit = summary.get("time_unit", "steps")
    lines = [
        f"The plant at the data's mean, with 95% ranges. Times are in {unit}.",
        describe_table(rows).rstrip(),
    ]
    lines += [f"`model.describe()` has all {len(pairs)} pairs."] * (len(pairs) > MOST_PAIRS)
    lines += [note for kind, note in NOTES.items() if any(row[""] == kind for row in rows)]
    return lines + [f"{name} acts within its own row." for name in summary.get("feedthrough", ())]


def describe_pi(loop: dict[str, Any], sample_time: float | None, unit: str) -> list[str]:
    """In the forms that controllers take, since gains typed in for the wrong one can oscillate."""
    gain, steps = loop["gain"], loop["integral_steps"]
    times = {"steps": steps}
    if sample_time is not None:
        times = {unit: steps * sample_time, "min": steps * sample_time / 60} | times
    if unit != "s":
        times.pop("min", None)
    integral_time = " = ".join(f"{time:.4g} {name}" for name, time in times.items())
    rates = " = ".join(
        f"{gain / time:.4g} per {name.replace('steps', 'step').replace('units', 'unit', 1)}"
        for name, time in times.items()
    )
    lines = [
        f"PI for {loop['output']} by {loop['action']}. The error is the setpoint less the reading, "
        f"and gains are in {loop['action']} per {loop['output']}.",
        f"  Standard form: gain Kc {gain:.4g}, integral time Ti {integral_time}",
        f"  Parallel form: Kp {gain:.4g}, Ki {rates}",
    ]
    if "proportional_band" in loop:
        lines.append(f"  Proportional band: {loop['proportional_band']:.4g} of {loop['output']}")
    if sample_time is None:
        lines.append(
            "  A step is not a second: multiply Ti by the time between rows, and divide Ki by it."
        )
    return lines


def describe_control(summary: dict[str, Any]) -> list[str]:
    if (control := summary.get("predicted_control")) is None:
        return []

    def figure(spread: dict[str, float | None]) -> str:
        value, low, high = ("never" if x is None else f"{x:.3g}" for x in spread.values())
        return value if low == high else f"{value} ({low} to {high})"

    lines = ["Predicted by the model, not measured. The ranges span models that fit the data too."]
    for name, step in control["steps"].items():
        title = f"{name} from {step['from']:.4g} to {step['to']:.4g}, then a load"
        rows = [
            {title: key.replace("_", " "), "gp_mpc": figure(ours), "PI": figure(step["pi"][key])}
            for key, ours in step["gp_mpc"].items()
        ]
        lines.append(describe_table(rows).rstrip())
    verdict = " The PI is as good, and simpler." * control["pi_is_as_good"]
    lines.append(f"gp_mpc's error is {control['error_ratio']:.2f} of the PI's.{verdict}")
    for loop in control["pi"]:
        lines += describe_pi(
            loop, summary.get("sample_time"), summary.get("time_unit", "units of time")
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
        *describe_plant(summary),
        *describe_free_runs(summary),
        *describe_control(summary),
        *(f"{key:<14}{summary[key][0]}" for key in ("horizon", "repeat") if summary.get(key)),
        describe_measures(shown),
        f"{trained} Run folder: {run.folder}",
    ]
    return "\n".join(lines)
