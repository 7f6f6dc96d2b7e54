"""Random directions to compare an edit with."""

import numpy as np
from jaxtyping import Float

from trimtab.methods.extractors import Contrast
from trimtab.methods.operations import Kind


def random_units(kind: Kind, train: Contrast, count: int, seed: int) -> Float[np.ndarray, "count width"]:
    """Isotropic for addition. For ablation they follow the activations' covariance, or they would remove nothing.

    The covariance is taken within each class. The total one is dominated by the concept itself, so draws from it would
    be noisy copies of the real direction.
    """
    generator = np.random.default_rng(seed)
    vectors = generator.standard_normal((count, train.activations.shape[1]))
    if kind == "ablate":
        centred = np.concatenate([side - side.mean(axis=0) for side in (train.positive, train.negative)])
        if centred.any():
            vectors = generator.standard_normal((count, len(centred))) @ centred
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
