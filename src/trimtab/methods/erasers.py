"""Ways to remove a concept from activations."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from jaxtyping import Float

from trimtab.core.edit import Step
from trimtab.core.spec import Registry
from trimtab.methods.probes import PROBES, Features, Labelled, Task

_ROUNDS = 40
_NEAR_CHANCE = 0.02


@dataclass(frozen=True)
class Erasure:
    """`h - Wᵀ R (h - centre)`. For an orthogonal projection, W is R."""

    read: Float[np.ndarray, "rank width"]
    write: Float[np.ndarray, "rank width"]
    centre: Float[np.ndarray, " width"]
    rounds: tuple[float, ...] = ()
    """For a method that repeats, a new probe's select score before each round, and after the last."""

    @classmethod
    def of_span(cls, vectors: np.ndarray, centre: np.ndarray, rounds: tuple[float, ...] = ()) -> "Erasure":
        from scipy.linalg import orth

        basis = orth(np.atleast_2d(vectors).T.astype(np.float64), 1e-5).T
        return cls(basis, basis, centre, rounds)

    @property
    def rank(self) -> int:
        return len(self.read)

    def __call__(self, features: Features) -> Features:
        return (features - (features - self.centre) @ self.read.T @ self.write).astype(np.float32)

    def step(self, layer: int) -> Step:
        read, write, centre = (np.ascontiguousarray(x, np.float32) for x in (self.read, self.write, self.centre))
        return Step(layer, read, write, centre, 1.0, np.zeros(len(read), np.float32), "reply")


class Eraser(Protocol):
    def __call__(self, train: Labelled, select: Labelled, task: Task, penalty: float) -> Erasure: ...


ERASERS: Registry[Eraser] = Registry("eraser")


def linear_method(task: Task) -> str:
    return "ridge" if task.numeric else "logistic"


def _probed(features: Features, targets: np.ndarray, task: Task, penalty: float) -> np.ndarray:
    weights = PROBES[linear_method(task)](features, targets, task, penalty).weights
    return weights if task.numeric else weights[np.unique(targets)[1:]] - weights[targets.min()]


@ERASERS.register("projection")
def projection(train: Labelled, select: Labelled, task: Task, penalty: float) -> Erasure:
    """Remove what one probe reads."""
    return Erasure.of_span(_probed(train.features, train.targets, task, penalty), train.features.mean(axis=0))


@ERASERS.register("inlp")
def inlp(train: Labelled, select: Labelled, task: Task, penalty: float) -> Erasure:
    """Remove one probe's span after another, until the next is at chance on the select split (Ravfogel et al. 2020)."""
    erasure, scores = projection(train, select, task, penalty), []
    first = PROBES[linear_method(task)](train.features, train.targets, task, penalty)
    scores.append(task.score(select.targets, first(select.features)))
    while True:
        left = erasure(train.features)
        probe = PROBES[linear_method(task)](left, train.targets, task, penalty)
        scores.append(task.score(select.targets, probe(erasure(select.features))))
        done = scores[-1] <= task.chance(select.targets) + _NEAR_CHANCE or len(scores) > _ROUNDS
        if done or len(erasure.read) >= left.shape[1] / 2:
            return Erasure(erasure.read, erasure.write, erasure.centre, tuple(scores))
        rows = probe.weights if task.numeric else probe.weights - probe.weights[train.targets.min()]
        erasure = Erasure.of_span(np.vstack([erasure.read, rows / np.linalg.norm(rows)]), erasure.centre)


@ERASERS.register("leace")
def leace(train: Labelled, select: Labelled, task: Task, penalty: float) -> Erasure:
    """The least change after which every class has the same mean (Belrose et al. 2023)."""
    import torch
    from concept_erasure import LeaceEraser

    features, concept = (torch.tensor(x, dtype=torch.float64) for x in (train.features, task.matrix(train.targets)))
    concept = concept / concept.std(dim=0).clamp(min=1e-12)
    # The limit on the covariance's trace would mix in a second projection, and double the rank.
    eraser = LeaceEraser.fit(features, concept, constrain_cov_trace=False, svd_tol=1e-6)
    read, write = eraser.proj_right.numpy(), eraser.proj_left.numpy().T
    return Erasure(read[read.any(axis=1)], write[read.any(axis=1)], eraser.bias.numpy())


def random_erasures(train: Labelled, task: Task, rank: int, count: int, seed: int) -> list[Erasure]:
    """Subspaces drawn from the covariance that the targets leave unexplained. Isotropic ones remove almost nothing."""
    known = np.column_stack([task.matrix(train.targets), np.ones(len(train.targets))])
    rest = train.features - known @ np.linalg.lstsq(known, train.features)[0]
    generator, centre = np.random.default_rng(seed), train.features.mean(axis=0)
    return [Erasure.of_span(generator.standard_normal((rank, len(rest))) @ rest, centre) for _ in range(count)]
