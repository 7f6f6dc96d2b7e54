import numpy as np

from trimtab.core.edit import Direction
from trimtab.methods.operations import Operation
from trimtab.methods.search.base import Point, Space
from trimtab.methods.search.joint import Joint


class Quadratic:
    """The effect is the total share that is ablated, and KL its square."""

    operation = Operation("ablate", "all", -1, 8)

    def measure(self, candidates):
        totals = [strength * sum(site.share for site in one.profile) for one, strength in candidates]
        return [Point(*one, total, total**2, 0, True) for one, total in zip(candidates, totals, strict=True)]


def test_trials_over_the_budget_are_scaled_down_to_it():
    directions = [Direction(layer, "-1", np.eye(4)[layer], 1) for layer in range(4)]
    points = Joint().refine(Quadratic(), Space(directions, None, 4, 3, 24, 0), [])
    scaled = [point for point in points if point.strength < 1]
    assert len(points) == 24
    assert all(point.within(4) for point in points)
    assert scaled
    assert all(point.kl > 3.2 for point in scaled)
