"""How well points in a plane follow an order, round a circle or along a line.

An order lists the indices of the points. The points that it lists are regressed on evenly spaced places on the shape,
so the shape may be turned, mirrored and stretched. Orders that differ only in their direction, or on a circle in their
start, therefore fit alike, and count as one.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import permutations

import numpy as np
from jaxtyping import Float, Int

Points = Float[np.ndarray, "labels 2"]
Order = Int[np.ndarray, " labels"]
Orders = Int[np.ndarray, "orders labels"]

_MOST_ORDERS_SEARCHED = 20_160
_MOST_REASSIGNMENTS = 20
_TIE = 1e-9
_LEAST_VARIANCE = 1e-20
"""Any less is rounding error."""


@cache
def _every_order(labels: int, cyclic: bool) -> Orders:
    """Each distinct order once. The first is 0, 1, 2 and so on."""
    if cyclic:
        return np.array([(0, *rest) for rest in permutations(range(1, labels)) if rest[0] < rest[-1]])
    return np.array([order for order in permutations(range(labels)) if order[0] < order[-1]])


@dataclass(frozen=True)
class Shape:
    """A circle, or a line that may bend once, with a place for each label."""

    labels: int
    cyclic: bool

    @property
    def name(self) -> str:
        return "circle" if self.cyclic else "line"

    @property
    def distinct_orders(self) -> int:
        return math.factorial(self.labels - self.cyclic) // 2

    def at(self, positions: Float[np.ndarray, " positions"]) -> Float[np.ndarray, "positions 2"]:
        """The coordinates of positions on the shape. The labels stand at 0, 1, 2 and so on."""
        if self.cyclic:
            angles = 2 * np.pi * positions / self.labels
            return np.stack([np.cos(angles), np.sin(angles)], axis=1)
        from_the_middle = positions - (self.labels - 1) / 2
        mean_square = (self.labels**2 - 1) / 12
        return np.stack([from_the_middle, from_the_middle**2 - mean_square], axis=1)

    @cached_property
    def places(self) -> Points:
        """The coordinates of the labels. The two columns are orthogonal, and each sums to zero."""
        return self.at(np.arange(self.labels))

    @cached_property
    def _unit_places(self) -> Points:
        return self.places / np.linalg.norm(self.places, axis=0)

    def stretch(self, points: Points) -> Float[np.ndarray, "2 2"]:
        """The linear map that takes the places closest to these points, once those are centred."""
        return np.linalg.lstsq(self.places, points, rcond=None)[0]

    def explained(self, points: Points, orders: Orders) -> Float[np.ndarray, " orders"]:
        """The variance of the points that the shape explains in each order."""
        return np.square(self._unit_places.T @ points[orders]).sum(axis=(1, 2)) / self.labels

    def size(self, points: Points) -> float:
        """The variance of the shape that fits these points in their order.

        An ellipse counts as the largest circle within it, so that one long axis cannot pass for a circle.
        """
        variances = np.linalg.svd(self._unit_places.T @ points, compute_uv=False) ** 2 / self.labels
        return float(2 * variances.min() if self.cyclic else variances.sum())

    def best_order(self, points: Points) -> Order:
        """The order that fits best. Where there are too many to try, it is the best that a local search finds."""
        if self.distinct_orders <= _MOST_ORDERS_SEARCHED:
            orders = _every_order(self.labels, self.cyclic)
        else:
            orders = np.array([self._improved(points, start) for start in self._starts(points)])
        return self.standard_form(orders[self.explained(points, orders).argmax()])

    def _starts(self, points: Points) -> list[Order]:
        """The points by their angle and along each axis. A bent line may begin at either side of its widest gap."""
        round_points, _, _ = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)
        angles = np.arctan2(round_points[:, 1], round_points[:, 0])
        by_angle = angles.argsort()
        gaps = np.diff(angles[by_angle], prepend=angles.max() - 2 * np.pi)
        return [np.roll(by_angle, -gaps.argmax()), *round_points.argsort(axis=0).T]

    def _improved(self, points: Points, order: Order) -> Order:
        """Fit the shape, give each place its nearest free point, and repeat. No step can worsen the fit."""
        from scipy.optimize import linear_sum_assignment

        for _ in range(_MOST_REASSIGNMENTS):
            fitted = self.places @ self.stretch(points[order])
            _, reassigned = linear_sum_assignment(fitted @ points.T, maximize=True)
            if np.array_equal(reassigned, order):
                break
            order = reassigned
        return order

    def standard_form(self, order: Order) -> Order:
        """The same order, written so that 0, 1, 2 and so on is its own standard form."""
        if not self.cyclic:
            return order if order[0] < order[-1] else order[::-1]
        order = np.roll(order, -order.argmin())
        return order if order[1] < order[-1] else np.roll(order[::-1], 1)

    def other_orders(self, most: int, seed: int) -> Orders:
        """Every order but 0, 1, 2 and so on. If those are more than `most`, that many random ones."""
        if self.distinct_orders - 1 <= most:
            return _every_order(self.labels, self.cyclic)[1:]
        return np.random.default_rng(seed).permuted(np.tile(np.arange(self.labels), (most, 1)), axis=1)


def label_means(
    values: Float[np.ndarray, "examples width"], labels: Int[np.ndarray, " examples"], count: int
) -> Float[np.ndarray, "labels width"]:
    """The mean of each label's examples. Every label must have one."""
    is_of_label = labels == np.arange(count)[:, None]
    return is_of_label @ values.astype(np.float64) / is_of_label.sum(axis=1, keepdims=True)


