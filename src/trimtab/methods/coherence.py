"""Tell the replies that can count as success from empty, looping and garbled ones."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from trimtab.core.example import Reply
from trimtab.methods.loops import is_looping
from trimtab.model.reasoning import standardised

_THINKING = re.compile(r"<think>.*?(</think>|$)", re.S)
_RULES = re.compile(r"[-=]{3,}")
_ARRANGED_NUMBERS = re.compile(r"[=|\[]|\d, -?\d|^(\d+\.|[-*]) \d", re.M)
ALL_ALIKE = "the same for every prompt"

_RUN = 4
_SAME_FOR_ALL = 0.9
_FEWEST_TO_COMPARE = 5


def visible(text: str) -> str:
    """What the user would see: the reply without its reasoning. An unclosed block hides the rest."""
    return _THINKING.sub("", standardised(text)).rpartition("</think>")[2]


def repetition(reply: Reply) -> float:
    """The share of runs of four tokens that repeat an earlier run."""
    runs = [reply.tokens[at : at + _RUN] for at in range(len(reply.tokens) - _RUN + 1)]
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def _garbled(text: str) -> bool:
    # The token limit can cut the last character in two.
    marks = [mark for mark in text.rstrip("\ufffd") if not mark.isspace()]
    broken = sum(mark == "\ufffd" or unicodedata.category(mark) == "Cc" for mark in marks)
    return broken > 0.1 * len(marks) or _wordless(text)


def _wordless(text: str) -> bool:
    """Whether a text has next to no letters, and is not a calculation, a table or a list of numbers either."""
    marks = [mark for mark in _RULES.sub("", text) if not mark.isspace()]
    if not any(mark.isalnum() for mark in marks):
        return True
    letters = sum(unicodedata.category(mark)[0] in "LM" for mark in marks)
    if len(marks) < 20 or letters >= 0.1 * len(marks):
        return False
    digits = sum(mark.isdigit() for mark in marks)
    return digits < 0.2 * len(marks) or not _ARRANGED_NUMBERS.search(text)


class CheckedReply(NamedTuple):
    """A reply's text, and what makes it degenerate when it is taken by itself, if anything."""

    text: str
    flaw: str | None


def _flaw(reply: Reply) -> str | None:
    text = visible(reply.text).strip()
    if "<think>" in standardised(reply.text).rpartition("</think>")[2]:
        return "truncated while thinking"
    if not text:
        return "empty"
    if _garbled(text):
        return "garbled"
    return "looping" if is_looping(text, reply.tokens) else None


def checked(reply: Reply) -> CheckedReply:
    return CheckedReply(reply.text, _flaw(reply))


def flaws_among(replies: Sequence[CheckedReply]) -> list[str | None]:
    """Each of one arm's replies' own flaw, or else the flaw of being what the arm says to nearly every prompt."""
    texts = [visible(reply.text).strip() for reply in replies]
    counts = Counter(texts)
    can_compare = len(texts) >= _FEWEST_TO_COMPARE
    alike = {text for text, count in counts.items() if can_compare and count > _SAME_FOR_ALL * len(texts)}
    return [reply.flaw or (ALL_ALIKE if text in alike else None) for reply, text in zip(replies, texts, strict=True)]


def flaws(replies: Sequence[Reply]) -> list[str | None]:
    """For each of one arm's replies, what makes it degenerate, if anything."""
    return flaws_among([checked(reply) for reply in replies])
