"""The structural probe (Hewitt and Manning 2019): a map under which squared distance is distance in the parse tree."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from trimtab.methods.probes import Features

if TYPE_CHECKING:
    from torch import Tensor

Edges = set[tuple[int, int]]
"""Pairs of indices of words, each with the lower index first."""

_STEPS = 500
_SENTENCES_PER_BATCH = 20


@dataclass(frozen=True)
class Sentence:
    """One sentence of a treebank, with its parse tree."""

    group: str
    words: list[str]
    heads: list[int]
    """The word that each word depends on, counted from 1, with 0 for the root."""
    rows: list[int]
    """The index of each word among the split's examples."""

    @cached_property
    def scored(self) -> list[int]:
        """The indices of the words that are scored, which are all but punctuation."""
        return [index for index, word in enumerate(self.words) if any(character.isalnum() for character in word)]

    @cached_property
    def distances(self) -> Float[np.ndarray, "words words"]:
        """The number of edges between each two words in the parse tree."""
        from scipy.sparse.csgraph import shortest_path

        nodes = len(self.words) + 1  # The root is node 0.
        links = np.zeros((nodes, nodes))
        links[np.arange(1, nodes), self.heads] = 1
        return shortest_path(links, directed=False)[1:, 1:]

    def tree(self, distances: Float[np.ndarray, "words words"]) -> Edges:
        """The minimum spanning tree of the scored words, under these distances."""
        from scipy.sparse.csgraph import minimum_spanning_tree

        # SciPy reads a distance of zero as no edge, and adding a constant does not change the tree.
        weights = distances[np.ix_(self.scored, self.scored)] + 1
        edges = zip(*minimum_spanning_tree(weights).nonzero(), strict=True)
        return {(self.scored[min(edge)], self.scored[max(edge)]) for edge in edges}

    @cached_property
    def gold(self) -> Edges:
        """The treebank's tree."""
        return self.tree(self.distances)

    @cached_property
    def chain(self) -> Edges:
        """The tree that joins each scored word to the next. It is the baseline that a probe should beat."""
        return set(pairwise(self.scored))

    def predicted(self, mapped: Features) -> Edges:
        """The probe's tree. `mapped` holds the activations of all of the split's words, times the probe's map."""
        points = mapped[self.rows]
        squared_distances = ((points[:, None] - points) ** 2).sum(axis=2)
        return self.tree(squared_distances)


def uuas(sentences: Sequence[Sentence], mapped: Features) -> float:
    """The undirected unlabelled attachment score: the share of the parse trees' edges that are found."""
    found = sum(len(sentence.gold & sentence.predicted(mapped)) for sentence in sentences)
    total = sum(len(sentence.gold) for sentence in sentences)
    return found / total


class _Batch(NamedTuple):
    """Some sentences, padded to the length of the longest."""

    rows: "Tensor"
    """Sentences by words: the index of each word's activations."""
    distances: "Tensor"
    """Sentences by words by words: the distances in the parse tree."""
    weights: "Tensor"
    """The weight of each of those distances in the loss. Every sentence counts equally, and padding not at all."""


def _batch(sentences: Sequence[Sentence], device: str) -> _Batch:
    import torch
    from torch.nn.utils.rnn import pad_sequence

    longest = max(len(sentence.words) for sentence in sentences)
    distances = torch.zeros(len(sentences), longest, longest)
    weights = torch.zeros_like(distances)
    for index, sentence in enumerate(sentences):
        length = len(sentence.words)
        distances[index, :length, :length] = torch.tensor(sentence.distances)
        weights[index, :length, :length] = 1 / length**2
    rows = pad_sequence([torch.tensor(sentence.rows) for sentence in sentences], batch_first=True)
    return _Batch(rows.to(device), distances.to(device), weights.to(device))


def _batches(sentences: Sequence[Sentence], device: str) -> list[_Batch]:
    """Sentences of like length share a batch, so that there is little padding."""
    by_length = sorted(sentences, key=lambda sentence: len(sentence.words))
    starts = range(0, len(by_length), _SENTENCES_PER_BATCH)
    return [_batch(by_length[start : start + _SENTENCES_PER_BATCH], device) for start in starts]


def fit_structure(
    sentences: Sequence[Sentence], features: Features, rank: int, seed: int, device: str = "cpu"
) -> Float[np.ndarray, "width rank"]:
    """Fit the map by gradient descent, on the absolute error of the squared distances between mapped words."""
    import torch

    from trimtab.methods.solvers.devices import to_device, to_host
    from trimtab.methods.solvers.standardising import Standardised

    standard = Standardised.of(features, device)
    width = features.shape[1]
    generator = np.random.default_rng(seed)
    start = generator.standard_normal((width, rank)) / np.sqrt(width * rank)
    matrix = to_device(start, device).requires_grad_()
    optimiser = torch.optim.Adam([matrix], lr=0.3 / np.sqrt(width * rank))
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, start_factor=1, end_factor=0, total_iters=_STEPS)

    batches = _batches(sentences, device)
    for index in generator.integers(len(batches), size=_STEPS):
        batch = batches[index]
        mapped = standard.values[batch.rows] @ matrix
        squared_lengths = (mapped**2).sum(-1)
        squared_distances = squared_lengths[:, :, None] + squared_lengths[:, None] - 2 * mapped @ mapped.mT
        loss = ((squared_distances - batch.distances).abs() * batch.weights).sum()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return to_host(matrix / standard.scale.T)
