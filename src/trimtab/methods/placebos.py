"""Random directions to compare an edit with."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from trimtab.core.edit import Direction, units_of
from trimtab.methods.extractors import Contrast


def random_units(train: Contrast, count: int, generator: np.random.Generator) -> Float[np.ndarray, "count width"]:
    """Unit vectors that follow the activations' covariance within each class.

    A direction that is fitted to two classes that do not differ has this distribution, so the placebo p-value is
    calibrated. Isotropic vectors would be too easy to beat when added, and would remove almost nothing when ablated.
    The concept itself dominates the total covariance, so draws from that would be noisy copies of the real direction.
    """
    classes = [rows for rows in (train.positive, train.negative) if len(rows)]
    centred = np.concatenate([rows - rows.mean(axis=0, dtype=np.float64) for rows in classes])
    varies_within_classes = np.abs(centred).max() > 1e-5 * np.abs(train.activations).max()
    if varies_within_classes:
        vectors = generator.standard_normal((count, len(centred))) @ centred
    else:
        vectors = generator.standard_normal((count, centred.shape[1]))
    return units_of(vectors)


def random_like(real: Direction, at: Callable[[int], Contrast], count: int, seed: int) -> list[Direction]:
    """Copies of a direction in which each row is replaced by a random one of the same length.

    `at` gives the training activations of a layer.
    """
    generator = np.random.default_rng(seed)
    rows = [
        np.linalg.norm(row) * random_units(at(layer), count, generator)
        for layer, row in zip(real.row_layers, real.rows, strict=True)
    ]
    return [replace(real, vector=vector.reshape(real.vector.shape)) for vector in np.stack(rows, axis=1)]
