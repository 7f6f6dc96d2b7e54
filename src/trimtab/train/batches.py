"""Divide samples among the steps of a run, and each step's samples among forward passes."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TypeVar

import numpy as np

from trimtab.model.tokens import Tokens
from trimtab.train.spec import Batching

T = TypeVar("T")


def batches_of(samples: Sequence[T], settings: Batching, seed: int) -> list[list[T]]:
    """The samples of each step. Every epoch has them all once, in an order that depends only on the seed."""
    random = np.random.default_rng(seed)

    def endless() -> Iterator[list[T]]:
        while samples:
            order = random.permutation(len(samples))
            for start in range(0, len(order), settings.batch):
                yield [samples[index] for index in order[start : start + settings.batch]]

    return list(islice(endless(), settings.steps_for(len(samples))))


def passes_of(sequences: Sequence[Tokens], most_tokens: int) -> list[list[Tokens]]:
    """Put sequences of like length together, so that no pass has more tokens than this, padding included.

    A sequence that is longer than that by itself gets a pass of its own.
    """
    passes: list[list[Tokens]] = []
    for sequence in sorted(sequences, key=len, reverse=True):
        if passes and (len(passes[-1]) + 1) * len(passes[-1][0]) <= most_tokens:
            passes[-1].append(sequence)
        else:
            passes.append([sequence])
    return passes
