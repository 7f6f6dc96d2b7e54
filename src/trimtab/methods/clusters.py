"""Word-cluster mass: how strongly pushing one direction brings out words that other directions do not.

A rollout is a short reply that the model writes while a direction is added to its residual stream.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from trimtab.core.example import Reply
from trimtab.methods.coherence import flaws, visible

_FEWEST_ROLLOUTS = 3
"""A word counts for a direction only if it is in this many of the direction's rollouts."""
_RARE_SHARE = 0.05
"""A word counts only if at most this share of the other directions bring it out."""
_CLUSTER_WORDS = 5


class Cluster(NamedTuple):
    """The words that are most particular to one direction."""

    mass: float
    """The sum of the words' z-scores."""
    words: list[str]


def words_in(text: str) -> set[str]:
    """The words of two characters or more in a reply, without case and without its reasoning."""
    return set(re.findall(r"[^\W\d_]\w+", visible(text).casefold()))


def coherent_words(rollouts: Sequence[Reply]) -> list[set[str]]:
    """The words of each rollout. A rollout that is empty, loops or is garbled has none."""
    return [set() if flaw else words_in(one.text) for one, flaw in zip(rollouts, flaws(rollouts), strict=True)]


def clusters(units: Sequence[Sequence[set[str]]], unsteered: set[str]) -> list[Cluster]:
    """Each direction's cluster, from the words of each of its rollouts. The `unsteered` words never count.

    A word's z-score compares its count with that of the average direction, as for a Poisson count. So give neurons and
    random directions in one call, to have them scored alike.
    """
    counts_by_unit = [Counter(word for words in rollouts for word in words - unsteered) for rollouts in units]
    rollouts_with: Counter[str] = Counter()
    units_with: Counter[str] = Counter()
    for counts in counts_by_unit:
        rollouts_with.update(counts)
        units_with.update(counts.keys())

    def cluster(counts: Counter[str]) -> Cluster:
        z_scores = {}
        for word, count in counts.items():
            is_rare = units_with[word] - 1 <= _RARE_SHARE * len(units)
            if count >= _FEWEST_ROLLOUTS and is_rare:
                expected = rollouts_with[word] / len(units)
                z_scores[word] = (count - expected) / math.sqrt(expected)
        best = sorted(z_scores, key=lambda word: (-z_scores[word], word))[:_CLUSTER_WORDS]
        return Cluster(sum(z_scores[word] for word in best), best)

    return [cluster(counts) for counts in counts_by_unit]
