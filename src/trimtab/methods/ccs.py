"""Contrast-consistent search (Burns et al. 2022): a probe that is fitted with no labels.

Each example is a pair, such as one question with the answers Yes and No. Exactly one side of a pair is true.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

Side = Float[np.ndarray, "pairs width"]

_STARTS = 5
_PENALTY = 0.01
"""Without a penalty on the weights, any split of fewer pairs than dimensions would be a perfect fit."""


@dataclass(frozen=True)
class Consistent:
    """A fitted CCS probe."""

    weights: Float[np.ndarray, " width"]
    offset: Float[np.ndarray, " width"]
    """The mean difference between the two sides. It is removed, since it tells only which side is which."""

    def __call__(self, first: Side, second: Side) -> Float[np.ndarray, " pairs"]:
        """The sign tells which side of each pair is true. Without labels, CCS cannot know which sign means which."""
        return (first - second - self.offset) @ self.weights


def _loss_and_gradient(
    weights: Float[np.ndarray, " inputs"], sides: Float[np.ndarray, "2 pairs inputs"]
) -> tuple[float, Float[np.ndarray, " inputs"]]:
    from scipy.special import expit

    pairs = sides.shape[1]
    probability = expit(sides @ weights)
    inconsistency = probability.sum(axis=0) - 1
    doubt = probability.min(axis=0)
    loss = np.mean(inconsistency**2 + doubt**2) + _PENALTY * weights @ weights

    doubt_by_side = np.where(probability == doubt, doubt, 0)
    logit_gradient = 2 * (inconsistency + doubt_by_side) * probability * (1 - probability) / pairs
    gradient = np.tensordot(logit_gradient, sides, 2) + 2 * _PENALTY * weights
    return loss, gradient


def fit_ccs(first: Side, second: Side) -> Consistent:
    """Find the probe under which the two sides' probabilities sum to one, and are not both a half.

    The loss has several minima, so the best fit from a few random starts is kept.
    """
    from scipy.optimize import minimize

    sides = np.stack([first, second]).astype(np.float64)
    means = sides.mean(axis=1, keepdims=True)
    centred = sides - means
    scale = centred.std(axis=(0, 1)) + 1e-6 * np.abs(sides).mean() + 1e-12
    ones_for_the_bias = np.ones((2, len(first), 1))
    inputs = np.concatenate([centred / scale, ones_for_the_bias], axis=2)

    size = inputs.shape[2]
    starts = np.random.default_rng(0).standard_normal((_STARTS, size)) / np.sqrt(size)
    fits = [minimize(_loss_and_gradient, start, args=(inputs,), jac=True, method="L-BFGS-B") for start in starts]
    best = min(fits, key=lambda fit: fit.fun)
    first_mean, second_mean = means[:, 0]
    return Consistent(weights=best.x[:-1] / scale, offset=first_mean - second_mean)
