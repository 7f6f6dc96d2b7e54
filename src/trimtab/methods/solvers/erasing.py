"""The linear algebra of erasers. It is done in float64, since a probe could read what rounding leaves of a concept."""

from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from trimtab.methods.solvers.devices import batch_size, to_device, to_host, with_float64

Features = Float[np.ndarray, "examples width"]
Rows = Float[np.ndarray, "rank width"]

_NEGLIGIBLE = 1e-5
"""A singular value below this share of the greatest adds nothing to a span."""


def _exact(array: np.ndarray, device: str) -> Tensor:
    return to_device(array, with_float64(device), torch.float64)


def orthonormal_basis(vectors: Float[np.ndarray, "vectors width"]) -> Rows:
    """Orthonormal rows that have the same span as these vectors."""
    axes, singular_values, _ = torch.linalg.svd(_exact(vectors, "cpu").T, full_matrices=False)
    return to_host(axes.T[singular_values > _NEGLIGIBLE * singular_values[:1]])


def erased(features: Features, read: Rows, write: Rows, centre: np.ndarray, device: str) -> Features:
    """Each activation `h` as `h - writeᵀ read (h - centre)`, in float32."""
    reading, writing = _exact(read, device), _exact(write, device)
    at_centre = reading @ _exact(centre, device)
    result = np.empty(features.shape, np.float32)
    size = batch_size(device, 4 * features.shape[1])
    for start in range(0, len(features), size):
        states = _exact(features[start : start + size], device)
        amounts = states @ reading.T - at_centre
        result[start : start + size] = to_host(states.addmm(amounts, writing, alpha=-1).float())
    return result


def fit_leace(
    features: Features, concept: Float[np.ndarray, "examples outputs"], device: str
) -> tuple[Rows, Rows, Float[np.ndarray, " width"]]:
    """The rows that LEACE reads and writes, and its centre."""
    from concept_erasure import LeaceEraser

    targets = _exact(concept, device)
    scaled_targets = targets / targets.std(dim=0).clamp(min=1e-12)
    # The limit on the covariance's trace would mix in a second projection, and double the rank.
    eraser = LeaceEraser.fit(_exact(features, device), scaled_targets, constrain_cov_trace=False, svd_tol=1e-6)
    read = to_host(eraser.proj_right)
    write = to_host(eraser.proj_left).T
    is_used = read.any(axis=1)
    return read[is_used], write[is_used], to_host(eraser.bias)


def random_mixtures(features: Features, rank: int, count: int, seed: int, device: str) -> Iterator[Rows]:
    """`count` sets of `rank` sums of the examples, with normal weights. The sums have the examples' covariance."""
    examples = _exact(features, device)
    generator = np.random.default_rng(seed)
    size = batch_size(device, 2 * rank * sum(features.shape))
    for start in range(0, count, size):
        weights = generator.standard_normal((min(size, count - start), rank, len(features)))
        yield from to_host(_exact(weights, device) @ examples)
