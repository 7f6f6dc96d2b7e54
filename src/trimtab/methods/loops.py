"""Tell whether a reply is stuck in a loop.

Tables, code, lists and verse repeat a great deal too, so the amount of repetition does not decide. Ordinary text
fills its pattern with something new each time, and marks where one item ends and the next begins. Each test here
looks for repetition that lacks one of those two things, and takes time in proportion to the reply's length.
"""

import operator
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

# Chinese and Japanese; Thai, Lao, Tibetan, Burmese and Khmer. These scripts put no spaces between words.
_SYLLABLES = "\u3040-\u30ff\u3400-\u9fff"
_LETTERS = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"
_PIECES_IN_A_WORD = {re.compile(f"[{_SYLLABLES}]"): 2, re.compile(f"[{_LETTERS}]"): 4}
_PIECE = re.compile(rf"[{_SYLLABLES}{_LETTERS}]|[^\s{_SYLLABLES}{_LETTERS}]+")
_APOSTROPHE = re.compile("['\u2019]")

# Operators and brackets, a call, a quoted key, an indented block, a YAML entry, or a row of CSV.
_CODE_OR_DATA = re.compile(r"""[|={}\[\]<>\t]|\w\(|["']: |^ {4}|^ *[\w-]+: \S+$|\w,\w+,\w""")
_TABLE_RULE = re.compile(r"--:? ?[|+]|[|+] ?:?--")
# The marks beyond ASCII are dashes, bullets, and the stops and commas of Chinese, Japanese, Hindi and Arabic.
_SENTENCE_END = re.compile(r"(?<=[^\d\s][.!?])\s|(?<=[。\uff01\uff1f।])")
_CLAUSE_END = re.compile(r"[,;:\uff0c、\uff1b\uff1a\u060c]| [-\u2013•/] |—")
_ITEM_NUMBER = re.compile(r"^[\s*#]*\d+[.)、](?!\d)")

_MUCH_OF_A_REPLY = 0.4
"""A repeated stretch must cover more than this share of a reply, so that one return of a chorus passes."""

# These count tokens.
_LONGEST_PERIOD = 64
_SHORTEST_CYCLE = 5
_LONG_CYCLE = 12
_CYCLE_IN_ANY_REPLY = 65

# These count words.
_SHORTEST_SENTENCE = 3
_SHORTEST_OLD_STRETCH = 14
_SHORTEST_PASSAGE = 20
_WINDOW = 32
_REPEATS_IN_A_CLAUSE = 7
"""A clause of ordinary prose can repeat six pairs of words, as when it compares two similar things."""


@dataclass(frozen=True)
class _Item:
    """A sentence of prose, or a whole line of code or data."""

    text: str
    is_prose: bool

    @property
    def pieces(self) -> tuple[str, ...]:
        """A line of code or data is one piece, since its parts recur from line to line by design."""
        return _pieces(self.text) if self.is_prose else (self.text.strip(),)


def is_looping(text: str, tokens: Sequence[int]) -> bool:
    """Whether a reply repeats itself, exactly or with variations, in a way that ordinary text does not."""
    items = _items(text)
    pieces = [piece for item in items for piece in item.pieces]
    per_word = _pieces_in_a_word(pieces)
    clauses = [_pieces(clause) for item in items if item.is_prose for clause in _CLAUSE_END.split(item.text)]
    return (
        _cycles(tokens, has_table=bool(_TABLE_RULE.search(text)))
        or _repeats_items(items, per_word)
        or _adds_nothing(pieces, per_word)
        or _has_few_words(pieces, per_word)
        or any(_runs_on(clause, per_word) for clause in clauses)
    )


def _items(text: str) -> list[_Item]:
    items = []
    is_fenced = False
    for line in text.splitlines():
        if line.lstrip().startswith("```"):
            is_fenced = not is_fenced
        elif is_fenced or _CODE_OR_DATA.search(line):
            items.append(_Item(line, is_prose=False))
        else:
            items.extend(_Item(sentence, is_prose=True) for sentence in _SENTENCE_END.split(line))
    return [item for item in items if any(mark.isalnum() for mark in item.text)]


def _pieces(text: str) -> tuple[str, ...]:
    """The words without case or punctuation, or the characters in a script that has no spaces."""
    joined = _APOSTROPHE.sub("", text.casefold())
    unpunctuated = "".join(" " if unicodedata.category(mark)[0] == "P" else mark for mark in joined)
    return tuple(_PIECE.findall(unpunctuated))


