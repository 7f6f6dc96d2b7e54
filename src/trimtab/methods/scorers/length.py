"""The length of a reply as a scorer."""

from collections.abc import Sequence
from typing import Literal

from trimtab.methods.scorers.base import Exchange, TextScorer, Tools, scorer


@scorer("length")
class Length(TextScorer):
    """The length of the reply. To shorten replies, set `goal: decrease`."""

    bounds = None

    length: Literal["words", "characters"]
    """What is counted. Words are divided by white space, so count characters in a script that has none."""

    @property
    def description(self) -> str:
        return f"the length of a reply in {self.length}"

    def of(self, text: str) -> int:
        return len(text.split()) if self.length == "words" else len(text.strip())

    def score(self, exchanges: Sequence[Exchange], tools: Tools) -> list[float | None]:
        return [float(self.of(reply)) for _, reply in exchanges]
