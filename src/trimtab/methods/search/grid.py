"""Searches that measure every candidate."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trimtab.core.edit import Direction
from trimtab.methods.operations import Operation
from trimtab.methods.search.base import SEARCHES, Point, Space, Trial


def _usual_strengths(operation: Operation, direction: Direction) -> list[float]:
    multiples = (0.5, 1, 2) if operation.kind == "ablate" else (0.5, 1, 2, 4, 8)
    return [multiple * operation.first_try(direction) for multiple in multiples]


@SEARCHES.register("grid")
class Grid:
    """Measure every direction at every strength."""

    def explore(self, trial: Trial, space: Space) -> list[Point]:
        candidates = [
            (direction, strength)
            for direction in space.directions
            for strength in space.strengths or _usual_strengths(trial.operation, direction)
        ]
        return trial.measure(candidates)

    def refine(self, trial: Trial, space: Space, explored: Sequence[Point]) -> list[Point]:
        return []


@SEARCHES.register("remove_and_induce")
class RemoveAndInduce(Grid):
    """A direction counts only if adding it brings the behaviour about where it is absent (Arditi et al. 2024)."""

    def explore(self, trial: Trial, space: Space) -> list[Point]:
        above_even_odds = np.nan_to_num(trial.induced(space.directions)).tolist()
        kept, ruled_out = [], []
        for direction, margin in zip(space.directions, above_even_odds, strict=True):
            if margin > 0:
                kept.append(direction)
            else:
                ruled_out.append(Point(direction, 1, math.nan, math.nan, math.nan, full=False, shortfall=-margin))
        measured = super().explore(trial, replace(space, directions=kept)) if kept else []
        return measured + ruled_out
