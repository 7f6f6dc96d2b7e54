"""Ways to explore layers and strengths on the select split."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from trimtab.core.edit import Direction
from trimtab.core.spec import Registry
from trimtab.methods.operations import Operation

Candidate = tuple[Direction, float]


@dataclass(frozen=True)
class Point:
    """A candidate and its measures. Only a point measured in `full` can be chosen."""

    direction: Direction
    strength: float
    effect: float
    """The shortlisting score's gain toward the goal."""
    kl: float
    first_token_kl: float
    full: bool

    def within(self, budget: float) -> bool:
        return self.full and self.kl <= budget and math.isfinite(self.effect)


class Trial(Protocol):
    """The select split, as a search sees it."""

    @property
    def operation(self) -> Operation: ...

    def quick_kl(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """Mean KL on a few prompts."""

    def quick_effect(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """The shortlisting score's gain on a few prompts."""

    def kl(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """Mean KL on all the prompts."""

    def measure(self, candidates: Sequence[Candidate]) -> list[Point]:
        """Both, on all the prompts."""


@dataclass(frozen=True)
class Space:
    directions: Sequence[Direction]
    strengths: Sequence[float] | None
    budget: float
    finalists: int


class Search(Protocol):
    def explore(self, trial: Trial, space: Space) -> list[Point]:
        """Called on parts of the directions, perhaps on different machines."""

    def refine(self, trial: Trial, space: Space, explored: Sequence[Point]) -> list[Point]:
        """Any further points, given those of every part."""


SEARCHES: Registry[type[Search]] = Registry("search")

_AIM = 0.9
"""The share of the budget to aim for, which leaves room for the prediction's error."""
_MILDER = 0.8
_CORRECTIONS = 3


def rescaled(strength: float, kl: float, target: float, operation: Operation) -> float:
    """The strength that would give the target KL, given that KL grows as its square."""
    factor = math.sqrt(target / max(kl, 1e-9)) if math.isfinite(kl) else 0.25
    return float(f"{min(max(strength * factor, operation.weakest), operation.strongest):.3g}")


@SEARCHES.register("grid")
class Grid:
    """Measure every direction at every strength."""

    def explore(self, trial: Trial, space: Space) -> list[Point]:
        usual = (0.05, 0.1, 0.2, 0.4, 0.8) if trial.operation.kind == "add" else (0.25, 0.5, 1.0)
        return trial.measure([(direction, s) for direction in space.directions for s in space.strengths or usual])

    def refine(self, trial: Trial, space: Space, explored: Sequence[Point]) -> list[Point]:
        return []


def _aimed(trial: Trial, space: Space, candidates: Sequence[Candidate], kls: Iterable[float]) -> list[Candidate]:
    pairs = zip(candidates, kls, strict=True)
    return [(d, rescaled(s, float(kl), _AIM * space.budget, trial.operation)) for (d, s), kl in pairs]


@SEARCHES.register("guided")
class Guided:
    """Predict the strength that spends the budget at each layer, race the layers there, and measure the best."""

    def explore(self, trial: Trial, space: Space) -> list[Point]:
        # Early layers' KL grows faster than the square, so a first guess only finds where to take the real measure.
        guesses = [(direction, trial.operation.first_try) for direction in space.directions]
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


def shortlist(points: Sequence[Point], budget: float, directions: int) -> list[Point]:
    """The best directions within the budget, each at its two best strengths."""
    chosen: dict[Direction, list[Point]] = {}
    for point in sorted((point for point in points if point.within(budget)), key=lambda p: -p.effect):
        chosen.setdefault(point.direction, []).append(point)
    return [point for own in list(chosen.values())[:directions] for point in own[:2]]
