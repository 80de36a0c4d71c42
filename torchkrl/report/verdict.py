"""Whether to trust a run's result, and what to do next.

Only a result that passed every check is trusted. One that lacks a check is not.
"""

from typing import Any, Literal, NamedTuple

from torchkrl.report.blocks import Summary, number
from torchkrl.report.clock import Clock
from torchkrl.report.margins import NO_MARGINS, chance, is_sound, is_sure
from torchkrl.report.watching import NO_TRIP, trips

# A smaller chance of stability rules a controller out.
LIKELY = 0.8
# A model explains its log if its free runs leave at most this share of a constant's error.
EXPLAINS = 0.5

PREDICTIONS = (
    "The figures of the plant and of its control are predictions of a model, not measurements. "
    "The checks can miss a wrong model, above all from data taken under feedback or a drifting "
    "load."
)
STEP_TEST = "Log larger and longer steps of each action, in open loop if you can, and train again."
TRIAL = "Try it on the plant while you watch, with small moves first and an interlock in place."
REMEDIES = "Follow the remedy in each warning below."


class Verdict(NamedTuple):
    level: Literal["trust", "unchecked", "doubt", "stop"]
    title: str
    reasons: list[str]
    next_steps: list[str]


def _warned(summary: Summary) -> list[str]:
    count = len(summary["warnings"])
    return [f"The run gave {count} warning{'s' * (count > 1)}."] * bool(count)


def _stability(own: dict[str, Any], clock: Clock) -> list[str]:
    """The low ends of the ranges, since those are what one can count on."""
    said = [f"The chance that the loop is stable is {chance(own['chance_stable'])}."]
    gain, delay = own["gain_margin"]["low"], own["delay_margin_steps"]["low"]
    if own["sensitivity_peak"]["high"] is None:
        return [*said, "It is unstable in some models that fit the data too."]
    borne = []
    if gain is not None:
        borne.append(f"up to {number(gain)} times the plant's gain")
    if lower := own["lower_gain_margin"]["high"]:
        borne.append(f"down to {number(lower)} of the plant's gain")
    if delay is not None:
        borne.append(f"with up to {number(delay * clock.step)} {clock.unit} more dead time")
    return said + [f"It should stay stable {', or '.join(borne)}."] * bool(borne)


def _of_tracker(summary: Summary) -> Verdict:
    control, warned = summary["predicted_control"], _warned(summary)
    mend = [REMEDIES] * bool(warned)
    if "margins" not in control:
        title = "This controller's stability was not checked"
        reasons, steps = [*warned, NO_MARGINS], [*mend, "Train it again."]
        return Verdict("doubt" if warned else "unchecked", title, reasons, steps)
    own = control["margins"]["gp_mpc"]
    peak, stop = own["sensitivity_peak"], "Do not put this controller on hardware"
    if peak["value"] is None or control["allowed_sensitivity"] is None:
        reasons = ["In its own model, the loop is unstable.", *warned]
        return Verdict("stop", stop, reasons, mend or [STEP_TEST])
    reasons = warned + _stability(own, Clock.of(summary))
    if not own["chance_stable"] >= LIKELY:
        return Verdict("stop", stop, reasons, mend or [STEP_TEST])
    if not is_sure(control, "gp_mpc"):
        return Verdict("doubt", "This loop's stability is in doubt", reasons, mend or [STEP_TEST])
    if not is_sound(control, "gp_mpc"):
        reasons.append(
            f"Its sensitivity peak is {number(peak['value'])}, and may be {number(peak['high'])}, "
            "so a small error in the model can make it oscillate."
        )
        calm = "Train again with a lower objective.max_sensitivity, or from a longer step test."
        return Verdict("doubt", "This loop's margins are thin", reasons, mend or [calm])
    if warned:
        return Verdict("doubt", "Do not rely on this controller yet", reasons, mend)
    steps = [TRIAL, *[NO_TRIP] * (not trips(summary))]
    priced = control.get("ahead", {}).get("tariff")  # A PID knows nothing of prices.
    if control["pid"] and control["pid_is_as_good"] and is_sound(control, "pid") and not priced:
        steps.append("Or type in the PID below, which is predicted to be as good, and is simpler.")
    title = "Trust this controller enough to try it"
    return Verdict("trust", title, ["The run gave no warning.", *reasons], steps)


def _of_policy(summary: Summary) -> Verdict:
    """A plan for a reward has no margins, so it is never trusted on its model's word."""
    reasons = ["Margins and a chance of stability are computed only for the tracker."]
    if warned := _warned(summary):
        return Verdict("doubt", "Do not rely on this policy yet", warned + reasons, [REMEDIES])
    if not {"model_rmse", "free_run_rmse"} & summary.keys():
        reasons.insert(0, "There is too little data to test its model.")
        return Verdict("doubt", "Do not rely on this policy yet", reasons, ["Gather more data."])
    if (measured := summary.get("eval_return", [None])[0]) is None:
        reasons.append("The policy was not evaluated, so nothing shows that it does the task.")
        first = "Evaluate it on a simulator, if you have one."
    else:
        reasons.append(f"The policy's return, as measured in evaluation, was {measured:.5g}.")
        first = "Check that this return is what the task needs."
    title = "No warning, but this policy's stability was not checked"
    return Verdict("unchecked", title, reasons, [first, TRIAL])


def _of_model(summary: Summary) -> Verdict:
    constant = summary["free_run_constant_rmse"]
    shares = {name: x / (constant[name] or 1e-300) for name, x in summary["free_run_rmse"].items()}
    worst = max(shares, key=shares.__getitem__)
    fit = f"In held-out free runs, its error in {worst!r} is {shares[worst]:.0%} of a constant's."
    fit += " No other reading is worse." * (len(shares) > 1)
    if warned := _warned(summary):
        return Verdict("doubt", "Do not rely on this model yet", warned, [REMEDIES])
    test = "Test it on another log, by naming that in env.holdout."
    if "plant" not in summary:
        reasons = ["An earlier version trained it, which did not check that.", fit]
        title = "This model's gains were not checked"
        return Verdict("unchecked", title, reasons, ["Train it again."])
    if not all(share <= EXPLAINS for share in shares.values()):
        reasons = [fit, "A load that nobody measured can cause that, and so can an unstable plant."]
        title = "No warning, but this model leaves much of the log unexplained"
        return Verdict("unchecked", title, reasons, ["Check its gains against a step test.", test])
    steps = [test, "For a controller, train learner=gp_mpc objective=track on the same log."]
    title = "Trust this model within the range of its log"
    return Verdict("trust", title, ["The run gave no warning.", fit], steps)


def verdict(summary: Summary, tracking: bool) -> Verdict:
    """Of a `gp_mpc` or `identify` run. A summary has `model_rows` once the run has finished."""
    if "model_rows" not in summary:
        step = "Finish it with torchkrl resume, or with a trial if it is a Rig's."
        return Verdict("stop", "This run has not finished", ["Nothing was checked yet."], [step])
    if "predicted_control" in summary:
        return _of_tracker(summary)
    if tracking or not summary["model_rows"]:
        reasons = ["The data supports no model.", *_warned(summary)]
        steps = [REMEDIES if summary["warnings"] else "Gather more data."]
        return Verdict("stop", "There is no controller yet", reasons, steps)
    return _of_model(summary) if summary["learner"] == "identify" else _of_policy(summary)
