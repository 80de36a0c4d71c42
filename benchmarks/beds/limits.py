"""The bed's loops with a setpoint past a limit: how often they pass it, and how near they rest."""

import argparse
import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.beds import loops, runner
from benchmarks.beds.draws import SEEDS, Draw, generator, train_gp_mpc
from benchmarks.beds.process_logs import write_log
from benchmarks.beds.processes import Array, Loop, Signals, draw_loop

# The first output's limit is this share of the way to its setpoint.
SHARE = 2 / 3
# In mean residence times: a rest, the setpoints, back at rest, and the setpoints again.
LENGTHS = (1, 12, 6, 12)
# A loop passes if it is beyond the limit by over a noise in less than this share of the steps with
# the setpoint past it, and if it rests within so many noises.
MOST_BEYOND, FARTHEST_REST = 0.01, 5.0


def setpoints_of(loop: Loop) -> Array:
    options = loop.setpoints(generator(loop.family, loop.seed, "limit"), 4, 15)
    return options[abs(options[:, 0]).argmax()]


def limits_of(loop: Loop) -> dict[str, list[float | None]]:
    rest, limit = (float(loop.units.reading(x * setpoints_of(loop))[0]) for x in (0, SHARE))
    return {"y1": [None, limit] if limit > rest else [limit, None]}


def train(draw: Draw, folder: Path, figures: bool) -> float:
    import torchkrl

    loop = draw_loop(*draw[:2])
    log = torchkrl.Log(**write_log(loop, draw.data, folder / "log.csv"))
    objective = torchkrl.Track(limits=limits_of(loop))
    return train_gp_mpc(log, folder, objective=objective, figures=figures)


def beyond(loop: Loop, policy: Any) -> Array:
    """How far the true output is past its limit in noises, as [approach, step]."""
    lengths, wanted = np.round(loop.pace * np.array(LENGTHS)).astype(int), setpoints_of(loop)
    past = np.repeat([False, True] * 2, lengths)
    noise = generator(loop.family, loop.seed, "limit noise").normal(size=(len(past), loop.size))
    true = loops.follow(
        loop, policy, Signals(past[:, None] * wanted, 0 * noise, loop.noise * noise)
    )[0]
    deviation = np.hypot(loop.noise, loop.plant.converter / 12**0.5)
    return (np.sign(wanted[0]) * (true[past, 0] - SHARE * wanted[0]) / deviation).reshape(2, -1)


def share_beyond(noises: Array) -> float:
    return float((noises > 1).mean())


def resting_distance(noises: Array) -> float:
    """Over the last quarter of the approach that ends further off."""
    return float(abs(noises[:, -noises.shape[1] // 4 :].mean(1)).max())


def _judge(measure: Any, draw: Draw, policy: Any, *_: Any) -> float:
    return measure(beyond(draw_loop(*draw[:2]), policy))


def table(figures: dict[Draw, tuple[float, float]]) -> str:
    rows: dict[str, list[tuple[float, float]]] = {}
    for draw, both in figures.items():
        for group in (loops.groups(draw)[1], "all"):
            rows.setdefault(group, []).append(both)
    lines = [
        "Draws: steps beyond (median, mean), noises at rest (median, worst tenth), loops that pass"
    ]
    for group, (shares, rests) in sorted((group, np.transpose(x)) for group, x in rows.items()):
        held, near = shares < MOST_BEYOND, rests < FARTHEST_REST
        lines.append(
            f"{group:>22}: {np.median(shares):.1%}, {shares.mean():.1%}; {np.median(rests):.1f}, "
            f"{np.quantile(rests, 0.9):.1f}; {held.sum()} hold, {near.sum()} rest near, "
            f"{(held & near).sum()} both, of {len(held)}"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", nargs="?", default="quick", choices=loops.SIZES)
    parser.add_argument("--seeds", default="design", choices=SEEDS)
    parser.add_argument("--data", help="one kind of log for all draws")
    parser.add_argument("--commit", help="to judge in place of the working tree")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    given = parser.parse_args()
    draws, results = loops.draws(given.size, SEEDS[given.seeds], given.data), []
    for measure in (share_beyond, resting_distance):
        bed = loops.BED._replace(name="limits", train=train, judge=partial(_judge, measure))
        which = runner.candidate(bed, given.commit)._replace(measure=measure.__name__)
        results.append(runner.run(bed, which, draws, given.jobs))
    shares, rests = results
    print(table({draw: (min(shares[draw].score, 1), rests[draw].score) for draw in draws}))
