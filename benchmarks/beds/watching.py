"""The bed's loops in trouble: changed plants, failed sensors, spikes, and false alarms."""

import argparse
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.beds import loops, pid, survey, troubles, verify_heater
from benchmarks.beds.draws import SEEDS, Draw, generator, log_uniform, train_gp_mpc
from benchmarks.beds.process_logs import write_log
from benchmarks.beds.processes import FAMILIES, TEXTBOOK, Array, Loop, Signals, draw_loop
from benchmarks.beds.store import remembered
from benchmarks.beds.troubles import CHANGES, FAULTS, RUN_AWAY, Fault, follow

NO_READING, PLANT_CHANGED, NO_RESPONSE = 2, 7, 8
MODES = (True, "gentler", False)
# A trip is in time if the true output is not yet this far past its setpoint.
IN_TIME = 20.0
# The steps of the healthy run on which the rival rule is tuned, and the spikes tried on each loop.
HEALTHY, SPIKES = 10_000, 12
# A coarse sensor's step, as a percentage of the full effect.
COARSE = (0.5, 2.0)


def loop_of(draw: Draw) -> Loop:
    loop = draw_loop(*draw[:2])
    if draw.data != "coarse":
        return loop
    step = log_uniform(generator(*draw[:2], "coarse"), *COARSE)
    return replace(loop, plant=loop.plant._replace(converter=step))


def train(draw: Draw, folder: Path, figures: bool) -> float:
    """A coarse sensor's log is of a bump test."""
    import torchkrl

    if draw.data != "coarse":
        return loops.train(draw, folder, figures)
    log = torchkrl.Log(**write_log(loop_of(draw), "bump", folder / "log.csv"))
    return train_gp_mpc(log, folder, objective=torchkrl.Track(), figures=figures)


def variant(policy: Any, adapt: bool | str | None, trip: bool = False) -> Any:
    """As if it had been trained with these keys, which tuning ignores. None watches nothing."""
    (agent,), task = policy.controller.agents, policy.task
    agent = replace(agent, watch=None if adapt is None else replace(agent.watch, adapt=adapt))
    safe, tracking = list(task.actions.low), task.tracking._replace(trip=trip)
    controller = type(policy.controller)([agent], policy.controller.idle)
    return type(policy)(controller, replace(task, tracking=tracking, safe_action=safe), "cpu")


def changes(loop: Loop, rival_gains: Array, policy: Any) -> dict[str, Any]:
    """For each change, the error over the rival's, and whether the change was reported."""
    signals, found = loop.trial("judging"), {}
    rival = pid.simulate(loop.plant, loop.rest[0], rival_gains, signals, 0 * signals.noise)[0]
    for change in CHANGES:
        plant, trial = troubles.changed(loop, change)
        trace = follow(plant, policy, trial)
        ratio = abs(trace.true - trial.setpoints).mean() / abs(rival - trial.setpoints).mean()
        found[change] = min(ratio, loops.WORST), PLANT_CHANGED in trace.statuses
    return found


def _excursions(loop: Loop, signals: Signals, fault: Fault, actions: Array) -> tuple[float, float]:
    """Of the true output past its setpoint: up to the end of these actions, and with none after.

    An output that is still coming down from an earlier setpoint is not past it.
    """
    taken = np.pad(actions, ((0, len(signals.noise) - len(actions)), (0, 0)))
    taken[fault.start :, 0] *= fault.power
    true, wanted = loop.run(lambda _, time: taken[time], signals)[0][:, 0], signals.setpoints[:, 0]
    earlier = fault.start - round(3 * loop.pace)
    past = (true[earlier:] - np.maximum.accumulate(wanted[earlier:]))[fault.start - earlier :]
    return past[: max(len(actions) - fault.start, 1)].max(), past.max()


def faults(loop: Loop, tripping: Any, blind: Any) -> dict[str, Any]:
    """For each fault: whether the trip was in time, and its worst excursion and the rival's."""
    life, cases = troubles.long_life(loop, HEALTHY), {}
    life = life._replace(setpoints=life.setpoints.clip(-15, 15))  # The rule trips on others.
    healthy = follow(loop, blind, life).seen[:, 0], life.setpoints[:, 0]
    for kind in FAULTS:
        signals, fault = troubles.failing(loop, kind)
        cases[kind] = signals, fault, follow(loop, blind, signals, fault)
    failed = [(run.seen[:, 0], signals.setpoints[:, 0]) for signals, _, run in cases.values()]
    rule, found = verify_heater.tuned(loop, healthy, failed), {}
    for (kind, (signals, fault, run)), readings in zip(cases.items(), failed, strict=True):
        ours = follow(loop, tripping, signals, fault, (NO_READING, NO_RESPONSE)).actions
        at_trip, worst = _excursions(loop, signals, fault, ours)
        theirs = run.actions[: verify_heater.trip_step(rule, *readings)]
        in_time = fault.start < len(ours) < len(signals.noise) and at_trip < IN_TIME
        found[kind] = in_time, worst, _excursions(loop, signals, fault, theirs)[1]
    return found


