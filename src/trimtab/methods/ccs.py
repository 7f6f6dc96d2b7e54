"""Contrast-consistent search (Burns et al. 2022): a probe that is fitted with no labels."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

Side = Float[np.ndarray, "pairs width"]

_STARTS = 5


@dataclass(frozen=True)
class Consistent:
    weights: Float[np.ndarray, " width"]
    offset: Float[np.ndarray, " width"]
    """The mean difference between the two sides, which tells only which is which."""

    def __call__(self, first: Side, second: Side) -> Float[np.ndarray, " pairs"]:
        """Positive where the first side is the true one, or throughout the other way round."""
        return (first - second - self.offset) @ self.weights


def fit_ccs(first: Side, second: Side) -> Consistent:
    """The two sides' probabilities should sum to one, and not both be a half."""
    from scipy.optimize import minimize
    from scipy.special import expit

    sides = np.stack([first, second]).astype(np.float64)
    means = sides.mean(axis=1, keepdims=True)
    scale = (sides - means).std(axis=(0, 1)) + 1e-6 * np.abs(sides).mean() + 1e-12
    standard = np.concatenate([(sides - means) / scale, np.ones((2, len(first), 1))], axis=2)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        p = expit(standard @ weights)
        gap, lower = p.sum(axis=0) - 1, p.min(axis=0)
        slopes = 2 * (gap + lower * (p == lower)) * p * (1 - p) / len(first)
        # Without the penalty, any split of fewer pairs than dimensions is a perfect fit.
        return np.mean(gap**2 + lower**2) + 0.01 * weights @ weights, np.tensordot(slopes, standard, 2) + 0.02 * weights

    starts = np.random.default_rng(0).standard_normal((_STARTS, standard.shape[2])) / np.sqrt(standard.shape[2])
    best = min((minimize(loss, start, jac=True, method="L-BFGS-B") for start in starts), key=lambda fit: fit.fun)
    return Consistent(best.x[:-1] / scale, (means[0] - means[1])[0])
