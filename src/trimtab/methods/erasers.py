"""Ways to remove a concept from activations."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from jaxtyping import Float

from trimtab.core.edit import Step
from trimtab.core.spec import Registry
from trimtab.methods.probes import PROBES, Features, Labelled, Linear, Task

_MOST_ROUNDS = 40
_NEAR_CHANCE = 0.02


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
        from scipy.linalg import orth

        columns = np.atleast_2d(vectors).T.astype(np.float64)
        basis = orth(columns, rcond=1e-5).T
        return cls(basis, basis, centre)

    @property
    def rank(self) -> int:
        return len(self.read)

    def __call__(self, features: Features) -> Features:
        removed = (features - self.centre) @ self.read.T @ self.write
        return (features - removed).astype(np.float32)

    def step(self, layer: int) -> Step:
        """The eraser as one step of an edit, which acts on the residual stream at this layer."""
        read = np.ascontiguousarray(self.read, np.float32)
        write = np.ascontiguousarray(self.write, np.float32)
        centre = np.ascontiguousarray(self.centre, np.float32)
        nothing_added = np.zeros(self.rank, np.float32)
        return Step(layer, read, write, centre, 1.0, nothing_added, "reply")


class Eraser(Protocol):
    """A way to fit an Erasure. A method that fits probes gives them the `penalty`."""

    def __call__(self, train: Labelled, select: Labelled, task: Task, penalty: float) -> Erasure: ...


ERASERS: Registry[Eraser] = Registry("eraser")


def linear_method(task: Task) -> str:
    """The name of the usual linear probe for a task."""
    return "ridge" if task.numeric else "logistic"


def _linear_probe(features: Features, targets: np.ndarray, task: Task, penalty: float) -> Linear:
    fit_probe = PROBES[linear_method(task)]
    return fit_probe(features, targets, task, penalty)


@ERASERS.register("projection")
def projection(train: Labelled, select: Labelled, task: Task, penalty: float) -> Erasure:
    """Remove what one probe reads."""
    vectors = _linear_probe(train.features, train.targets, task, penalty).weights
    if not task.numeric:  # Only the differences between the classes' logits matter.
        classes = np.unique(train.targets)
        vectors = vectors[classes[1:]] - vectors[classes[0]]
    return Erasure.of_span(vectors, train.features.mean(axis=0))


@ERASERS.register("inlp")
def inlp(train: Labelled, select: Labelled, task: Task, penalty: float) -> Erasure:
    """Remove one probe's span after another, until the next is at chance on the select split (Ravfogel et al. 2020)."""
    first_probe = _linear_probe(train.features, train.targets, task, penalty)
    scores = [task.score(select.targets, first_probe(select.features))]
    erasure = projection(train, select, task, penalty)
    width = train.features.shape[1]
    while True:
        probe = _linear_probe(erasure(train.features), train.targets, task, penalty)
        scores.append(task.score(select.targets, probe(erasure(select.features))))
        is_at_chance = scores[-1] <= task.chance(select.targets) + _NEAR_CHANCE
        if is_at_chance or len(scores) > _MOST_ROUNDS or erasure.rank >= width / 2:
            return replace(erasure, rounds=tuple(scores))
        vectors = probe.weights
        if not task.numeric:
            vectors = vectors - vectors[train.targets.min()]
        all_vectors = np.vstack([erasure.read, vectors / np.linalg.norm(vectors)])
        erasure = Erasure.of_span(all_vectors, erasure.centre)


@ERASERS.register("leace")
def leace(train: Labelled, select: Labelled, task: Task, penalty: float) -> Erasure:
    """Make the least change after which every class has the same mean (Belrose et al. 2023)."""
    import torch
    from concept_erasure import LeaceEraser

    features = torch.tensor(train.features, dtype=torch.float64)
    concept = torch.tensor(task.matrix(train.targets), dtype=torch.float64)
    concept = concept / concept.std(dim=0).clamp(min=1e-12)
    # The limit on the covariance's trace would mix in a second projection, and double the rank.
    eraser = LeaceEraser.fit(features, concept, constrain_cov_trace=False, svd_tol=1e-6)
    read = eraser.proj_right.numpy()
    write = eraser.proj_left.numpy().T
    is_used = read.any(axis=1)
    return Erasure(read[is_used], write[is_used], eraser.bias.numpy())


def random_erasures(train: Labelled, task: Task, rank: int, count: int, seed: int) -> list[Erasure]:
    """Erasers of random subspaces, as controls for a real eraser of this rank.

    They are drawn from the covariance that the targets leave unexplained, since isotropic ones remove almost nothing.
    Where the width leaves room, they are also orthogonal to the directions in which the targets move the activations.
    Otherwise a control would remove part of the concept, and more of it when it is scaled up.
    """
    targets_and_bias = np.column_stack([task.matrix(train.targets), np.ones(len(train.targets))])
    coefficients = np.linalg.lstsq(targets_and_bias, train.features)[0]
    residuals = train.features - targets_and_bias @ coefficients
    centre = train.features.mean(axis=0)
    effects = coefficients[:-1] if task.numeric else coefficients[1:-1] - coefficients[0]
    concept = Erasure.of_span(effects, np.zeros_like(centre))
    if concept.rank + rank <= len(centre):
        residuals = concept(residuals)
    generator = np.random.default_rng(seed)
    erasures = []
    for _ in range(count):
        mixture = generator.standard_normal((rank, len(residuals)))
        erasures.append(Erasure.of_span(mixture @ residuals, centre))
    return erasures
