"""Searches that measure every candidate."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trimtab.core.edit import Direction
from trimtab.methods.operations import Operation
from trimtab.methods.search.base import SEARCHES, Point, Space, Trial


def _usual(operation: Operation, direction: Direction) -> list[float]:
    multiples = (0.5, 1, 2) if operation.kind == "ablate" else (0.5, 1, 2, 4, 8)
    return [multiple * operation.first_try(direction) for multiple in multiples]


@SEARCHES.register("grid")
class Grid:
    """Measure every direction at every strength."""

    def explore(self, trial: Trial, space: Space) -> list[Point]:
        return trial.measure([(d, s) for d in space.directions for s in space.strengths or _usual(trial.operation, d)])

    def refine(self, trial: Trial, space: Space, explored: Sequence[Point]) -> list[Point]:
        return []


@SEARCHES.register("remove_and_induce")
class RemoveAndInduce(Grid):
    """A direction counts only if adding it brings the behaviour about where it is absent (Arditi et al. 2024)."""

    def explore(self, trial: Trial, space: Space) -> list[Point]:
        leads = dict(zip(space.directions, np.nan_to_num(trial.induced(space.directions)).tolist(), strict=True))
        kept = [direction for direction, lead in leads.items() if lead > 0]
        points = super().explore(trial, replace(space, directions=kept)) if kept else []
        return points + [Point(d, 1, math.nan, math.nan, math.nan, False, -leads[d]) for d in leads if d not in kept]
