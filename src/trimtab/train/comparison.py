"""A sample that edits are trained on."""

from dataclasses import dataclass

from trimtab.model.tokens import Tokens


@dataclass(frozen=True)
class Comparison:
    """A pair of replies, and the edits that are trained on it."""

    first: Tokens
    second: Tokens
    signs: dict[int, int]
    """By an edit's index, 1 if it should prefer the first reply, and -1 if the second."""
