"""A bed's results as tables, with 95% intervals that assume no distribution."""

from collections import defaultdict

import numpy as np
from scipy import stats

from benchmarks.beds.draws import Bed, Draw
from benchmarks.beds.runner import Result

Array = np.ndarray
Results = dict[Draw, Result]


def quantile(values: Array, share: float) -> tuple[float, float, float]:
    """With its interval from order statistics. Too few values leave an end infinite."""
    ordered = np.r_[-np.inf, np.sort(values), np.inf]
    low, high = stats.binom.interval(0.95, len(values), share)
    return np.quantile(values, share), ordered[int(low)], ordered[int(high) + 1]


def rate(flags: Array) -> str:
    """With Wilson's interval."""
    if not len(flags):
        return "0 of 0"
    low, high = stats.binomtest(int(flags.sum()), len(flags)).proportion_ci(method="wilson")
    return f"{flags.sum()} of {len(flags)} ({low:.0%} to {high:.0%})"


def _ranged(value: float, *ends: float, form: str = ".2f") -> str:
    low, high = (f"{end:{form}}" if np.isfinite(end) else "?" for end in sorted(ends))
    return f"{value:{form}}" + f" ({low} to {high})" * bool(np.isfinite(ends).any())


def _grouped(bed: Bed, draws: list[Draw]) -> dict[str, list[Draw]]:
    """The families, then the groups that pool them, and then all."""
    families, pools = defaultdict(list), defaultdict(list)
    for draw in draws:
        family, *others = bed.groups(draw)
        families[family].append(draw)
        for name in others:
            pools[name].append(draw)
    return families | {
        f"**{name}**": rows for name, rows in [*sorted(pools.items()), ("all", draws)]
    }


def _table(heads: list[str], rows: list[list[str]]) -> str:
    """In Markdown, aligned for the terminal."""
    widths = [max(map(len, column)) for column in zip(heads, *rows, strict=True)]
    lines = [heads, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def summary(bed: Bed, results: Results) -> str:
    rows = []
    for name, draws in _grouped(bed, list(results)).items():
        chosen = [results[draw] for draw in draws]
        losses = bed.worse * np.array([each.score for each in chosen])
        warned = np.array([bool(each.warnings) for each in chosen])
        bad, good = losses > bed.worse * bed.bad, losses <= bed.worse * bed.good
        shares = [bad, ~warned[bad], warned[good]]
        # A family has too few draws for a rate, so it gives the counts alone.
        counts = [rate(x) if name.startswith("*") else f"{x.sum()} of {len(x)}" for x in shares]
        figures = [_ranged(*bed.worse * np.array(quantile(losses, x))) for x in (0.5, 0.9)]
        seconds = [each.seconds for each in chosen if np.isfinite(each.seconds)]
        rows.append([name, *figures, *counts, f"{np.median(seconds):.0f}" if seconds else ""])
    heads = ["Draws", "Median", "Worst tenth", "Bad", "Bad with no warning", "Good with one"]
    crashed = [f"Crashed: {draw}" for draw, each in results.items() if each.crash]
    worst = sorted(results, key=lambda draw: -bed.worse * results[draw].score)[:5]
    return "\n".join(
        [
            f"The score is {bed.meaning}. Bad is worse than {bed.bad:g}, and good is {bed.good:g} "
            "or better. Brackets hold 95% intervals.\n",
            _table([*heads, "CPU seconds"], rows),
            f"\nTraining took {np.nansum([x.seconds for x in results.values()]) / 60:.0f} CPU "
            f"minutes. The worst draws: {', '.join(map(str, worst))}",
            *crashed,
        ]
    )


def paired_changes(new: Array, old: Array) -> list[tuple[float, float, float]]:
    """Of losses on the same draws: the median change, and the changes in two quantiles.

    Those are the median and the worst tenth, whose intervals come from resampling the draws.
    """
    picks = np.random.default_rng(0).integers(len(new), size=(4000, len(new)))
    changes = [quantile(new - old, 0.5)]
    for share in (0.5, 0.9):
        each = np.quantile(new[picks], share, 1) - np.quantile(old[picks], share, 1)
        # The bootstrap cannot see past the draws that it has.
        ends = (
            np.quantile(each, [0.025, 0.975]) if len(new) * (1 - share) > 2.5 else [-np.inf, np.inf]
        )
        changes.append((np.quantile(new, share) - np.quantile(old, share), *ends))
    return changes


def verdict(change: tuple[float, float, float]) -> str:
    return "worse" if change[1] > 1e-6 else "better" if change[2] < -1e-6 else "no difference"


def comparison(bed: Bed, new: Results, old: Results) -> str:
    def losses(results: Results, draws: list[Draw]) -> Array:
        scores = np.array([results[draw].score for draw in draws])
        return bed.worse * (np.log(scores) if bed.relative else scores)

    def shown(change: tuple[float, float, float]) -> str:
        ends = bed.worse * np.array(change)
        if bed.relative:
            return _ranged(*np.where(np.isfinite(ends), np.expm1(ends), ends), form="+.1%")
        return _ranged(*ends + 0.0, form="+.3f")

    rows = []
    for name, draws in _grouped(bed, list(new)).items():
        changes = paired_changes(losses(new, draws), losses(old, draws))
        rows.append([name, *map(shown, changes)])
    heads = ["The typical draw", "The median", "The worst tenth"]
    verdicts = [f"{head}: {verdict(change)}." for head, change in zip(heads, changes, strict=True)]
    return f"{_table(['Change in', *heads], rows)}\n\nOver all draws. {' '.join(verdicts)}"
