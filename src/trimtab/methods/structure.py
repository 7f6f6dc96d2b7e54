"""The structural probe (Hewitt and Manning 2019): a map under which squared distance is distance in the parse tree."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float

from trimtab.methods.probes import Features

Edges = set[tuple[int, int]]

_STEPS, _BATCH = 500, 20


@dataclass(frozen=True)
class Sentence:
    group: str
    words: list[str]
    heads: list[int]
    """Counted from 1, with 0 for the root."""
    rows: list[int]
    """Where its words are among the split's examples."""

    @cached_property
    def scored(self) -> list[int]:
        """Punctuation is left out."""
        return [i for i, word in enumerate(self.words) if any(mark.isalnum() for mark in word)]

    @cached_property
    def distances(self) -> Float[np.ndarray, "words words"]:
        from scipy.sparse.csgraph import shortest_path

        links = np.zeros((len(self.words) + 1,) * 2)
        links[np.arange(1, len(links)), self.heads] = 1
        return shortest_path(links, directed=False)[1:, 1:]

    def tree(self, distances: Float[np.ndarray, "words words"]) -> Edges:
        """The minimum spanning tree of the scored words."""
        from scipy.sparse.csgraph import minimum_spanning_tree

        found = minimum_spanning_tree(distances[np.ix_(self.scored, self.scored)] + 1).nonzero()
        return {(self.scored[min(edge)], self.scored[max(edge)]) for edge in zip(*found, strict=True)}

    @cached_property
    def gold(self) -> Edges:
        return self.tree(self.distances)

    @property
    def chain(self) -> Edges:
        return set(zip(self.scored, self.scored[1:], strict=False))

    def predicted(self, mapped: Features) -> Edges:
        own = mapped[self.rows]
        return self.tree(((own[:, None] - own) ** 2).sum(axis=2))


def uuas(sentences: Sequence[Sentence], mapped: Features) -> float:
    """The share of the parse trees' edges that are found, whichever way they point."""
    return sum(len(one.gold & one.predicted(mapped)) for one in sentences) / sum(len(one.gold) for one in sentences)


def fit_structure(
    sentences: Sequence[Sentence], features: Features, rank: int, seed: int
) -> Float[np.ndarray, "width rank"]:
    import torch
    from torch.nn.utils.rnn import pad_sequence

    generator, scale = np.random.default_rng(seed), features.std(axis=0) + 1e-6
    standard = torch.tensor((features - features.mean(axis=0)) / scale)
    start = generator.standard_normal((features.shape[1], rank)) / np.sqrt(features.shape[1] * rank)
    matrix = torch.tensor(start, dtype=torch.float32, requires_grad=True)
    optimiser = torch.optim.Adam([matrix], lr=0.3 / np.sqrt(features.shape[1] * rank))
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, _STEPS)
    by_length = sorted(sentences, key=lambda sentence: len(sentence.words))
    batches = []
    for batch in (by_length[at : at + _BATCH] for at in range(0, len(by_length), _BATCH)):
        wanted, weight = torch.zeros(2, len(batch), *[len(batch[-1].words)] * 2)
        for i, one in enumerate(batch):
            size = len(one.words)
            wanted[i, :size, :size], weight[i, :size, :size] = torch.tensor(one.distances), 1 / size**2
        batches.append((pad_sequence([torch.tensor(one.rows) for one in batch], batch_first=True), wanted, weight))
    for index in generator.integers(len(batches), size=_STEPS):
        rows, wanted, weight = batches[index]
        mapped = standard[rows] @ matrix
        lengths = (mapped**2).sum(-1)
        squared = lengths[:, :, None] + lengths[:, None] - 2 * mapped @ mapped.mT
        optimiser.zero_grad()
        ((squared - wanted).abs() * weight).sum().backward()
        optimiser.step()
        schedule.step()
    return matrix.detach().numpy() / scale[:, None]