def spike(loop: Loop, policy: Any) -> float:
    """The most that one reading from anywhere in the range moves a true output, in noises."""
    rng, at = generator(loop.family, loop.seed, "spike"), round(3 * loop.pace)
    none = np.zeros((round(8 * loop.pace), loop.size))
    signals = Signals(none, none, loop.noise * rng.normal(size=none.shape))
    calm, most = follow(loop, policy, signals).true, 0.0
    for value in rng.uniform(-50, 50, SPIKES):
        fault = Fault(at, lambda seen, time, value=value: value if time == at else seen[time])
        most = max(most, abs(follow(loop, policy, signals, fault).true - calm).max())
    return most / np.hypot(loop.noise, loop.plant.converter / 12**0.5)


def outage(loop: Loop, policy: Any) -> tuple[bool, float]:
    """Whether `NO_RESPONSE` follows any of three outages under a load, and the worst overshoot."""
    rng, at = generator(loop.family, loop.seed, "outage"), round(12 * loop.pace)
    load, alarm, most = rng.uniform(-10, 10, loop.size), False, -np.inf
    for end in at + np.round(6 + np.array([0, 1, 8]) * loop.pace).astype(int):
        none = np.zeros((end + at, loop.size))
        signals = Signals(none, none + load, loop.noise * rng.normal(size=none.shape))
        fault = Fault(at, lambda seen, time, end=end: np.nan if time < end else seen[time])
        trace = follow(loop, policy, signals, fault)
        alarm |= NO_RESPONSE in trace.statuses[end:]
        most = max(most, trace.true[end:].max())
    return alarm, most


def alarms(loop: Loop, policy: Any, steps: int) -> tuple[bool, bool]:
    statuses = follow(loop, policy, troubles.long_life(loop, steps)).statuses
    return PLANT_CHANGED in statuses, NO_RESPONSE in statuses or NO_READING in statuses


def measure(steps: int, draw: Draw, run: Path) -> dict[Any, Any]:
    import torchkrl

    policy, loop = torchkrl.load(run), loop_of(draw)
    gains, found = remembered(pid.rival_gains, *draw[:2]), {}
    for mode in MODES:
        found |= {(mode, x): own for x, own in changes(loop, gains, variant(policy, mode)).items()}
    if draw.family not in RUN_AWAY:
        found |= faults(loop, variant(policy, "gentler", True), variant(policy, None))
        found["outage"] = outage(loop, variant(policy, "gentler"))
    return found | {"spike": spike(loop, policy), "alarms": alarms(loop, policy, steps)}


Found = list[dict[Any, Any]]


def _column(found: Found, key: Any) -> Array:
    return np.array([each[key] for each in found if key in each], float).T


def _spread(values: Array) -> str:
    return "{:.2f}, {:.2f}, {:.2f}".format(*np.quantile(values, [0.5, 0.9, 1]))


def change_lines(found: Found, mode: bool | str) -> list[str]:
    lines = [f"adapt={mode}: error over the rival's; share under 2; share PLANT_CHANGED"]
    for change in CHANGES:
        ratios, said = _column(found, (mode, change))
        lines.append(
            f"{change:>14}: {_spread(ratios)}; {np.mean(ratios < 2):.1%}; {said.mean():.1%}"
        )
    return lines


def fault_lines(found: Found) -> list[str]:
    lines = ["Faults: trips in time; the true excursion; and that under Klipper's rule"]
    for kind in FAULTS if any(FAULTS[0] in each for each in found) else ():
        in_time, ours, theirs = _column(found, kind)
        count = f"{in_time.sum():.0f} of {len(ours)}"
        lines.append(f"{kind:>14}: {count}; {_spread(ours)}; {_spread(theirs)}")
    return lines


def table(found: Found) -> str:
    lines = [f"{len(found)} loops. Three figures are the median, the worst tenth and the worst."]
    for mode in MODES:
        cost = _column(found, (mode, "same"))[0] / _column(found, (False, "same"))[0]
        lines += [
            *change_lines(found, mode),
            f"{'cost':>14}: {_spread(cost)}; mean {cost.mean():.3f}",
        ]
    moves, (changed, silent) = _column(found, "spike"), _column(found, "alarms").sum(1)
    lines += fault_lines(found)
    if any("outage" in each for each in found):
        alarm, over = _column(found, "outage")
        lines.append(f"After outages: {alarm.sum():.0f} loops NO_RESPONSE; over by {_spread(over)}")
    lines.append(f"Spikes, in noises: {_spread(moves)}. {sum(moves < 3)} loops are under 3.")
    lines.append(f"False alarms: {changed:.0f} loops PLANT_CHANGED, {silent:.0f} NO_RESPONSE.")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", nargs="?", default="quick", choices=loops.SIZES)
    parser.add_argument("--seeds", default="design", choices=SEEDS)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--steps", type=int, default=100_000, help="of each loop's long life")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    given = parser.parse_args()
    first, size = SEEDS[given.seeds], loops.SIZES[given.size]
    draws = loops.draws(given.size, first, None)
    draws += [Draw(x, first + i, "coarse") for i in range(-(-size // 5)) for x in TEXTBOOK]
    draws = [draw for draw in draws if draw.family in given.families]
    bed = loops.BED._replace(train=train)
    print(table(survey.measured(bed, partial(measure, given.steps), draws, given.jobs)))
