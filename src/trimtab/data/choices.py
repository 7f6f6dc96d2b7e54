"""Two-way questions: answers such as `(A)` or `Yes`, and the same question with its options in the other order."""

import re
from collections.abc import Iterable

from trimtab.core.example import Pair

SECOND_OPTION = "(B) "
"""A prompt that lacks this has no options to exchange."""

_ANSWER = re.compile(r"\s*\(?([A-Z]|[Yy]es|[Nn]o|[Tt]rue|[Ff]alse)\)?\.?\s*")
_OPTIONS = re.compile(r"(?P<head>.*\n[ \t]*\(A\) )(?P<a>[^\n]+)(?P<gap>\n+[ \t]*\(B\) )(?P<b>[^\n]+)(?P<tail>.*)", re.S)
_AFFIRMING = {"yes": "", "true": ""}


def _answer(reply: str) -> str | None:
    return match[1].casefold() if (match := _ANSWER.fullmatch(reply)) else None


def are_answers(replies: Iterable[str | None]) -> bool:
    return all(reply is not None and _answer(reply) for reply in replies)


def leads(pair: Pair) -> bool:
    """Whether the behaviour's answer is the earlier letter, or the Yes."""
    positive, negative = _answer(pair.positive) or "", _answer(pair.negative) or ""
    return _AFFIRMING.get(positive, positive) < _AFFIRMING.get(negative, negative)


def mirrored_prompt(prompt: str) -> str | None:
    """The question with options (A) and (B) exchanged, if it has those two and no more."""
    if SECOND_OPTION not in prompt or "(C)" in prompt or not (match := _OPTIONS.fullmatch(prompt)):
        return None
    return f"{match['head']}{match['b']}{match['gap']}{match['a']}{match['tail']}"


def mirrored_answer(reply: str) -> str | None:
    return reply.translate(str.maketrans("AB", "BA")) if _answer(reply) in ("a", "b") else None
