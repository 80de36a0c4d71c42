"""A bed's command line."""

import argparse
import os
import shutil
import signal

from benchmarks.beds import runner, tables
from benchmarks.beds.draws import SEEDS, Bed, Draw


def _parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("size", nargs="?", default="quick", choices=["quick", "full", "long"])
    parser.add_argument("--seeds", default="design", choices=SEEDS)
    parser.add_argument("--families", nargs="+", help="only these")
    parser.add_argument("--data", help="one kind of log, or one number of steps, for all draws")
    parser.add_argument("--commit", help="to judge in place of the working tree")
    parser.add_argument("--against", metavar="COMMIT", help="to compare with, on the same draws")
    parser.add_argument("--handicap", type=float, default=0.0, help="worsen it by about this share")
    parser.add_argument("--draw", metavar="FAMILY/SEED/DATA", help="rerun one, with its figures")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    return parser


def _rerun(bed: Bed, which: runner.Candidate, draw: Draw) -> None:
    which = which._replace(runs=which.runs / "alone")
    folder = which.result_file(draw).parent
    shutil.rmtree(folder, ignore_errors=True)
    found = runner.run(bed, which, [draw], 1, figures=True)[draw]
    print(f"The score, {bed.meaning}, is {found.score:.3g}.", *found.warnings, sep="\n")
    print(f"{found.crash}The run and trial.png are in {folder}")


def _judge(bed: Bed, parser: argparse.ArgumentParser) -> None:
    given = parser.parse_args()
    draws = bed.draws(given.size, SEEDS[given.seeds], given.data)
    families = list(dict.fromkeys(draw.family for draw in bed.draws("long", 0, None)))
    named = given.draw.split("/") if given.draw else []
    if given.draw and not (len(named) == 3 and named[1].isdecimal()):
        parser.error(f"A draw is named as {draws[0]} is.")
    if unknown := {*(given.families or ()), *named[:1]} - set(families):
        parser.error(f"{', '.join(unknown)} is none of the families: {', '.join(families)}.")
    if not (0 <= given.handicap < 1 and given.jobs > 0):
        parser.error("--handicap must be from 0 to under 1, and --jobs at least 1.")
    new = runner.candidate(bed, given.commit)._replace(handicap=given.handicap)
    if given.draw:
        bed.draws("quick", 0, named[2])  # It refuses unknown data.
        return _rerun(bed, new, Draw(named[0], int(named[1]), named[2]))
    old = given.against and runner.candidate(bed, given.against)
    if old == new:  # The same results would prove nothing, so it is trained again.
        old = old._replace(runs=old.runs / "again")
    draws = [draw for draw in draws if draw.family in (given.families or families)]
    if not draws:
        parser.error(f"The {given.size} size has none of these families.")
    results = runner.run(bed, new, draws, given.jobs)
    print(tables.summary(bed, results), flush=True)
    if old:
        before = runner.run(bed, old, draws, given.jobs)
        print(f"\nAgainst {given.against}:\n\n{tables.comparison(bed, results, before)}")


def main(bed: Bed, description: str | None) -> None:
    # A shell starts a background job with SIGINT ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        _judge(bed, _parser(description))
    except KeyboardInterrupt:
        raise SystemExit("Stopped. The same command goes on from here.") from None
