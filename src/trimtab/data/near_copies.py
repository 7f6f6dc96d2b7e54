"""Join groups whose texts are near copies: the same but for punctuation, or but for a word or two.

Statements from one template also differ by a word, and joining them would chain a whole file into one group. They are
told from copies by their number: a family that grows too large is a template, and only closer copies are joined in it.
"""

from typing import Literal

import numpy as np
import polars as pl
from jaxtyping import Int

from trimtab.data.word_edits import FEWEST_SHARED_WORDS, Pairs, Words, neighbours, one_word_apart, two_edits_apart

Reach = Literal["punctuation", "outside templates", "everywhere"]
"""Which near copies are joined: those that differ only in punctuation, also those that differ in words unless they
follow a template, or also the closest of those that do."""

_PUNCTUATION = r"[\p{P}[:punct:]]+"
WRITTEN_WITHOUT_SPACES = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"

_LARGEST_SHARE, _ALWAYS_ALLOWED, _NEVER_EXCEEDED = 1 / 25, 8, 100
"""A family of copies holds at most this share of the groups, but the limit stays between the two numbers."""
_LARGEST_SHARE_BY_PUNCTUATION = 1 / 5
"""Beyond this, the punctuation is what the texts are about, as in a task of matching brackets."""

Families = Int[np.ndarray, " groups"]
"""For each group, a number that it shares with the groups that it is joined to."""


def without_punctuation(subjects: pl.Series) -> pl.Series:
    """The same for subjects that differ only in punctuation and spaces. One that has nothing else stays as it is."""
    letters = subjects.str.replace_all(_PUNCTUATION, "").str.replace_all(" ", "", literal=True)
    return letters.zip_with(letters != "", subjects)


def _spaced_words(subjects: pl.Series) -> pl.Series:
    spaced = subjects.str.replace_all(_PUNCTUATION, "").str.replace_all(WRITTEN_WITHOUT_SPACES, " $0 ")
    return spaced.str.replace_all(" {2,}", " ").str.strip_chars(" ")


def _components(count: int, first: Int[np.ndarray, " pairs"], second: Int[np.ndarray, " pairs"]) -> Families:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    _, components = connected_components(graph, directed=False)
    return components


def _joined(count: int, links: list[Pairs], largest: float) -> Families:
    """The connected families of the first links. A family that is too large is formed anew from the next links."""
    families = np.arange(count)
    is_open = np.ones(count, bool)
    for pairs in links:
        first, second = pairs[:, is_open[pairs].all(axis=0)]
        if not len(first):
            continue
        components = _components(count, first, second)
        _, first_members, sizes = np.unique(components, return_index=True, return_counts=True)
        is_settled = is_open & (sizes[components] <= largest)
        families[is_settled] = first_members[components[is_settled]]
        is_open &= ~is_settled
    return families


def _by_punctuation(subjects: pl.Series, groups: np.ndarray) -> Families:
    keys = without_punctuation(subjects).hash().to_numpy()
    order = np.argsort(keys)
    count = int(groups.max()) + 1
    largest = max(_ALWAYS_ALLOWED, count * _LARGEST_SHARE_BY_PUNCTUATION)
    return _joined(count, [neighbours(keys[order], groups[order])], largest)


def _by_words(subjects: pl.Series, groups: np.ndarray, reach: Reach) -> Families:
    count = int(groups.max()) + 1
    texts = pl.DataFrame({"text": _spaced_words(subjects), "group": groups})
    is_long_enough = pl.col("text").str.count_matches(" ", literal=True) >= FEWEST_SHARED_WORDS - 1
    texts = texts.filter(is_long_enough, pl.col("text").is_first_distinct())
    if texts.is_empty():
        return np.arange(count)
    words, owners = Words.of(texts["text"]), texts["group"].to_numpy()
    del texts

    one_word = one_word_apart(words)
    links = [np.concatenate([one_word.every, two_edits_apart(words)], axis=1), one_word.every]
    if reach == "everywhere":
        links += [one_word.on_one_topic, one_word.added_or_dropped]
    largest = np.clip(count * _LARGEST_SHARE, _ALWAYS_ALLOWED, _NEVER_EXCEEDED)
    return _joined(count, [owners[pairs] for pairs in links], largest)


def first_copies(subjects: pl.Series, groups: pl.Series, reach: Reach) -> pl.Series:
    """For each line, the least subject of the groups that near copies join its own group to, or null if there is none.

    Lines with the same subject must be in the same group. The order of the lines plays no part.
    """
    lines = pl.DataFrame({"subject": subjects, "group": groups})
    distinct = lines.unique("subject").sort("subject")
    numbers = distinct["group"].rank("dense").to_numpy().astype(np.int32) - 1
    families = _by_punctuation(distinct["subject"], numbers)[numbers]
    if reach != "punctuation":
        _, families = np.unique(families, return_inverse=True)
        families = _by_words(distinct["subject"], families, reach)[families]

    distinct = distinct.with_columns(family=families, number=numbers)
    joins_groups = (pl.col("number").min() != pl.col("number").max()).over("family")
    copies = distinct.filter(joins_groups).select("subject", first=pl.col("subject").first().over("family"))
    return lines.join(copies, on="subject", how="left", maintain_order="left")["first"]
