"""What a profile or a tariff gains a tracker, in words."""

from torchkrl.report.blocks import Block, Gloss, Picture, Summary, Table, number
from torchkrl.report.clock import Clock

LABELS = {"ahead": "gp_mpc, told ahead", "step_by_step": "gp_mpc, told step by step", "pid": "PID"}


def _table(title: str, figures: dict[str, float]) -> Table:
    return Table(["", *map(LABELS.__getitem__, figures)], [[title, *map(number, figures.values())]])


def foresight(summary: Summary) -> list[Block]:
    if (own := summary.get("predicted_control", {}).get("ahead")) is None:
        return []
    clock, profile = Clock.of(summary), own["profile"]
    blocks: list[Block] = [
        "Predicted by the model, not measured. It has no noise, no load and no error here, so "
        "expect a smaller gain.",
        Picture("looking_ahead", "The same controller, with and without knowing what comes."),
        f"On a profile of {profile['output']} whose ramps take "
        f"{number(profile['ramp_steps'] * clock.step)} {clock.unit}:",
        _table("mean error", profile["mean_error"]),
    ]
    if (tariff := own.get("tariff")) is None:
        return [*blocks, Gloss("Declare objective.band and objective.prices to try a tariff too.")]
    ahead, blind = tariff["cost_of_a_step"].values()
    saving = f"knowing it saves {(blind - ahead) / abs(blind):.1%}:" if blind else "the costs are:"
    return [
        *blocks,
        f"Under a tariff that is {tariff['dear']:g} times the declared prices for every other "
        f"{number(tariff['dear_steps'] * clock.step)} {clock.unit}, {saving}",
        _table("cost of a step", tariff["cost_of_a_step"]),
    ]
