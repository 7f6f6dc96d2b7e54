"""The default search."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from trimtab.methods.search.base import SEARCHES, Candidate, Point, Space, Trial, aimed

_MILDER = 0.8
_CORRECTIONS = 3
_RACERS = 3
"""For each finalist."""


def _best_first(points: Sequence[Point], scores: Iterable[float], budget: float) -> list[Point]:
    """A direction that is over budget even at the weakest strength must not crowd out one that is within it."""
    pairs = zip(points, np.nan_to_num(list(scores), nan=-np.inf), strict=True)
    return [point for point, _ in sorted(pairs, key=lambda pair: (not pair[0].kl <= budget, -pair[1]))]


def _candidates(points: Sequence[Point]) -> list[Candidate]:
    return [(point.direction, point.strength) for point in points]


def _predicted(trial: Trial, space: Space, guesses: Sequence[Candidate], *, rough: bool = False) -> list[Point]:
    """At the strength that should spend the budget, from one measure of KL on a few prompts."""
    kls = trial.quick_kl(guesses, rough=rough)
    measures = zip(aimed(trial, space, guesses, kls), guesses, kls, strict=True)
    return [
        Point(direction, strength, math.nan, float(kl) * (strength / guessed) ** 2, math.nan, False)
        for (direction, strength), (_, guessed), kl in measures
    ]


@SEARCHES.register("guided")
class Guided:
    """Predict the strength that spends the budget, shortlist by a backward pass, race, and measure the best."""

    def explore(self, trial: Trial, space: Space) -> list[Point]:
        return _predicted(trial, space, [(one, trial.operation.first_try(one)) for one in space.directions], rough=True)

    def refine(self, trial: Trial, space: Space, explored: Sequence[Point]) -> list[Point]:
        least, racers = trial.operation.weakest, _RACERS * space.finalists
        if len(explored) > racers and (gains := trial.first_order(_candidates(explored))) is not None:
            # Effects level off at different strengths at different depths, so a slope only ranks near neighbours.
            bands = np.array_split(np.arange(len(explored)), racers)
            explored = [_best_first([explored[i] for i in band], gains[band], space.budget)[0] for band in bands]
        # Early layers' KL grows faster than the square, so the first guess only found where to take a real measure.
        entrants = _predicted(trial, space, _candidates(explored))
        effects = trial.quick_effect(_candidates(entrants)).tolist()
        raced = [replace(point, effect=effect) for point, effect in zip(entrants, effects, strict=True)]
        survivors = _candidates(_best_first(raced, effects, space.budget)[: space.finalists + 1])
        survivors = aimed(trial, space, survivors, trial.kl(survivors))
        milder = [(d, max(float(f"{_MILDER * s:.3g}"), least)) for d, s in survivors[: space.finalists]]
        points = trial.measure(list(dict.fromkeys(survivors + milder)))
        for _ in range(_CORRECTIONS):
            safe = {point.direction for point in points if point.within(space.budget)}
            weakest = {point.direction: point for point in sorted(points, key=lambda p: -p.strength)}
            if not (over := [p for p in weakest.values() if p.direction not in safe and p.strength > least]):
                break
            lowered = [(point.direction, _MILDER * point.strength) for point in over]
            points += trial.measure(aimed(trial, space, lowered, [point.kl for point in over]))
        return raced + points
