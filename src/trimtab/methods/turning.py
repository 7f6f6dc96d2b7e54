"""An edit that turns a value round a circle of labels."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int

from trimtab.core.edit import Edit, Step
from trimtab.methods.extractors import Contrast
from trimtab.methods.orders import Shape, label_means
from trimtab.methods.placebos import random_units
from trimtab.methods.planes import Plane

Activations = Float[np.ndarray, "examples width"]

_PENALTY_PER_ROW = 0.01


@dataclass(frozen=True, eq=False)
class Rotation:
    """Reads a token's cosine and sine on the circle, and adds the change that turning those would make.

    Turning the plane itself about its centre would move every token, since ordinary ones do not lie at that centre.
    So the two numbers are read by a probe, which gives zero for tokens that have no label.
    """

    read: Float[np.ndarray, "2 width"]
    bias: Float[np.ndarray, " 2"]
    write: Float[np.ndarray, "2 width"]
    """What a cosine of 1, and a sine of 1, add to the residual stream."""

    def edit(self, layer: int, share_of_a_circle: float) -> Edit:
        angle = 2 * np.pi * share_of_a_circle
        change = np.array([[np.cos(angle) - 1, np.sin(angle)], [-np.sin(angle), np.cos(angle) - 1]])
        write = (change @ self.write).astype(np.float32)
        return Edit((Step(layer, self.read, write, np.zeros_like(self.read[0]), alpha=-1.0, beta=self.bias),))

    def in_plane(self, axes: Float[np.ndarray, "2 width"]) -> "Rotation":
        """The same, written along other orthonormal axes. It changes every token by exactly as much."""
        left, lengths, _ = np.linalg.svd(self.write, full_matrices=False)
        return replace(self, write=(left * lengths @ axes).astype(np.float32))


def fit_rotation(
    plane: Plane,
    shape: Shape,
    labelled: Activations,
    labels: Int[np.ndarray, " examples"],
    unlabelled: Activations,
    device: str,
) -> Rotation:
    """`labels` are places in the order, and `unlabelled` are the activations of other tokens."""
    from trimtab.methods.solvers.linear import ridge

    features = np.concatenate([labelled, unlabelled])
    targets = np.concatenate([shape.places[labels], np.zeros((len(unlabelled), 2))])
    (read,), (bias,) = ridge(features[None], targets.T[None], [_PENALTY_PER_ROW * len(features)], device)

    means = label_means(labelled, labels, shape.labels)
    # The penalty shrinks the readings toward zero, and the value would then be turned only part of the way.
    unshrink = np.linalg.pinv(shape.stretch(means @ read.T)).T
    write = shape.stretch(plane.coordinates(means)) @ plane.axes
    return Rotation(*(np.ascontiguousarray(part, np.float32) for part in (unshrink @ read, unshrink @ bias, write)))


def random_planes(
    labelled: Activations, labels: Int[np.ndarray, " examples"], count: int, seed: int
) -> Float[np.ndarray, "count 2 width"]:
    """Orthonormal pairs of directions that follow the activations' covariance within each label."""
    deviations = labelled - label_means(labelled, labels, labels.max() + 1)[labels] + labelled.mean(axis=0)
    one_class = Contrast(deviations, np.ones(len(deviations), bool))
    pairs = random_units(one_class, 2 * count, np.random.default_rng(seed)).reshape(count, 2, -1)
    return np.linalg.qr(pairs.transpose(0, 2, 1))[0].transpose(0, 2, 1)
