"""The structures that are worth a law, each with its likeliest linear one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool
from torch import Tensor

from torchkrl.effort import effort
from torchkrl.models.memory.actuators import Curved, may_be_curved
from torchkrl.models.memory.curve import SEGMENTS
from torchkrl.models.memory.doubt import doubt_of
from torchkrl.models.memory.equations import Equations
from torchkrl.models.memory.lags import Lags
from torchkrl.models.memory.narx import Narx
from torchkrl.models.memory.search import DECISIVE, Found, Search, Span, best_of
from torchkrl.models.memory.series import Series

# With more readings than this, neither curves nor laws that bend are tried: they cost too much.
FEW_READINGS = 4
# An input acts within its row if that halves the errors after this share of its largest moves.
LARGEST_MOVES = 0.02
# The lower orders at which a law that bends is tried too.
SIMPLER_ORDERS = (0, 1, 2, 4)


class Structure(NamedTuple):
    """A linear model, the steps on which all are compared, and what the BIC adds to its misfit."""

    model: Narx
    used: Bool[Tensor, "row"]
    cost: float

    @classmethod
    def of(
        cls, model: Narx, used: Bool[Tensor, "row"], laws: Sequence[Found], cost: float = 0.0
    ) -> "Structure":
        for law, _, score in laws:
            cost += score - law.deviance + law.surprise @ law.surprise if score < np.inf else score
        return cls(model, used, cost)


class Structures(NamedTuple):
    """The likeliest, the likeliest with no curve, and those that may suit a law that bends.

    `within_row` are the inputs that seem to act on the readings of their own row.
    """

    best: Structure
    straight: Structure
    simpler: list[Structure]
    within_row: list[int]
    equations: Equations | None = None  # Those that were searched.


class _Searched:
    def __init__(self, equations: Equations, cost: float = 0.0) -> None:
        self.equations, self.cost = equations, cost
        self.searches = list(map(equations.search, range(equations.widest.readings)))
        self.by_order = [each.by_order(equations.widest.order) for each in self.searches]
        self.laws = list(map(best_of, self.by_order))
        self.score = cost + sum(each.score for each in self.laws)

    def structure(self, laws: Sequence[Found]) -> Structure:
        equations, groups = self.equations, self.equations.groups
        doubts = [
            doubt_of(
                law,
                [each for each in search.tried.values() if each.score >= law.score],
                search.sources[: len(groups)],
            )
            for law, search in zip(laws, self.searches, strict=True)
        ]
        model, owners = equations.model(laws), [k for k, group in enumerate(groups) for _ in group]
        scales = equations.scale[equations.first_tap :][: len(owners)]
        lags = replace(
            model.lags,
            dead_time_ranges=[[each.dead_times[k] for k in owners] for each in doubts],
            doubts=[each.factor for each in doubts],
            gain_doubts=[(each.weights[owners] / scales).tolist() for each in doubts],
        )
        return Structure.of(replace(model, lags=lags), equations.used, laws, self.cost)

    def simpler(self) -> Iterator[Structure]:
        """Extra lags help a linear law to imitate one that bends."""
        scores = {sum(each.score for each in self.laws)}
        for order in SIMPLER_ORDERS:
            laws = [best_of(each[: order + 1]) for each in self.by_order]
            if (score := sum(each.score for each in laws)) not in scores:
                scores.add(score)
                yield self.structure(laws)


def _whole(search: Search, order: int) -> Found:
    """It sees everything, as far back as its order."""
    law = search.rough(order)
    spans = tuple(Span(0, min(order + 1, len(source.columns))) for source in search.sources)
    return search.fit(law.polynomial, law.noise, spans, search.angle)


def _given(equations: Equations, order: int) -> Structure:
    laws = [_whole(equations.search(k), order) for k in range(equations.widest.readings)]
    model = equations.model(laws)
    whole = replace(model, lags=replace(model.lags, seen_states=(), seen_taps=()))
    return Structure.of(whole, equations.used, laws)


def given_structure(none: Lags, series: Series, order: int) -> Structures:
    """With so many past rows of everything."""
    found = _given(Equations.up_to(none, series, order, order), order)
    return Structures(found, found, [], [])


def _within_row(searched: _Searched) -> list[int]:
    """A controller's action follows its row's reading too, but not when the setpoint jumps."""
    equations, found = searched.equations, set()
    inputs = equations.widest.effects(equations.series.inputs)
    known = (equations.series.left > 1)[:, None]  # A stretch's last row has no action.
    moves = ((inputs.roll(-1, 0) - inputs) * known)[equations.used].cpu().numpy()
    for law in (each.law for each in searched.laws):
        for which, column in enumerate(law.unexplained(moves).T):
            weight = column @ law.innovations / (column @ column + 1e-100)
            left = law.innovations - weight * column
            largest = np.argsort(-abs(column))[: max(int(LARGEST_MOVES * len(column)), 5)]
            before, after = (
                each[largest] @ each[largest] / law.unit for each in (law.innovations, left)
            )
            if after < before / 2 - DECISIVE and which not in equations.prompt:
                found.add(which)
    return sorted(found)


def structures(
    none: Lags, series: Series, feedthrough: list[int], curves: bool = True
) -> Structures:
    longest = min(effort().longest_dead_time, series.typical_length // 4)
    most = effort().most_order
    order = min(max(-(-most // none.readings), min(most, 2)), longest)
    equations = Equations.up_to(none, series, order, longest, feedthrough)
    best = straight = _Searched(equations)
    few, simpler = none.readings <= FEW_READINGS, list[Structure]()
    if curves and few and may_be_curved(equations):
        curved = Curved(equations, straight.laws, np.zeros(none.actions * SEGMENTS)).fitted()
        if sum(each.score for each in curved.laws) + curved.cost < straight.score - DECISIVE:
            # The straight law took some of the curve's effect for a dead time.
            curved = Curved(equations, _Searched(curved.equations).laws, curved.logs).fitted()
            best = _Searched(curved.equations, curved.cost + DECISIVE)
    first = straight.structure(straight.laws)
    if few:
        simpler = [_given(equations, 0), *straight.simpler(), *[first] * (best is not straight)]
    chosen = first if best is straight else best.structure(best.laws)
    return Structures(chosen, first, simpler, _within_row(straight), equations)
