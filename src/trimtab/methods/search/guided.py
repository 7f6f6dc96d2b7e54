"""The default search."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from trimtab.methods.search.base import SEARCHES, Candidate, Point, Space, Trial, aimed, weakest_of_each

_MILDER = 0.8
_MOST_CORRECTIONS = 3
_RACERS_PER_FINALIST = 3


def _best_first(points: Sequence[Point], scores: Iterable[float], budget: float) -> list[Point]:
    """Order the points by their scores, with all that are over the budget last.

    Otherwise a direction that is over the budget even at the weakest strength could crowd out one that is within it.
    """

    def rank(pair: tuple[Point, float]) -> tuple[bool, float]:
        point, score = pair
        return not point.kl <= budget, -score

    pairs = zip(points, np.nan_to_num(list(scores), nan=-np.inf), strict=True)
    return [point for point, _ in sorted(pairs, key=rank)]


def _candidates(points: Sequence[Point]) -> list[Candidate]:
    return [point.candidate for point in points]


def _predicted(trial: Trial, space: Space, guesses: Sequence[Candidate], *, rough: bool = False) -> list[Point]:
    """Each guess at the strength that should spend the budget, predicted from its KL on a few prompts."""
    kls = trial.quick_kl(guesses, rough=rough)
    points = []
    for (direction, strength), (_, guessed), kl in zip(aimed(trial, space, guesses, kls), guesses, kls, strict=True):
        predicted_kl = float(kl) * (strength / guessed) ** 2
        points.append(Point(direction, strength, math.nan, predicted_kl, math.nan, full=False))
    return points


def _racers(trial: Trial, space: Space, explored: Sequence[Point]) -> Sequence[Point]:
    """The best point in each band of depth, by a backward pass. With few points, or no such pass, all of them."""
    count = _RACERS_PER_FINALIST * space.finalists
    gains = trial.first_order(_candidates(explored)) if len(explored) > count else None
    if gains is None:
        return explored
    # Effects level off at different strengths at different depths, so a gradient can rank only near neighbours.
    bands = np.array_split(np.arange(len(explored)), count)
    return [_best_first([explored[index] for index in band], gains[band], space.budget)[0] for band in bands]


def _raced(trial: Trial, space: Space, racers: Sequence[Point]) -> list[Point]:
    """The racers with their effects on a few prompts."""
    # In early layers KL grows faster than the square, so the first prediction only showed where to measure again.
    entrants = _predicted(trial, space, _candidates(racers))
    effects = trial.quick_effect(_candidates(entrants)).tolist()
    return [replace(point, effect=effect) for point, effect in zip(entrants, effects, strict=True)]


def _measured_in_full(trial: Trial, space: Space, raced: Sequence[Point]) -> list[Point]:
    """The winners of the race, each at the strength that spends the budget, and the best also at a milder one."""
    ranked = _best_first(raced, [point.effect for point in raced], space.budget)
    winners = _candidates(ranked[: space.finalists + 1])
    winners = aimed(trial, space, winners, trial.kl(winners))
    milder = [
        (direction, max(float(f"{_MILDER * strength:.3g}"), trial.operation.weakest))
        for direction, strength in winners[: space.finalists]
    ]
    return trial.measure(list(dict.fromkeys(winners + milder)))


def _with_corrections(trial: Trial, space: Space, measured: Sequence[Point]) -> list[Point]:
    """The points, and weaker ones for each direction that has none within the budget."""
    points = list(measured)
    for _ in range(_MOST_CORRECTIONS):
        affordable = {point.direction for point in points if point.within(space.budget)}
        over_budget = [
            point
            for point in weakest_of_each(points)
            if point.direction not in affordable and point.strength > trial.operation.weakest
        ]
        if not over_budget:
            break
        lowered = [(point.direction, _MILDER * point.strength) for point in over_budget]
        points += trial.measure(aimed(trial, space, lowered, [point.kl for point in over_budget]))
    return points


@SEARCHES.register("guided")
class Guided:
    """Predict the strength that spends the budget, shortlist by a backward pass, race, and measure the best."""

    def explore(self, trial: Trial, space: Space) -> list[Point]:
        guesses = [(direction, trial.operation.first_try(direction)) for direction in space.directions]
        return _predicted(trial, space, guesses, rough=True)

    def refine(self, trial: Trial, space: Space, explored: Sequence[Point]) -> list[Point]:
        raced = _raced(trial, space, _racers(trial, space, explored))
        measured = _measured_in_full(trial, space, raced)
        return raced + _with_corrections(trial, space, measured)
