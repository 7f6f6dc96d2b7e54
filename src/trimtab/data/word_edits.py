"""Find the texts that differ by a word or two, without comparing every text with every other."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from jaxtyping import Bool, Int, UInt64

FEWEST_SHARED_WORDS = 4
"""Texts that have fewer words in common are alike by chance too often."""

_BASE = 0x9E3779B97F4A7C15
_INVERSE = pow(_BASE, -1, 2**64)
_TRIGRAMS_OFFERED = 7
"""Two edits change at most six of a text's trigrams, so one of seven is still in its copy."""
_WORDS_AT_ONCE = 2_000_000

Pairs = Int[np.ndarray, "2 pairs"]
"""The positions of two texts in each column."""


@dataclass(frozen=True)
class Words:
    """The hashes of all texts' words, end to end."""

    hashes: UInt64[np.ndarray, " words"]
    lengths: Int[np.ndarray, " texts"]

    @classmethod
    def of(cls, texts: pl.Series) -> Self:
        """Each text must have a word, and single spaces between its words."""
        hashes = [part["text"].str.split(" ").explode().hash() for part in texts.to_frame("text").iter_slices()]
        lengths = texts.str.count_matches(" ", literal=True).to_numpy().astype(np.int64) + 1
        return cls(pl.concat(hashes).to_numpy(), lengths)

    @cached_property
    def starts(self) -> Int[np.ndarray, " texts"]:
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def owners(self) -> Int[np.ndarray, " words"]:
        return np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths)

    def with_next(self, hashes: UInt64[np.ndarray, " words"]) -> UInt64[np.ndarray, " words"]:
        """Each hash, combined with the word after it. The end of a text counts as a word."""
        following = np.roll(self.hashes, -1)
        following[self.starts + self.lengths - 1] = 1
        return hashes * np.uint64(_BASE) + following

    def with_previous(self) -> UInt64[np.ndarray, " words"]:
        """Each word, combined with the word before it. The start of a text counts as a word."""
        previous = np.roll(self.hashes, 1)
        previous[self.starts] = 2
        return previous * np.uint64(_BASE) + self.hashes


def _counts(hashes: UInt64[np.ndarray, " items"]) -> Int[np.ndarray, " items"]:
    """How often each item's value occurs."""
    # Sorting values is many times quicker than sorting indices, and the values that repeat make a small table.
    ordered = np.sort(hashes)
    repeated, repeats = np.unique(ordered[1:][ordered[1:] == ordered[:-1]], return_counts=True)
    counts = pl.Series(hashes).replace_strict(pl.Series(repeated), pl.Series(repeats + 1, dtype=pl.Int32), default=1)
    return counts.to_numpy(writable=True)


def neighbours(keys: np.ndarray, owners: np.ndarray, distance: int = 1) -> Pairs:
    """Pairs of owners that have the same key and stand this far apart. The keys must be sorted."""
    are_linked = (keys[distance:] == keys[:-distance]) & (owners[distance:] != owners[:-distance])
    return np.stack([owners[:-distance][are_linked], owners[distance:][are_linked]])


def _hashes_without_each_word(words: Words) -> tuple[UInt64[np.ndarray, " words"], UInt64[np.ndarray, " texts"]]:
    """The hash of a text with each of its words left out in turn, and the hash of each whole text.

    A text's hash is the sum of word[i] * base**i. So leaving a word out divides the terms after it by the base, and
    one running sum gives all these hashes.
    """
    powers = np.cumprod(np.full(words.lengths.max(), _BASE, np.uint64))
    terms = words.hashes * powers[np.arange(len(words.hashes)) - words.starts[words.owners]]
    whole = np.add.reduceat(terms, words.starts)
    before = np.cumsum(terms) - terms
    before -= before[words.starts][words.owners]
    after = whole[words.owners] - before - terms
    return before + after * np.uint64(_INVERSE), whole


def _is_rarest(words: Words) -> Bool[np.ndarray, " words"]:
    """Whether a word is the rarest of those in its text that occur more than once in all the texts."""
    counts = _counts(words.hashes)
    counts[counts == 1] = len(counts)
    return counts == np.minimum.reduceat(counts, words.starts)[words.owners]


class OneWordApart(NamedTuple):
    """Pairs that are the same once at most one word is left out of each. They connect all such texts."""

    every: Pairs
    on_one_topic: Pairs
    """Only those that keep their rarest word, such as the city in "The city of Lodz is in Poland"."""
    added_or_dropped: Pairs
    """Only those that become one of the other texts, or are that text."""


