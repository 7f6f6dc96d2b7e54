"""Ways to find a direction in the train split's activations."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from jaxtyping import Bool, Float, Int

from trimtab.core.spec import Registry
from trimtab.methods.ccs import fit_ccs
from trimtab.methods.probes import BINARY, PROBES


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

    @property
    def pairs(self) -> tuple[Float[np.ndarray, "pairs width"], Float[np.ndarray, "pairs width"]]:
        """Positive and negative sides. Examples that are not pairs are matched in their order, which is random."""
        count = min(len(self.positive), len(self.negative))
        return self.positive[:count], self.negative[:count]

    def signed(self, vector: Float[np.ndarray, " width"]) -> Float[np.ndarray, " width"]:
        """A method that sees no labels finds a line. This picks the end that points to the positive class."""
        return vector * np.sign(vector @ mean_difference(self))

    def take(self, examples: Int[np.ndarray, " taken"]) -> "Contrast":
        return Contrast(self.activations[examples], self.labels[examples])


class Extractor(Protocol):
    def __call__(self, train: Contrast) -> Float[np.ndarray, " width"]:
        """A vector that points toward the concept."""


EXTRACTORS: Registry[Extractor] = Registry("extractor")
extractor = EXTRACTORS.register


@extractor("mean_difference")
def mean_difference(train: Contrast) -> Float[np.ndarray, " width"]:
    """Point from the negative class's mean activation to the positive class's."""
    return train.positive.mean(axis=0, dtype=np.float64) - train.negative.mean(axis=0, dtype=np.float64)


@extractor("lat")
def lat(train: Contrast) -> Float[np.ndarray, " width"]:
    """The first principal component of pair differences (Zou et al. 2023), uncentred: their mean is the concept."""
    from sklearn.utils.extmath import randomized_svd

    return train.signed(randomized_svd(np.subtract(*train.pairs), 1, random_state=0)[2][0])


def _unit(weights: np.ndarray) -> np.ndarray:
    """Weights shrink as activations grow, and would look like rounding error on a model whose activations are large."""
    return weights / (np.linalg.norm(weights) or 1)


@extractor("ccs")
def ccs(train: Contrast) -> Float[np.ndarray, " width"]:
    """Contrast-consistent search (Burns et al. 2022), on pairs whose sides are shuffled to hide their labels."""
    positive, negative = train.pairs
    swap = np.random.default_rng(0).random((len(positive), 1)) < 0.5
    sides = np.where(swap, positive, negative), np.where(swap, negative, positive)
    return train.signed(_unit(fit_ccs(*sides).weights))


@extractor("logistic")
def logistic(train: Contrast) -> Float[np.ndarray, " width"]:
    """The weights of a logistic probe."""
    return _unit(PROBES["logistic"](train.activations, train.labels.astype(int), BINARY, 10).direction)
