"""Find the words and phrases that one model's replies hold more often than another's, beyond chance."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from trimtab.core.result import Result
from trimtab.methods.coherence import visible
from trimtab.stats.verdict import SIGNIFICANCE

_WORD = re.compile(r"\w+(?:['\u2019]\w+)*")
_LONGEST_PHRASE = 8
_FEWEST_REPLIES = 6
"""A text in fewer replies, of both models together, could not be significant. It is not counted as a test."""
_SAME_CHANGE = 0.8
"""A phrase is left out if it is part of a longer one that has this share of its change."""
_RARE_CONTINUATION = 0.25
"""It is also left out if it has less than this share of the change of a phrase that it contains."""

Words = tuple[str, ...]


class Change(Result):
    text: str
    before: float
    """The share of the base model's replies that hold it."""
    after: float

    @property
    def rise(self) -> float:
        return self.after - self.before


def words_of(reply: str) -> list[str]:
    """The words of a reply, without case, punctuation or reasoning."""
    return _WORD.findall(visible(reply).casefold())


def _runs_in(reply: str, lengths: range) -> set[Words]:
    words = words_of(reply)
    return {tuple(words[start : start + length]) for length in lengths for start in range(len(words) - length + 1)}


def _significant(before: Sequence[str], after: Sequence[str], groups: Sequence[str], lengths: range) -> list[Change]:
    """The runs of these lengths that changed, with the greatest rise first.

    Each gets a sign test on the groups in which it became more or less common. The p-values are adjusted by the method
    of Benjamini and Hochberg, which bounds the expected share of chance findings.
    """
    from scipy.stats import binom, false_discovery_control

    counts_before: Counter[Words] = Counter()
    counts_after: Counter[Words] = Counter()
    change_in_group: dict[str, Counter[Words]] = {group: Counter() for group in groups}
    for old_reply, new_reply, group in zip(before, after, groups, strict=True):
        old, new = _runs_in(old_reply, lengths), _runs_in(new_reply, lengths)
        counts_before.update(old)
        counts_after.update(new)
        change_in_group[group].update(new - old)
        change_in_group[group].subtract(old - new)
    tested = sorted(run for run, count in (counts_before + counts_after).items() if count >= _FEWEST_REPLIES)
    if not tested:
        return []

    rises = Counter(run for own in change_in_group.values() for run, change in own.items() if change > 0)
    falls = Counter(run for own in change_in_group.values() for run, change in own.items() if change < 0)
    up, down = np.array([[rises[run], falls[run]] for run in tested]).T
    p = np.minimum(1, 2 * binom.cdf(np.minimum(up, down), up + down, 0.5))
    changes = [
        Change(text=" ".join(run), before=counts_before[run] / len(before), after=counts_after[run] / len(after))
        for run, adjusted in zip(tested, false_discovery_control(p), strict=True)
        if adjusted <= SIGNIFICANCE
    ]
    # Of words that rose alike, the longer says more.
    return sorted(changes, key=lambda change: (-round(change.rise, 9), -len(change.text), change.text))


def changed_words(before: Sequence[str], after: Sequence[str], groups: Sequence[str]) -> list[Change]:
    """The replies are to the same prompts, in the same order."""
    return _significant(before, after, groups, range(1, 2))


def _repeats(phrase: Change, other: Change) -> bool:
    """Whether a phrase is part of another, or overlaps all but one of its words, and changed about as much."""
    words = phrase.text.split()
    parts = [words] if len(words) < _LONGEST_PHRASE else [words[1:], words[:-1]]
    is_within = any(f" {' '.join(part)} " in f" {other.text} " for part in parts)
    return is_within and other.rise * phrase.rise > 0 and abs(other.rise) >= _SAME_CHANGE * abs(phrase.rise)


def _is_a_rare_continuation(phrase: Change, other: Change) -> bool:
    return f" {other.text} " in f" {phrase.text} " and abs(phrase.rise) < _RARE_CONTINUATION * abs(other.rise)


def changed_phrases(before: Sequence[str], after: Sequence[str], groups: Sequence[str]) -> list[Change]:
    """As `changed_words`, for runs of several words. A long phrase is listed without its parts."""
    changes = _significant(before, after, groups, range(2, _LONGEST_PHRASE + 1))
    longest_first = sorted(changes, key=lambda change: -len(change.text.split()))
    left_out = set()
    for index, phrase in enumerate(longest_first):
        is_repeated = any(_repeats(phrase, longer) for longer in longest_first[:index])
        if is_repeated or any(_is_a_rare_continuation(phrase, shorter) for shorter in longest_first[index + 1 :]):
            left_out.add(phrase.text)
    return [change for change in changes if change.text not in left_out]
