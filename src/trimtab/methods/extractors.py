"""Ways to find a direction in the train split's activations."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from jaxtyping import Bool, Float, Int

from trimtab.core.spec import Registry


@dataclass(frozen=True)
class Contrast:
    """The train split's activations at one layer and position."""

    activations: Float[np.ndarray, "examples width"]
    labels: Bool[np.ndarray, " examples"]

    @property
    def positive(self) -> Float[np.ndarray, "positives width"]:
        return self.activations[self.labels]

    @property
    def negative(self) -> Float[np.ndarray, "negatives width"]:
        return self.activations[~self.labels]

    def take(self, examples: Int[np.ndarray, " taken"]) -> "Contrast":
        return Contrast(self.activations[examples], self.labels[examples])


class Extractor(Protocol):
    def __call__(self, train: Contrast) -> Float[np.ndarray, " width"]:
        """A vector that points toward the concept."""


EXTRACTORS: Registry[Extractor] = Registry("extractor")


@EXTRACTORS.register("mean_difference")
def mean_difference(train: Contrast) -> Float[np.ndarray, " width"]:
    """Point from the negative class's mean activation to the positive class's."""
    return train.positive.mean(axis=0, dtype=np.float64) - train.negative.mean(axis=0, dtype=np.float64)
