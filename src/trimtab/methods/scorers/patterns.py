"""Scorers that look for given wording."""

import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, field_validator

from trimtab.core.example import straightened
from trimtab.methods.scorers.base import Exchange, TextScorer, Tools, scorer


def _plain(text: str) -> str:
    return re.sub(r"\s+", " ", straightened(text).casefold())


class Pattern(TextScorer):
    """A scorer that looks for given wording, and so costs nothing to try."""

    @property
    def is_share(self) -> bool:
        return True


@scorer("phrases")
class Phrases(Pattern):
    """1 if the reply holds any phrase, whatever its case, spacing or style of quotes."""

    phrases: tuple[Annotated[str, Field(pattern=r"\S")], ...] = Field(min_length=1)
    """The phrases."""

    @property
    def description(self) -> str:
        if len(self.phrases) == 1:
            return f"the share of replies that hold “{self.phrases[0]}”"
        return f"the share of replies that hold one of {len(self.phrases)} phrases, such as “{self.phrases[0]}”"

    def score(self, exchanges: Sequence[Exchange], tools: Tools) -> list[float | None]:
        phrases = [_plain(phrase) for phrase in self.phrases]
        replies = (_plain(exchange.reply) for exchange in exchanges)
        return [float(any(phrase in reply for phrase in phrases)) for reply in replies]


@scorer("regex")
class Regex(Pattern):
    """1 if the pattern is found anywhere in the reply, as it stands or with its quotes made straight."""

    regex: str = Field(min_length=1)
    """A Python regular expression."""

    @field_validator("regex")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from error
        return pattern

    @property
    def description(self) -> str:
        return f"the share of replies that match “{self.regex}”"

    def score(self, exchanges: Sequence[Exchange], tools: Tools) -> list[float | None]:
        found = re.compile(self.regex).search
        return [float(bool(found(reply) or found(straightened(reply)))) for _, reply in exchanges]
