"""Ways to remove a concept from activations."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from jaxtyping import Float

from trimtab.core.edit import Step
from trimtab.core.spec import Registry
from trimtab.methods.probes import PROBES, Features, Labelled, Linear, Task, linear_method, tuned

_MOST_ROUNDS = 40
_NEAR_CHANCE = 0.02
_DEPENDENT = 1e-12
"""Columns of targets are linearly dependent where a singular value is below this share of the greatest."""


@dataclass(frozen=True)
class Erasure:
    """A fitted eraser, which maps an activation `h` to `h - writeᵀ read (h - centre)`.

    For an orthogonal projection, `write` and `read` are the same.
    """

    read: Float[np.ndarray, "rank width"]
    write: Float[np.ndarray, "rank width"]
    centre: Float[np.ndarray, " width"]
    rounds: tuple[float, ...] = ()
    """For a method that repeats, a new probe's select score before each round, and after the last."""

    @classmethod
    def of_span(cls, vectors: np.ndarray, centre: np.ndarray) -> "Erasure":
        """The orthogonal projection that removes the span of these vectors."""
        from trimtab.methods.solvers.erasing import orthonormal_basis

        basis = orthonormal_basis(np.atleast_2d(vectors))
        return cls(basis, basis, centre)

    @property
    def rank(self) -> int:
        return len(self.read)

    def __call__(self, features: Features, device: str = "cpu") -> Features:
        from trimtab.methods.solvers.erasing import erased

        return erased(features, self.read, self.write, self.centre, device)

    def on(self, data: Labelled, device: str) -> Labelled:
        """The erased activations, with their targets."""
        return Labelled(self(data.features, device), data.targets)

    def step(self, layer: int) -> Step:
        """The eraser as one step of an edit, which acts on the residual stream at this layer."""
        read = np.ascontiguousarray(self.read, np.float32)
        write = np.ascontiguousarray(self.write, np.float32)
        centre = np.ascontiguousarray(self.centre, np.float32)
        nothing_added = np.zeros(self.rank, np.float32)
        return Step(layer, read, write, centre, 1.0, nothing_added, "reply")


class Eraser(Protocol):
    """A way to fit an Erasure. A method that fits probes gives them the `penalty`."""

    def __call__(
        self, train: Labelled, select: Labelled, task: Task, penalty: float, device: str = "cpu"
    ) -> Erasure: ...


ERASERS: Registry[Eraser] = Registry("eraser")


def _directions_read(probe: Linear, train: Labelled, task: Task) -> Float[np.ndarray, "directions width"]:
    """The directions that a probe's predictions rest on. For classes, only the differences of their logits matter."""
    if task.numeric:
        return probe.weights
    classes = np.unique(train.targets)
    return probe.weights[classes[1:]] - probe.weights[classes[0]]


@ERASERS.register("projection")
def projection(train: Labelled, select: Labelled, task: Task, penalty: float, device: str = "cpu") -> Erasure:
    """Remove what one probe reads."""
    probe = PROBES[linear_method(task)](train.features, train.targets, task, penalty, device)
    return Erasure.of_span(_directions_read(probe, train, task), train.features.mean(axis=0))


@ERASERS.register("inlp")
def inlp(train: Labelled, select: Labelled, task: Task, penalty: float, device: str = "cpu") -> Erasure:
    """Remove one probe's span after another, until the next is at chance on the select split (Ravfogel et al. 2020)."""
    method = linear_method(task)
    first = tuned(method, task, train, select, device, penalties=[penalty])
    scores = [first.score]
    erasure = Erasure.of_span(_directions_read(first.probe, train, task), train.features.mean(axis=0))
    width = train.features.shape[1]
    while True:
        fit = tuned(method, task, erasure.on(train, device), erasure.on(select, device), device, penalties=[penalty])
        scores.append(fit.score)
        is_at_chance = fit.score <= task.chance(select.targets) + _NEAR_CHANCE
        if is_at_chance or len(scores) > _MOST_ROUNDS or erasure.rank >= width / 2:
            return replace(erasure, rounds=tuple(scores))
        vectors = _directions_read(fit.probe, train, task)
        all_vectors = np.vstack([erasure.read, vectors / np.linalg.norm(vectors)])
        erasure = Erasure.of_span(all_vectors, erasure.centre)


@ERASERS.register("leace")
def leace(train: Labelled, select: Labelled, task: Task, penalty: float, device: str = "cpu") -> Erasure:
    """Make the least change after which every class has the same mean (Belrose et al. 2023)."""
    from trimtab.methods.solvers.erasing import fit_leace

    return Erasure(*fit_leace(train.features, task.matrix(train.targets), device))


def random_erasures(
    train: Labelled, task: Task, rank: int, count: int, seed: int, device: str = "cpu"
) -> list[Erasure]:
    """Erasers of random subspaces, as controls for a real eraser of this rank.

    They are drawn from the covariance that the targets leave unexplained, since isotropic ones remove almost nothing.
    Where the width leaves room, they are also orthogonal to the directions in which the targets move the activations.
    Otherwise a control would remove part of the concept, and more of it when it is scaled up.
    """
    from trimtab.methods.solvers.erasing import random_mixtures

    targets_and_bias = np.column_stack([task.matrix(train.targets), np.ones(len(train.targets))])
    coefficients = np.linalg.pinv(targets_and_bias, rtol=_DEPENDENT) @ train.features
    residuals = train.features - targets_and_bias @ coefficients
    centre = train.features.mean(axis=0)
    effects = coefficients[:-1] if task.numeric else coefficients[1:-1] - coefficients[0]
    concept = Erasure.of_span(effects, np.zeros_like(centre))
    if concept.rank + rank <= len(centre):
        residuals = concept(residuals, device)
    return [Erasure.of_span(vectors, centre) for vectors in random_mixtures(residuals, rank, count, seed, device)]