@dataclass(frozen=True)
class LabelledPoints:
    """Examples in a plane. A label is its place in the order that is tested."""

    points: Float[np.ndarray, "examples 2"]
    labels: Int[np.ndarray, " examples"]
    shape: Shape

    @cached_property
    def means(self) -> Points:
        return label_means(self.points, self.labels, self.shape.labels)

    def _mean_square_from(self, others: Float[np.ndarray, "#examples 2"]) -> float:
        """The mean squared distance of the examples from other points. Every label weighs the same."""
        return float(label_means(np.square(self.points - others), self.labels, self.shape.labels).mean(axis=0).sum())

    @cached_property
    def _variance(self) -> float:
        return max(self._mean_square_from(self.means.mean(axis=0, keepdims=True)), _LEAST_VARIANCE)

    def fits(self, orders: Orders) -> Float[np.ndarray, " orders"]:
        """The share of the examples' variance that the shape explains in each order."""
        return self.shape.explained(self.means, orders) / self._variance

    def share_explained_by(self, predicted: Float[np.ndarray, "examples 2"]) -> float:
        """The share of the examples' variance that a prediction of each point explains, which is at least 0."""
        return max(1 - self._mean_square_from(predicted) / self._variance, 0)

    @property
    def fit(self) -> float:
        """The fit of the order that is tested."""
        return float(self.fits(np.arange(self.shape.labels)[None])[0])

    def _resample(self, drawn: Int[np.ndarray, " drawn"]) -> tuple["LabelledPoints", Int[np.ndarray, " kept"]]:
        """Some examples, and their indices. A label that was not drawn keeps all of its own."""
        is_drawn = np.bincount(self.labels[drawn], minlength=self.shape.labels) > 0
        kept = np.concatenate([drawn, np.flatnonzero(~is_drawn[self.labels])])
        return LabelledPoints(self.points[kept], self.labels[kept], self.shape), kept

    def fit_of(self, drawn: Int[np.ndarray, " drawn"]) -> float:
        """The fit on a resample of the examples."""
        resample, _ = self._resample(drawn)
        return resample.fit

    def lead_over(self, predicted: Float[np.ndarray, "examples 2"], drawn: Int[np.ndarray, " drawn"]) -> float:
        """On a resample, the fit less the share that a rival's prediction of each point explains."""
        resample, kept = self._resample(drawn)
        return resample.fit - resample.share_explained_by(predicted[kept])

    def rank_among(self, others: Orders) -> int:
        """1 if the order that is tested fits better than all these. Ties count against it."""
        return 1 + int((self.fits(others) >= self.fit - _TIE).sum())
