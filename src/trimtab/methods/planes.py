"""Find the plane in which labels lie on a circle or a line, without being told their order."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from jaxtyping import Float

from trimtab.methods.orders import Order, Shape

Means = Float[np.ndarray, "labels width"]

_COMPONENTS = 4
"""A plane is two of this many leading principal components. The first may hold something else, such as frequency."""
_ROUNDING = 1e-12
"""Means whose variance is less than this share of their squared length are the same."""


@dataclass(frozen=True, eq=False)
class Plane:
    axes: Float[np.ndarray, "2 width"]
    """Orthonormal rows."""
    centre: Float[np.ndarray, " width"]

    def coordinates(self, activations: Float[np.ndarray, "examples width"]) -> Float[np.ndarray, "examples 2"]:
        return (activations.astype(np.float64) - self.centre) @ self.axes.T


@dataclass(frozen=True, eq=False)
class FoundPlane:
    plane: Plane
    components: tuple[int, int]
    """The principal components that span it, counted from 1."""
    order: Order
    """The order that fits the train means best in this plane."""
    size: float
    """The share of the select means' whole variance that the shape holds, in that order."""


def find_plane(train: Means, select: Means, shape: Shape) -> FoundPlane:
    """The two principal components of the train means in which some order makes the largest shape.

    Nothing here depends on the order of the rows. So if a given order means nothing to the model, it is as likely to
    have any rank in this plane as any other, and a test against permutations is exact.
    """
    centre = train.mean(axis=0)
    _, _, components = np.linalg.svd(train - centre, full_matrices=False)
    variance = select.var(axis=0).sum()
    means_differ = variance > _ROUNDING * np.square(centre).sum()
    candidates = []
    for first, second in combinations(range(min(_COMPONENTS, len(components))), 2):
        plane = Plane(components[[first, second]].astype(np.float32), centre.astype(np.float32))
        order = shape.best_order(plane.coordinates(train))
        size = shape.size(plane.coordinates(select)[order]) / variance if means_differ else 0.0
        candidates.append(FoundPlane(plane, (first + 1, second + 1), order, float(size)))
    return max(candidates, key=lambda found: found.size)
