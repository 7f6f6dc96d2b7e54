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
    """A direction for every attention head, and how well a probe reads the concept from that head."""

    shifts: Float[np.ndarray, "blocks heads size"]
    """Each head's direction, as long as the standard deviation of its activations along it."""
    accuracy: Float[np.ndarray, "blocks heads"]

    @classmethod
    def of(
        cls, blocks: Iterable[Contrast], count: int, extract: Extractor, validating: Bool[np.ndarray, " examples"]
    ) -> "Heads":
        """Fit the `count` heads of each block. Probes are tested on the `validating` rows, and fitted on the rest."""
        shifts, accuracy = [], []
        for block in blocks:
            labels = block.labels.astype(int)
            by_head = np.stack(np.split(block.activations, count, axis=1))
            fitted = PROBES["logistic"].fit_many(by_head[:, ~validating], labels[None, ~validating], BINARY, [1], "cpu")
            predicted = fitted.outputs(by_head[:, validating], "cpu")[:, 0, 0].argmax(axis=-1)
            accuracy.append(np.mean(predicted == labels[validating], axis=1))
            for outputs in by_head:
                vector = extract(Contrast(outputs, block.labels))
                unit = vector / (np.linalg.norm(vector) or 1)
                shifts.append(unit * np.std(outputs @ unit))
        by_block = np.reshape(shifts, (-1, count, len(shifts[0]))).astype(np.float32)
        return cls(by_block, np.stack(accuracy))

    def _rows(self, chosen: Sequence[int] | np.ndarray) -> Float[np.ndarray, "blocks width"]:
        """One row for each block, which is zero but for the chosen heads. Heads are numbered across all blocks."""
        is_chosen = np.isin(np.arange(self.accuracy.size), chosen).reshape(self.accuracy.shape)
        return (self.shifts * is_chosen[..., None]).reshape(len(self.shifts), -1)

    def best(self, count: int) -> Direction:
        """The direction that shifts the `count` most accurate heads. It is named after the best head's block."""
        blocks, heads_per_block, _ = self.shifts.shape
        chosen = np.argsort(-self.accuracy, axis=None, kind="stable")[:count]
        rows = self._rows(chosen)
        return Direction(
            layer=int(chosen[0]) // heads_per_block,
            position=f"top-{count}",
            vector=rows,
            norm=float(np.linalg.norm(rows)),
            scale="each one's standard deviation",
            site="heads",
            layers=tuple(range(blocks)),
        )

    def random_like(self, real: Direction, count: int, seed: int) -> list[Direction]:
        """Placebos that each shift as many heads as `real` does. The heads are random, and keep their own shifts."""
        generator = np.random.default_rng(seed)
        heads_shifted = int(real.vector.reshape(self.shifts.shape).any(axis=2).sum())
        usable = np.flatnonzero(self.shifts.any(axis=2))
        drawn = [self._rows(generator.choice(usable, heads_shifted, replace=False)) for _ in range(count)]
        return [replace(real, vector=rows, norm=float(np.linalg.norm(rows))) for rows in drawn]
