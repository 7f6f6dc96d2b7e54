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

_AIM = 0.9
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
    """Where a search ruled it out, by how much adding it failed to make the behaviour likelier than not."""

    @property
    def candidate(self) -> Candidate:
        return self.direction, self.strength

    def within(self, budget: float) -> bool:
        return self.full and self.kl <= budget and math.isfinite(self.effect)


class Trial(Protocol):
    """The select split, as a search sees it."""

    @property
    def operation(self) -> Operation: ...

    def quick_kl(self, candidates: Sequence[Candidate], *, rough: bool = False) -> np.ndarray:
        """Mean KL on a few prompts, or on half as many."""

    def quick_effect(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """The shortlisting score's gain on a few prompts."""

    def first_order(self, candidates: Sequence[Candidate]) -> np.ndarray | None:
        """The gain in the pairs' margin, as one backward pass predicts it. None where there are no pairs."""

    def kl(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """Mean KL on all the prompts."""

    def measure(self, candidates: Sequence[Candidate]) -> list[Point]:
        """Both, on all the prompts."""

    def induced(self, directions: Sequence[Direction]) -> np.ndarray:
        """The score's lead over even odds, on prompts that lack the behaviour, when each is added at its own length."""


@dataclass(frozen=True)
class Space:
    directions: Sequence[Direction]
    strengths: Sequence[float] | None
    budget: float
    finalists: int
    trials: int
    seed: int


class Search(Protocol):
    def explore(self, trial: Trial, space: Space) -> list[Point]:
        """Called on parts of the directions, perhaps on different machines."""

    def refine(self, trial: Trial, space: Space, explored: Sequence[Point]) -> list[Point]:
        """Any further points, given those of every part."""


SEARCHES: Registry[type[Search]] = Registry("search")


def rescaled(candidate: Candidate, kl: float, target: float, operation: Operation) -> float:
    """The strength that would give the target KL, given that KL grows as its square."""
    direction, strength = candidate
    factor = math.sqrt(target / max(kl, 1e-9)) if math.isfinite(kl) else 0.25
    return float(f"{min(max(strength * factor, operation.weakest), operation.strongest(direction)):.3g}")


def aimed(trial: Trial, space: Space, candidates: Sequence[Candidate], kls: Iterable[float]) -> list[Candidate]:
    """Each at the strength that should spend the budget."""
    pairs = zip(candidates, kls, strict=True)
    return [(d, rescaled((d, s), float(kl), _AIM * space.budget, trial.operation)) for (d, s), kl in pairs]


def shortlist(points: Sequence[Point], budget: float, directions: int) -> list[Point]:
    """The best directions within the budget, each at its two best strengths."""
    chosen: dict[Direction, list[Point]] = {}
    for point in sorted((point for point in points if point.within(budget)), key=lambda p: -p.effect):
        chosen.setdefault(point.direction, []).append(point)
    return [point for own in list(chosen.values())[:directions] for point in own[:2]]