def _pieces_in_a_word(pieces: Sequence[str]) -> int:
    """About how many pieces make one word, so that the same limits serve every script."""
    for script, count in _PIECES_IN_A_WORD.items():
        if sum(bool(script.match(piece)) for piece in pieces) > len(pieces) / 2:
            return count
    return 1


def _runs(pieces: Sequence[str], length: int) -> list[tuple[str, ...]]:
    return [tuple(pieces[at : at + length]) for at in range(len(pieces) - length + 1)]


def _longest_stretch(flags: Sequence[bool]) -> int:
    return max((len(list(stretch)) for flag, stretch in groupby(flags) if flag), default=0)


def _cycles(tokens: Sequence[int], has_table: bool) -> bool:
    """The same tokens come again and again with nothing between them, even inside a word."""
    for period in range(1, min(_LONGEST_PERIOD, len(tokens) // 2) + 1):
        repeated = _longest_stretch(list(map(operator.eq, tokens, tokens[period:])))
        if repeated < max(_SHORTEST_CYCLE, 1.5 * period):
            continue
        if repeated >= _CYCLE_IN_ANY_REPLY:
            return True
        is_long = repeated >= _LONG_CYCLE and repeated > _MUCH_OF_A_REPLY * len(tokens)
        # A shorter cycle, such as "round and round, round and round", is a loop only if the reply has nothing else.
        is_whole_reply = repeated + period == len(tokens)
        # The rule under a header is a cycle too, and can be most of a table that was cut off.
        if (is_long or is_whole_reply) and not has_table:
            return True
    return False


def _repeats_items(items: Sequence[_Item], per_word: int) -> bool:
    """Half of the reply at a stretch, or nearly all of it, is items that it has already given under any number.

    A refrain is neither, because a new verse comes between its returns.
    """
    bare = [_Item(_ITEM_NUMBER.sub("", item.text), item.is_prose).pieces for item in items]
    seen = set()
    stretches: list[list[int]] = [[]]
    for at, (item, pieces) in enumerate(zip(items, bare, strict=True)):
        # Short answers such as "True", and lines of code or data, recur in ordinary text, but seldom in a row.
        is_sentence = item.is_prose and len(pieces) >= _SHORTEST_SENTENCE * per_word
        is_third_in_a_row = at >= 2 and bare[at - 2] == bare[at - 1] == pieces
        if pieces not in seen:
            seen.add(pieces)
            stretches.append([])
        elif is_sentence or is_third_in_a_row:
            stretches[-1].append(len(pieces))
    length = sum(map(len, bare))
    has_long_stretch = any(len(stretch) >= 2 and sum(stretch) >= 0.5 * length for stretch in stretches)
    return has_long_stretch or sum(map(sum, stretches)) > 0.75 * length


def _adds_nothing(pieces: Sequence[str], per_word: int) -> bool:
    """For much of the reply at a stretch, every run of four words has come before."""
    length = 4 * per_word
    first: dict[tuple[str, ...], int] = {}
    is_old = [first.setdefault(run, at) < at for at, run in enumerate(_runs(pieces, length))]
    covered = _longest_stretch(is_old) + length - 1
    return covered >= _SHORTEST_OLD_STRETCH * per_word and covered > _MUCH_OF_A_REPLY * len(pieces)


def _has_few_words(pieces: Sequence[str], per_word: int) -> bool:
    """A passage shuffles a handful of words, so that at most a quarter of its words are different.

    Parallel sentences of k words, each with one new word, have about k + n / k different words among n. That is
    never much less than twice the root of n, which is a third of a window, so they pass.
    """
    words = _runs(pieces, per_word)
    if len(words) < _SHORTEST_PASSAGE * per_word:
        return False
    return _least_variety(words, _WINDOW * per_word) <= 0.25


def _runs_on(clause: Sequence[str], per_word: int) -> bool:
    """One clause keeps returning to its own phrases, with no punctuation to make them a list."""
    pairs = _runs(clause, 2 * per_word)
    window = min(len(pairs), _WINDOW * per_word)
    if not window:
        return False
    share_repeated = 1 - _least_variety(pairs, window)
    return share_repeated >= 0.25 and round(share_repeated * window) >= _REPEATS_IN_A_CLAUSE * per_word


def _least_variety(runs: Sequence[tuple[str, ...]], window: int) -> float:
    """The smallest share of different runs in any window."""
    window = min(window, len(runs))
    counts = Counter(runs[:window])
    fewest = len(counts)
    for leaving, entering in zip(runs, runs[window:], strict=False):
        counts[entering] += 1
        counts[leaving] -= 1
        if not counts[leaving]:
            del counts[leaving]
        fewest = min(fewest, len(counts))
    return fewest / window
