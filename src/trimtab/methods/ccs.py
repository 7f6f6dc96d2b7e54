"""Contrast-consistent search (Burns et al. 2022): a probe that is fitted with no labels.

Each example is a pair, such as one question with the answers Yes and No. Exactly one side of a pair is true.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

Side = Float[np.ndarray, "pairs width"]


@dataclass(frozen=True)
class Consistent:
    """A fitted CCS probe."""

    weights: Float[np.ndarray, " width"]
    offset: Float[np.ndarray, " width"]
    """The mean difference between the two sides. It is removed, since it tells only which side is which."""

    def __call__(self, first: Side, second: Side) -> Float[np.ndarray, " pairs"]:
        """The sign tells which side of each pair is true. Without labels, CCS cannot know which sign means which."""
        return (first - second - self.offset) @ self.weights


def fit_ccs(first: Side, second: Side, device: str = "cpu") -> Consistent:
    """Find the probe under which the two sides' probabilities sum to one, and are not both a half."""
    from trimtab.methods.solvers.ccs import solve_ccs

    sides = np.stack([first, second]).astype(np.float64)
    means = sides.mean(axis=1, keepdims=True)
    centred = sides - means
    scale = centred.std(axis=(0, 1)) + 1e-6 * np.abs(sides).mean() + 1e-12
    ones_for_the_bias = np.ones((2, len(first), 1))
    inputs = np.concatenate([centred / scale, ones_for_the_bias], axis=2)

    weights = solve_ccs(inputs, device)[:-1]
    first_mean, second_mean = means[:, 0]
    return Consistent(weights=weights / scale, offset=first_mean - second_mean)
