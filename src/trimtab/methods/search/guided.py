"""The default search."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from trimtab.methods.search.base import SEARCHES, Candidate, Point, Space, Trial, rescaled

_AIM = 0.9
"""The share of the budget to aim for, which leaves room for the prediction's error."""
_MILDER = 0.8
_CORRECTIONS = 3


def _aimed(trial: Trial, space: Space, candidates: Sequence[Candidate], kls: Iterable[float]) -> list[Candidate]:
    pairs = zip(candidates, kls, strict=True)
    return [(d, rescaled((d, s), float(kl), _AIM * space.budget, trial.operation)) for (d, s), kl in pairs]


@SEARCHES.register("guided")
class Guided:
    """Predict the strength that spends the budget at each layer, race the layers there, and measure the best."""

    def explore(self, trial: Trial, space: Space) -> list[Point]:
        # Early layers' KL grows faster than the square, so a first guess only finds where to take the real measure.
        guesses = [(direction, trial.operation.first_try(direction)) for direction in space.directions]
        probes = _aimed(trial, space, guesses, trial.quick_kl(guesses))
        entrants = _aimed(trial, space, probes, kls := trial.quick_kl(probes))
        measures = zip(entrants, probes, trial.quick_effect(entrants), kls, strict=True)
        return [
            Point(direction, strength, float(effect), float(kl) * (strength / probed) ** 2, math.nan, False)
            for (direction, strength), (_, probed), effect, kl in measures
        ]

    def refine(self, trial: Trial, space: Space, explored: Sequence[Point]) -> list[Point]:
        least = trial.operation.weakest
        # A direction that is over budget even at the weakest strength must not crowd out one that is within it.
        ranked = sorted(explored, key=lambda p: (not p.kl <= space.budget, -np.nan_to_num(p.effect, nan=-np.inf)))
        survivors = [(point.direction, point.strength) for point in ranked[: space.finalists + 2]]
        survivors = _aimed(trial, space, survivors, trial.kl(survivors))
        milder = [(d, max(float(f"{_MILDER * s:.3g}"), least)) for d, s in survivors]
        points = trial.measure(list(dict.fromkeys(survivors + milder)))
        for _ in range(_CORRECTIONS):
            safe = {point.direction for point in points if point.within(space.budget)}
            weakest = {point.direction: point for point in sorted(points, key=lambda p: -p.strength)}
            if not (over := [p for p in weakest.values() if p.direction not in safe and p.strength > least]):
                break
            lowered = [(point.direction, _MILDER * point.strength) for point in over]
            points += trial.measure(_aimed(trial, space, lowered, [point.kl for point in over]))
        return points
