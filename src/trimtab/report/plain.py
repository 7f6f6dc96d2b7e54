"""The calculations behind the plain words of a report's first page."""

import math
import random
import re
from collections.abc import Sequence
from typing import TypeVar

from markupsafe import Markup
from rich.cells import cell_len

T = TypeVar("T")

_EXAMPLES = 3
_LONGEST_EXAMPLE = 170
_SIZES_OF_KL = ((0.02, "slight"), (0.15, "small"), (0.3, "moderate"))
"""A word for the KLs up to each of these. The glossary gives the same scale."""

_LETTERS_ON_A_SHEET = 4000
"""What a sheet of US Letter holds at full size, in a wide typeface. A4 holds more."""
_LETTERS_FOR_A_PARAGRAPH = 60
"""The room that a paragraph takes beyond its letters: the rest of its last line, and its margin."""


def size_of_kl(kl: float) -> str:
    return next((word for most, word in _SIZES_OF_KL if kl <= most), "large")


def less_likely(kl: float) -> str:
    """How much less likely a token of the original model's is after a change, as a geometric mean.

    KL is the mean of log(p / q) over the original model's tokens, so the geometric mean of q / p is exp(-KL).
    """
    share = -math.expm1(-kl)
    return f"{share:.0%} less likely" if share >= 0.01 else "about as likely"


def drawn_at_random(rows: Sequence[T], seed: int) -> list[T]:
    """A few rows. The draw depends only on the study's seed, so it is fair and can be repeated."""
    return random.Random(seed).sample(rows, min(_EXAMPLES, len(rows)))


def shortened(text: str) -> str:
    """A text on one line, cut so that three examples fit on the page."""
    line = " ".join(text.split())
    return line if len(line) <= _LONGEST_EXAMPLE else f"{line[:_LONGEST_EXAMPLE]}…"


def print_scale(page: str) -> float:
    """The factor by which the first page must shrink to print on one sheet. Its area falls as the factor's square."""
    paragraphs = len(re.findall(r"<(?:p|tr)\b", page))
    text = Markup(page).striptags()
    capitals = sum(letter.isupper() for letter in text)  # A capital can be twice as wide as another letter.
    letters = cell_len(text) + capitals + _LETTERS_FOR_A_PARAGRAPH * paragraphs
    return round(min(1, math.sqrt(_LETTERS_ON_A_SHEET / letters)), 3)
