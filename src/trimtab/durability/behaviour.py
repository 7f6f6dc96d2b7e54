"""The measure of the behaviour, which the section that is tested passes in."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from trimtab.core.errors import BadInput
from trimtab.core.example import Case
from trimtab.evaluate.scoring import Scoring
from trimtab.methods.scorers import Scorer, TextScorer
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Bounds


@dataclass(frozen=True, kw_only=True)
class Behaviour(ABC):
    """How a behaviour is measured in generated text."""

    reply_tokens: int
    sign: int = 1
    """1 if the tested arm is meant to have more of it than the unedited model, and -1 if less."""
    prompts_sign: int = 1
    """Where the held-out prompts have two classes, 1 takes the negative ones and -1 the positive ones."""

    @property
    @abstractmethod
    def description(self) -> str:
        """What is measured, as a noun phrase."""

    @property
    def bounds(self) -> Bounds | None:
        return (0, 1)

    @abstractmethod
    def scores(self, ctx: StageContext, cases: Sequence[Case], replies: Sequence[str]) -> list[float | None]:
        """A score for each reply, or None where there is no usable one."""

    @abstractmethod
    def if_degenerate(self, score: float | None, flaw: str, unedited: float | None) -> float | None:
        """What a degenerate reply counts as. `unedited` is the unedited model's score on the same prompt."""

    def require_text(self, key: str) -> None:  # noqa: B027
        """Refuse a measure that cannot score generated text. `key` is the setting that needs it to."""


@dataclass(frozen=True, kw_only=True)
class Scored(Behaviour):
    """A behaviour that one of the study's scorers measures. A degenerate reply gets no credit toward the goal."""

    scoring: Scoring

    @property
    def description(self) -> str:
        return self.scoring.scorer.description

    @property
    def bounds(self) -> Bounds | None:
        return self.scoring.scorer.bounds

    def scores(self, ctx: StageContext, cases: Sequence[Case], replies: Sequence[str]) -> list[float | None]:
        return self.scoring.of_every_text(ctx, [case.prompt.text for case in cases], replies)

    def if_degenerate(self, score: float | None, flaw: str, unedited: float | None) -> float | None:
        return self.scoring.credited(score, flaw, unedited, self.sign)

    def require_text(self, key: str) -> None:
        if not isinstance(self.scoring.scorer, TextScorer):
            raise BadInput(
                f"`{key}` scores generated text, and this study's behaviour is scored on given replies. Name a scorer "
                "of text in `steer.behaviour`: phrases, regex, length, classifier or judge."
            )


def scored_by(ctx: StageContext, scorer: Scorer | None, key: str, reply_tokens: int) -> Behaviour:
    """A behaviour that is meant to rise. `key` is the setting that names its scorer."""
    if scorer is None:
        raise BadInput(f"`evaluate.durability` needs a behaviour to measure. Name a scorer in `{key}`.")
    return Scored(scoring=Scoring.of(ctx, scorer), reply_tokens=reply_tokens)
