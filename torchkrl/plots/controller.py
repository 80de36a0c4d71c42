"""What a tracking controller is predicted to do, beside its rivals."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from torchkrl.plots.canvas import array, panels
from torchkrl.report import foresight
from torchkrl.report.clock import Clock
from torchkrl.report.margins import LABELS, chance
from torchkrl.spaces import Space
from torchkrl.tuning.report import ControllerReport

COLOURS = {"gp_mpc": "C0", "pid": "C1", "pi": "C2"}
PREDICTED = "Predicted by the model, not measured"
# A sensitivity outside these would only squeeze the part that matters.
LOWEST, HIGHEST = 0.02, 6.0


def controller_report(
    report: ControllerReport, readings: Space, actions: Space, clock: Clock
) -> Figure:
    """A column for each output's step. The bands span draws from the model's posterior."""
    columns, names = len(report.outputs), list(report.controllers)
    shown = [name for name in names if name != "pi" or "pid" not in names]  # A third hides both.
    figure, axes = panels(columns, 2, sharex=True)
    figure.set_figwidth(0.8 + 6.5 * columns)
    times = clock.step * np.arange(len(report.setpoints))
    held = {"lw": 1, "drawstyle": "steps-post"}
    for column, dim in enumerate(report.outputs):
        top, bottom = axes[column], axes[columns + column]
        top.plot(times, array(report.setpoints[:, column]), "k--", label="setpoint", **held)
        for name in shown:
            index, colour, label = names.index(name), COLOURS[name], LABELS[name]
            runs = array(report.readings[index, :, :, column])
            top.plot(times, runs[:, 0], colour, label=label)
            top.fill_between(times, runs.min(1), runs.max(1), color=colour, alpha=0.25, lw=0)
            for axis, action in enumerate(actions.names):
                taken = array(report.actions[index, :, 0, column, axis])
                style = colour + ("-", "--", ":", "-.")[axis % 4]
                bottom.plot(times, taken, style, label=f"{label}: {action}", **held)
        # A draw that diverges would flatten the rest, so the bands get only so much room.
        lines = np.concatenate([line.get_ydata() for line in top.lines])
        lines = lines[np.isfinite(lines)]
        room, (low, high) = np.ptp(lines) or 1.0, top.get_ylim()
        top.set_ylim(max(low, lines.min() - room), min(high, lines.max() + room))
        top.axvline(clock.step * report.load_from, color="grey", ls=":", label="a load starts")
        top.set(ylabel=readings.names[dim])
        bottom.set(xlabel=clock.label, ylabel="action")
        top.legend(fontsize="small")
        bottom.legend(fontsize="small")
    figure.suptitle(PREDICTED)
    return figure


def looking_ahead(
    report: ControllerReport, readings: Space, actions: Space, clock: Clock
) -> Figure:
    """A column for the profile, and one for any tariff, whose dear times are shaded."""
    trials = [trial for trial in (report.profile, report.tariff) if trial]
    figure, axes = panels(len(trials), 2, sharex="col")
    figure.set_figwidth(0.8 + 6.5 * len(trials))
    for trial, top, bottom in zip(trials, axes, axes[len(trials) :], strict=False):
        times, given = clock.step * np.arange(len(trial.given)), array(trial.given)
        runs = trial.controllers, array(trial.readings), array(trial.actions), ("C0", "C4", "C1")
        for name, reading, action, colour in zip(*runs, strict=False):
            top.plot(times, reading, colour, label=foresight.LABELS[name])
            bottom.plot(times, action, colour, lw=1, drawstyle="steps-post")
        if trial is report.profile:
            top.plot(times, given, "k--", lw=1, label="profile")
        for each in (top, bottom) if trial is report.tariff else ():
            whole = {"transform": each.get_xaxis_transform(), "color": "grey", "alpha": 0.15}
            each.fill_between(times, given > 1, step="post", lw=0, label="dear", **whole)
        top.set(ylabel=readings.names[trial.output])
        bottom.set(xlabel=clock.label, ylabel=actions.names[trial.action])
        top.legend(fontsize="small")
    figure.suptitle(PREDICTED)
    return figure


def sensitivity(report: ControllerReport, clock: Clock) -> Figure:
    """Against frequency. Unstable loops get no curve or band, since theirs can look calm."""
    assert report.frequencies is not None and report.sensitivities is not None
    figure, (axes,) = panels()
    figure.set_figwidth(7.3)
    curves, frequencies = array(report.sensitivities), array(report.frequencies) / clock.step
    first = max(int((curves[:, 0] > LOWEST).any(0).argmax()), int(frequencies[0] == 0))
    curves, frequencies = curves[..., first:], frequencies[first:]
    for name, (value, low, high) in zip(report.controllers, curves, strict=True):
        own, colour, label = report.summary["margins"][name], COLOURS[name], LABELS[name]
        if own["sensitivity_peak"]["value"] is None:
            axes.plot([], [], colour, label=f"{label}: unstable")
        elif own["sensitivity_peak"]["high"] is None:
            doubt = f"{label}: chance of stability {chance(own['chance_stable'])}"
            axes.plot(frequencies, value, f"{colour}:", label=doubt)
        else:
            axes.plot(frequencies, value, colour, label=label)
            axes.fill_between(frequencies, low, high, color=colour, alpha=0.2, lw=0)
    axes.axhline(report.summary["max_sensitivity"], color="k", ls="--", lw=1, label="the aim")
    axes.set_xlim(frequencies[0], frequencies[-1])  # If no loop is stable, no curve sets it.
    axes.set(xscale="log", xlabel=f"frequency (radians per {clock.one})", ylabel="sensitivity")
    axes.set(title=PREDICTED, ylim=(0, min(axes.get_ylim()[1], HIGHEST)))
    # The usual labels of a log axis are formulas, which `save` does not read.
    axes.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small", loc="lower right")
    return figure