def one_word_apart(words: Words) -> OneWordApart:
    without_a_word, whole = _hashes_without_each_word(words)
    keys = np.concatenate([without_a_word, whole])
    owners = np.concatenate([words.owners, np.arange(len(whole), dtype=np.int32)])
    is_long_enough = np.concatenate(
        [(words.lengths > FEWEST_SHARED_WORDS)[words.owners], words.lengths >= FEWEST_SHARED_WORDS]
    )
    shared = np.flatnonzero(is_long_enough & (_counts(keys) > 1))
    shared = shared[np.argsort(keys[shared])]
    keys, owners = keys[shared], owners[shared]

    is_whole_text = np.isin(keys, keys[shared >= len(without_a_word)])
    loses_rarest_word = np.concatenate([_is_rarest(words), np.zeros(len(whole), bool)])[shared]
    keeps_topic = is_whole_text | ~loses_rarest_word
    return OneWordApart(
        every=neighbours(keys, owners),
        on_one_topic=neighbours(keys[keeps_topic], owners[keeps_topic]),
        added_or_dropped=neighbours(keys[is_whole_text], owners[is_whole_text]),
    )


def _candidates(words: Words) -> Pairs:
    """Pairs that share one of their rarest trigrams. Each text is paired with the next two that offer the trigram."""
    trigrams = words.with_next(words.with_previous())
    counts = _counts(trigrams)
    shared = np.flatnonzero(counts > 1)
    rarest_first = shared[np.argsort(words.owners[shared].astype(np.int64) << 32 | counts[shared], kind="stable")]
    owners = words.owners[rarest_first]
    is_offered = np.ones(len(owners), bool)
    is_offered[_TRIGRAMS_OFFERED:] = owners[_TRIGRAMS_OFFERED:] != owners[:-_TRIGRAMS_OFFERED]
    offered = pl.DataFrame({"key": trigrams[rarest_first[is_offered]], "owner": owners[is_offered]})
    keys, owners = (column.to_numpy() for column in offered.sort("key", maintain_order=True))

    first, second = np.concatenate([neighbours(keys, owners, distance) for distance in (1, 2)], axis=1)
    are_of_like_length = np.abs(words.lengths[first] - words.lengths[second]) <= 2
    packed = pl.Series((first.astype(np.int64) << 32 | second)[are_of_like_length]).unique().sort().to_numpy()
    return np.stack([packed >> 32, packed & 0xFFFFFFFF])


def _unshared(words: Words, items: UInt64[np.ndarray, " words"], pairs: Pairs) -> Int[np.ndarray, "2 pairs"]:
    """For each text of each pair, how many of its distinct items the other text lacks."""
    from scipy.sparse import csr_array

    columns = (items >> np.uint64(2)).astype(np.int64)
    bounds = np.append(words.starts, len(items))
    held = csr_array((np.ones(len(items), bool), columns, bounds), shape=(len(words.lengths), 2**62))
    held.sum_duplicates()

    batches = np.array_split(pairs, 1 + words.lengths[pairs[0]].sum() // _WORDS_AT_ONCE, axis=1)
    shared = [np.diff(held[first].multiply(held[second]).indptr) for first, second in batches]
    return np.diff(held.indptr)[pairs] - np.concatenate(shared)


def two_edits_apart(words: Words) -> Pairs:
    """Pairs that differ by a word in each of two places, as two copies of a third text do.

    Two changed words side by side do not count, since they are usually the blank of a template. The search goes by
    rare trigrams, so it can miss a pair.
    """
    pairs = _candidates(words)
    lost_words = _unshared(words, words.hashes, pairs)
    are_close = ((lost_words <= 2) & (words.lengths[pairs] - lost_words >= FEWEST_SHARED_WORDS)).all(axis=0)
    pairs, lost_words = pairs[:, are_close], lost_words[:, are_close]

    last_words = words.hashes[words.starts + words.lengths - 1]
    end_differently = last_words[pairs[0]] != last_words[pairs[1]]
    lost_bigrams = _unshared(words, words.with_previous(), pairs) + end_differently
    # A run of n changed words changes n + 1 bigrams, counting those with the text's start and end.
    places = lost_bigrams - lost_words
    return pairs[:, ((places >= 2) & (lost_bigrams <= 4)).all(axis=0)]
