"""Word-cluster mass: how strongly pushing one unit brings out words of its own."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from trimtab.core.example import Reply
from trimtab.methods.coherence import flaws, visible

_SEVERAL, _RARE, _WORDS = 3, 0.05, 5


class Cluster(NamedTuple):
    mass: float
    words: list[str]


def words_in(text: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]\w+", visible(text).casefold()))


def coherent_words(rollouts: Sequence[Reply]) -> list[set[str]]:
    """A degenerate rollout has none."""
    return [set() if flaw else words_in(one.text) for one, flaw in zip(rollouts, flaws(rollouts), strict=True)]


def clusters(units: Sequence[Sequence[set[str]]], unsteered: set[str]) -> list[Cluster]:
    """From the words of each unit's rollouts. Neurons and random directions go in together, to be scored alike."""
    counts = [Counter(word for words in rollouts for word in words - unsteered) for rollouts in units]
    total: Counter[str] = Counter()
    spread: Counter[str] = Counter()
    for own in counts:
        total.update(own)
        spread.update(own.keys())

    def cluster(own: Counter[str]) -> Cluster:
        scores = {
            word: (count - (usual := total[word] / len(units))) / math.sqrt(usual)
            for word, count in own.items()
            if count >= _SEVERAL and spread[word] - 1 <= _RARE * len(units)
        }
        best = sorted(scores, key=lambda word: (-scores[word], word))[:_WORDS]
        return Cluster(sum(scores[word] for word in best), best)

    return list(map(cluster, counts))
