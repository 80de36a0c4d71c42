"""The order of one reading's linear law and its dead times, by the marginal likelihood.

That is taken in Schwarz's approximation, the BIC: each weight costs the logarithm of the steps.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torchkrl.models.memory.likelihood import Array, Equation, Law, Shape, slopes_of, solved

# Odds of about 150 to 1, as a deviance: very strong evidence, in the words of Kass and Raftery.
DECISIVE = 10.0
# So many of the choices that look best after one step are fitted in full.
FINALISTS = 3
MOST_ROUNDS = 6
# An input's weights cancel if their sum is under this share of their sizes.
CANCELLED = 0.1
# However long the log, a weight must cut the errors' variance by this share.
LEAST_GAIN = 0.01
# The errors of a free run are alike from step to step, and count as about so many.
INDEPENDENT_ERRORS = 100
# With fewer steps than this for each weight, the approximation fails.
STEPS_PER_WEIGHT = 4


class Source(NamedTuple):
    """An input or another reading. `columns[k]` are those of `known` that hold it k rows back.

    A law sees it from a dead time of up to `latest` on, and for at least `fewest` rows.
    """

    columns: Sequence[Sequence[int]]
    latest: int
    fewest: int

    def seen(self, span: "Span") -> list[int]:
        return [column for row in self.columns[span.dead : sum(span)] for column in row]


class Span(NamedTuple):
    dead: int
    rows: int


Spans = tuple[Span, ...]


class Found(NamedTuple):
    """Less `score` is better."""

    law: Law
    spans: Spans
    score: float


def price_of_a_weight(steps: int, as_runs: bool = False) -> float:
    """As a deviance."""
    if as_runs:
        return math.log(steps) * max(steps / INDEPENDENT_ERRORS, 1)
    return max(math.log(steps), LEAST_GAIN * steps)


def best_of(found: Sequence[Found]) -> Found:
    return min(found, key=lambda each: each.score)


class Search:
    """Every law is fitted on the same steps, so that their likelihoods compare.

    `tried` keeps the best fit of each shape. An angle `integrates` by its nature.
    """

    def __init__(self, equation: Equation, sources: Sequence[Source], angle: bool = False) -> None:
        self.equation, self.sources, self.angle = equation, sources, angle
        steps = len(equation.left)
        self.price = price_of_a_weight(steps, equation.as_runs)
        self.tried: dict[Shape, Found] = {}

    def _cost(self, source: Source, span: Span) -> float:
        """A dead time's prior falls with its length, or one of the many would fit by chance."""
        return self.price * len(source.seen(span)) + 2.5 * math.log(1 + span.dead)

    def _is_odd(self, law: Law, spans: Spans) -> bool:
        """Whether it is unstable, or has an integrator that no input drives.

        Few plants are either, and both can imitate a load.
        """
        pairs = list(zip(self.sources, spans, strict=True))
        if law.deviance == math.inf or law.radius > 1 or self.angle or not law.shape.integrates:
            return law.radius > 1
        ends = np.cumsum([len(source.seen(span)) for source, span in pairs])
        each = np.split(law.weights[1:], ends[:-1])
        return all(abs(own.sum()) <= CANCELLED * abs(own).sum() for own in each)

    def fit(self, polynomial: Array, noise: Array, spans: Spans, integrates: bool) -> Found:
        """From this start. An odd law needs decisive evidence."""
        pairs = list(zip(self.sources, spans, strict=True))
        columns = 0, *(column for source, span in pairs for column in source.seen(span))
        shape = Shape(len(polynomial) - 2, integrates, columns)
        laws = [Law(self.equation, shape, slopes_of(polynomial, integrates), noise).fitted()]
        if laws[0].radius > 1:
            poles = np.roots(laws[0].polynomial)
            mirrored = np.poly(poles / np.abs(poles).clip(1) ** 2).real
            laws.append(laws[0].at(slopes_of(mirrored, integrates), noise).fitted(stable=True))
        weights = len(laws[0].slopes) + len(columns)
        cost = self.price * len(laws[0].slopes) + sum(self._cost(*pair) for pair in pairs)
        cost += self.price * max(STEPS_PER_WEIGHT * weights - len(self.equation.left), 0)
        found = [
            Found(law, spans, law.deviance + cost + DECISIVE * self._is_odd(law, spans))
            for law in laws
        ]
        self.tried[shape] = best_of([self.tried.get(shape, found[0]), *found])
        return self.tried[shape]

    def again(self, found: Found) -> Found:
        """A law of another equation, fitted to this one."""
        law = found.law
        return self.fit(law.polynomial, law.noise, found.spans, law.shape.integrates)

    def _options(self, source: Source, order: int) -> Iterator[list[Span]]:
        """In groups of one size."""
        for rows in range(source.fewest, order + 3):
            last = min(source.latest, len(source.columns) - rows) if rows else 0
            if last >= 0:
                yield [Span(dead, rows) for dead in range(last + 1)]

    def _promising(self, found: Found) -> list[Spans]:
        """Other spans, by what one step of Gauss and Newton would make of each."""
        law, spans, steps = found.law, list(found.spans), len(self.equation.left)
        known = law.whitened(self.equation.known)
        target = law.innovations + law.white @ law.weights
        columns = np.column_stack([known, law.by_slopes, target])
        gram = columns.T @ columns
        gram += np.diag(1e-11 * gram.diagonal() + 1e-30)
        own, floor = range(known.shape[1], len(gram) - 1), self.equation.floor / law.volume**2
        ranked: list[tuple[float, Spans]] = []
        for index, source in enumerate(self.sources):
            others = [
                pair for i, pair in enumerate(zip(self.sources, spans, strict=True)) if i != index
            ]
            kept = [0, *own, *(column for each, span in others for column in each.seen(span))]
            free = [*(column for row in source.columns for column in row), len(gram) - 1]
            shared, place = gram[np.ix_(kept, free)], np.zeros(len(gram), int)
            rest = gram[np.ix_(free, free)] - shared.T @ solved(gram[np.ix_(kept, kept)], shared)
            place[free] = range(len(free))
            base, scored = sum(self._cost(*pair) for pair in others), []
            for group in self._options(source, law.shape.order):
                seen = place[np.array([source.seen(span) for span in group], int)]
                pulls = rest[seen, -1]
                blocks = rest[seen[:, :, None], seen[:, None]]
                gains = (pulls * np.linalg.solve(blocks, pulls[..., None])[..., 0]).sum(1)
                deviances = steps * np.log((rest[-1, -1] - gains).clip(0) / steps + floor)
                scored += [
                    (deviance + base + self._cost(source, span), span)
                    for deviance, span in zip(deviances, group, strict=True)
                ]
            scored.sort()
            spans[index] = scored[0][1]
            ranked += [
                (score, (*spans[:index], span, *spans[index + 1 :]))
                for score, span in scored[: FINALISTS + 1]
            ]
        return list(dict.fromkeys(each for _, each in sorted(ranked)))

    def timed(self, found: Found) -> Found:
        """With the likeliest spans for its order."""
        done = {found.spans}
        for _ in range(MOST_ROUNDS * (found.score < math.inf)):
            before = found
            for spans in self._promising(found)[:FINALISTS]:
                if spans not in done:
                    done.add(spans)
                    found = best_of([found, self.again(before._replace(spans=spans))])
            if found is before:
                break
        return found

    def rough(self, order: int) -> Law:
        """From least squares on all that is known, which no wrong dead time can mislead."""
        equation, steps = self.equation, len(self.equation.left)
        rows = max(steps // (STEPS_PER_WEIGHT * len(self.sources)), 1)
        columns = (column for source in self.sources for column in source.seen(Span(0, rows)))
        shape = Shape(order, self.angle, (0, *columns))
        noise = np.array([8.0, 0.0, math.log(steps / 2)])
        law = Law(
            replace(equation, as_runs=False), shape, np.zeros(order + 1 - self.angle), noise
        ).fitted(1)
        return law.with_likeliest_noise().fitted(4)

    def _from(self, law: Law, spans: Spans) -> Found:
        if law.deviance == math.inf:
            return Found(law, spans, math.inf)
        spans = self._promising(Found(law, spans, 0.0))[0]
        return self.timed(self.fit(law.polynomial, law.noise, spans, law.shape.integrates))

    def _raised(self, found: Found) -> Found:
        """With one more lag, which takes the place of some dead time."""
        law, polynomial = found.law, np.convolve(found.law.polynomial, [1, -0.6])
        shape = law.shape._replace(order=law.shape.order + 1, integrates=self.angle)
        start = Law(self.equation, shape, slopes_of(polynomial, self.angle), law.noise)
        return self._from(start.with_likeliest_noise(), found.spans)

    def _integrating(self, found: Found) -> Found:
        """With its pole that is nearest to 1 put there."""
        poles = np.roots(found.law.polynomial).astype(complex)
        poles[np.abs(poles - 1).argmin()] = 1
        return self.fit(np.poly(poles).real, found.law.noise, found.spans, True)

    def _or_integrating(self, found: Found) -> Found:
        if self.angle or (other := self._integrating(found)).score > found.score + DECISIVE:
            return found
        return best_of([found, self.timed(other)])

    def by_order(self, most: int) -> list[Found]:
        """The best law of each order, until two in a row have gained nothing."""
        spans, bests = tuple(Span(0, source.fewest) for source in self.sources), list[Found]()
        for order in range(most + 1):
            found = self._from(self.rough(order), bests[-1].spans if bests else spans)
            if bests:
                found = best_of([found, self._raised(bests[-1])])
            bests.append(self._or_integrating(found))
            if best_of(bests).law.shape.order <= order - 2:
                break
        return bests
