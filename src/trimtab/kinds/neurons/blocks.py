"""Compare a block's neurons with the random directions that were swept beside them."""

from collections.abc import Sequence

import numpy as np
from pydantic import Field

from trimtab.core.result import Result
from trimtab.kinds.neurons.sweeper import SweptUnit

_PERCENTILE = 0.95
_MOST_EMPTY = 0.25


class BlockSummary(Result):
    """How the masses of one block's neurons compare with those of its random directions."""

    block: int
    neurons: int
    random: int
    best_random: float
    """The greatest mass of a random direction."""
    above_percentile: float
    """The share of neurons above the random directions' 95th percentile."""
    beat_all: int
    """The number of neurons above every random direction."""
    in_top: tuple[int, int]
    """How many neurons, and how many random directions, are in the top 5% of all units."""
    empty_share: float = Field(alias="empty")
    flagged: bool
    """Whether so many rollouts were empty that the other figures say little."""


def _percentile(masses: np.ndarray) -> float:
    return float(np.quantile(masses, _PERCENTILE, method="higher"))


def summarise_block(block: int, units: Sequence[SweptUnit]) -> BlockSummary:
    """Summarise one block's units. A neuron that ties with a random direction does not count as above it."""
    neurons = np.array([unit.mass for unit in units if unit.neuron is not None])
    random = np.array([unit.mass for unit in units if unit.neuron is None])
    top_of_all = _percentile(np.concatenate([neurons, random]))

    def count_in_top(masses: np.ndarray) -> int:
        return int(np.sum((masses >= top_of_all) & (masses > 0)))

    empty_share = float(np.mean([unit.empty_share for unit in units]))
    return BlockSummary(
        block=block,
        neurons=len(neurons),
        random=len(random),
        best_random=float(random.max()),
        above_percentile=float(np.mean(neurons > _percentile(random))),
        beat_all=int(np.sum(neurons > random.max())),
        in_top=(count_in_top(neurons), count_in_top(random)),
        empty_share=empty_share,
        flagged=empty_share > _MOST_EMPTY,
    )


def beyond_chance(blocks: Sequence[BlockSummary]) -> float:
    """The p-value, by Fisher's exact test, that neurons hold more than their share of each block's top 5% of units."""
    from scipy.stats import fisher_exact

    in_top = np.sum([block.in_top for block in blocks], axis=0)
    in_all = np.sum([(block.neurons, block.random) for block in blocks], axis=0)
    return float(fisher_exact([in_top, in_all - in_top], "greater").pvalue)
