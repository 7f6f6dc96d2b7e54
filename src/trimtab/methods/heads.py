"""Inference-time intervention (Li et al. 2023): probe every attention head, and shift those that read best."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float

from trimtab.core.edit import Direction
from trimtab.methods.extractors import Contrast, Extractor
from trimtab.methods.probes import BINARY, PROBES


@dataclass(frozen=True)
class Heads:
    shifts: Float[np.ndarray, "blocks heads size"]
    """Each head's direction, as long as the standard deviation of its activations along it."""
    accuracy: Float[np.ndarray, "blocks heads"]

    @classmethod
    def of(
        cls, blocks: Iterable[Contrast], count: int, extract: Extractor, validating: Bool[np.ndarray, " examples"]
    ) -> "Heads":
        """Probes are fitted on some training groups, and ranked by their accuracy on those that are `validating`."""
        shifts, accuracy = [], []
        for block in blocks:
            labels = block.labels.astype(int)
            for outputs in np.split(block.activations, count, axis=1):
                probe = PROBES["logistic"](outputs[~validating], labels[~validating], BINARY, 1)
                accuracy.append(np.mean(probe(outputs[validating]).argmax(axis=1) == labels[validating]))
                vector = extract(Contrast(outputs, block.labels))
                unit = vector / (np.linalg.norm(vector) or 1)
                shifts.append(unit * np.std(outputs @ unit))
        return cls(
            np.reshape(shifts, (-1, count, len(shifts[0]))).astype(np.float32), np.reshape(accuracy, (-1, count))
        )

    def _rows(self, chosen: Sequence[int] | np.ndarray) -> Float[np.ndarray, "blocks width"]:
        taken = np.isin(np.arange(self.accuracy.size), chosen).reshape(self.accuracy.shape)
        return (self.shifts * taken[..., None]).reshape(len(self.shifts), -1)

    def best(self, count: int) -> Direction:
        chosen = np.argsort(-self.accuracy, axis=None, kind="stable")[:count]
        rows, layers = self._rows(chosen), tuple(range(len(self.shifts)))
        norm, layer = float(np.linalg.norm(rows)), int(chosen[0]) // self.shifts.shape[1]
        return Direction(layer, f"top-{count}", rows, norm, "each one's standard deviation", "heads", layers)

    def random_like(self, real: Direction, count: int, seed: int) -> list[Direction]:
        """As many heads, picked at random, each shifted along its own direction and in its own standard deviations."""
        generator, size = np.random.default_rng(seed), int(real.vector.reshape(self.shifts.shape).any(axis=2).sum())
        usable = np.flatnonzero(self.shifts.any(axis=2))
        drawn = (self._rows(generator.choice(usable, size, replace=False)) for _ in range(count))
        return [replace(real, vector=rows, norm=float(np.linalg.norm(rows))) for rows in drawn]
