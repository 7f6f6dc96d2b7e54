"""Random directions to compare an edit with."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from trimtab.core.edit import Direction, units_of
from trimtab.methods.extractors import Contrast


def random_units(train: Contrast, count: int, generator: np.random.Generator) -> Float[np.ndarray, "count width"]:
    """Unit vectors that follow the activations' covariance within each class.

    A direction fitted to two classes that do not differ is such a draw, which is what makes the placebo p calibrated.
    Isotropic ones are too easy to beat when added, and remove almost nothing when ablated. The total covariance is
    dominated by the concept itself, so draws from it would be noisy copies of the real direction.
    """
    sides = (side for side in (train.positive, train.negative) if len(side))
    centred = np.concatenate([side - side.mean(axis=0, dtype=np.float64) for side in sides])
    if np.abs(centred).max() > 1e-5 * np.abs(train.activations).max():
        vectors = generator.standard_normal((count, len(centred))) @ centred
    else:  # Each class is one point.
        vectors = generator.standard_normal((count, centred.shape[1]))
    return units_of(vectors)


def random_like(real: Direction, at: Callable[[int], Contrast], count: int, seed: int) -> list[Direction]:
    """Each row is a random one of the same length, at the same layer."""
    generator = np.random.default_rng(seed)
    rows = [
        np.linalg.norm(row) * random_units(at(layer), count, generator)
        for layer, row in zip(real.row_layers, real.rows, strict=True)
    ]
    return [replace(real, vector=vector.reshape(real.vector.shape)) for vector in np.stack(rows, axis=1)]
