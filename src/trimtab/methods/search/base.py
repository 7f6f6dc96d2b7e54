"""What a search sees, and what it returns."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from trimtab.core.edit import Direction
from trimtab.core.spec import Registry
from trimtab.methods.operations import Operation

Candidate = tuple[Direction, float]
"""A direction and a strength."""

SHARE_OF_THE_BUDGET = 0.9
"""The share of the budget to aim for, which leaves room for the prediction's error."""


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
    shortfall: float | None = None
    """For a direction that was ruled out, how far below even odds the behaviour stayed when it was added."""

    @property
    def candidate(self) -> Candidate:
        return self.direction, self.strength

    def within(self, budget: float) -> bool:
        """Whether the candidate can be chosen under this KL budget."""
        return self.full and self.kl <= budget and math.isfinite(self.effect)


class Trial(Protocol):
    """The select split, as a search sees it."""

    @property
    def operation(self) -> Operation: ...

    def quick_kl(self, candidates: Sequence[Candidate], *, rough: bool = False) -> np.ndarray:
        """Mean KL on a few prompts. A `rough` measure uses half as many."""

    def quick_effect(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """The shortlisting score's gain on a few prompts."""

    def first_order(self, candidates: Sequence[Candidate]) -> np.ndarray | None:
        """The gain in the pairs' margin, as one backward pass predicts it. None where there are no pairs."""

    def kl(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """Mean KL on all the prompts."""

    def measure(self, candidates: Sequence[Candidate]) -> list[Point]:
        """The shortlisting score's gain and the KL, each on all the prompts."""

    def induced(self, directions: Sequence[Direction]) -> np.ndarray:
        """How far above even odds the behaviour is on prompts that lack it, with each direction added unscaled."""


@dataclass(frozen=True)
class Space:
    """What a search may try, and its limits."""

    directions: Sequence[Direction]
    strengths: Sequence[float] | None
    budget: float
    finalists: int
    trials: int
    seed: int


class Search(Protocol):
    """A way to find good candidates, in two steps."""

    def explore(self, trial: Trial, space: Space) -> list[Point]:
        """Measure some of the directions. It is called once for each batch, perhaps on different machines."""

    def refine(self, trial: Trial, space: Space, explored: Sequence[Point]) -> list[Point]:
        """Measure any further candidates, given the points of every batch."""


SEARCHES: Registry[type[Search]] = Registry("search")


def rescaled(candidate: Candidate, kl: float, target: float, operation: Operation) -> float:
    """The strength that would give the target KL, given that KL grows as the square of strength."""
    direction, strength = candidate
    factor = math.sqrt(target / max(kl, 1e-9)) if math.isfinite(kl) else 0.25
    allowed = min(max(strength * factor, operation.weakest), operation.strongest(direction))
    return float(f"{allowed:.3g}")


def aimed(trial: Trial, space: Space, candidates: Sequence[Candidate], kls: Iterable[float]) -> list[Candidate]:
    """Each candidate at the strength that should spend the KL budget, given its KL now."""
    target = SHARE_OF_THE_BUDGET * space.budget
    return [
        (direction, rescaled((direction, strength), float(kl), target, trial.operation))
        for (direction, strength), kl in zip(candidates, kls, strict=True)
    ]


def shortlist(points: Sequence[Point], budget: float, directions: int) -> list[Point]:
    """The best directions within the budget, each at its two best strengths."""
    affordable = [point for point in points if point.within(budget)]
    by_direction: dict[Direction, list[Point]] = {}
    for point in sorted(affordable, key=lambda point: -point.effect):
        by_direction.setdefault(point.direction, []).append(point)
    best = list(by_direction.values())[:directions]
    return [point for own in best for point in own[:2]]


def weakest_of_each(points: Sequence[Point]) -> list[Point]:
    """For each direction, its point with the lowest strength."""
    strongest_first = sorted(points, key=lambda point: -point.strength)
    return list({point.direction: point for point in strongest_first}.values())
