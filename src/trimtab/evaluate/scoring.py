"""A scorer as the argument of a stage."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trimtab.core.errors import Problem
from trimtab.methods.coherence import visible
from trimtab.methods.scorers import Exchange, Scorer, TextScorer
from trimtab.stages.stage_context import StageContext


@dataclass(frozen=True)
class Scoring:
    """A scorer, with the hash of the files or the endpoint behind it, so that a stage's key follows those too."""

    scorer: Scorer
    identity: Any

    @classmethod
    def of(cls, ctx: StageContext, scorer: Scorer) -> "Scoring":
        pinned = scorer.fingerprint(ctx)
        return cls(scorer, [pinned, scorer.code] if scorer.code else pinned)

    def of_text(self, ctx: StageContext, prompts: Sequence[str], replies: Sequence[str]) -> list[float | None]:
        """Score replies, without their reasoning."""
        assert isinstance(self.scorer, TextScorer)
        exchanges = [Exchange(prompt, visible(reply)) for prompt, reply in zip(prompts, replies, strict=True)]
        return self.scorer.score(exchanges, ctx)

    def of_every_text(self, ctx: StageContext, prompts: Sequence[str], replies: Sequence[str]) -> list[float | None]:
        """As `of_text`, but it stops if a judge cannot be reached, since the gaps would stay in the cache for good."""
        unanswered_before = ctx.progress.unanswered
        scores = self.of_text(ctx, prompts, replies)
        if missed := ctx.progress.unanswered - unanswered_before:
            raise Problem(f"The judge did not answer {missed} requests. Run the study again once it does.")
        return scores

    def credited(self, score: float | None, flaw: str | None, unedited: float | None, sign: int) -> float | None:
        """A reply's score, where a degenerate reply gets no credit toward the goal.

        Such a reply gets the bound that is furthest from the goal. A scorer with no bounds, such as a length, gives it
        no better than `unedited`, which is the score of the original model's reply to the same prompt.
        """
        if flaw is None:
            return score
        if self.scorer.bounds:
            lowest, highest = self.scorer.bounds
            return float(lowest if sign > 0 else highest)
        if score is None or unedited is None:
            return None
        return min(score, unedited) if sign > 0 else max(score, unedited)

    def asking_once(self) -> "Scoring":
        """The same scoring, but a reply keeps its first score or lack of one, however often it is scored."""
        return _RememberingScoring(self.scorer, self.identity)


@dataclass(frozen=True)
class _RememberingScoring(Scoring):
    scores: dict[tuple[str, str], float | None] = field(default_factory=dict)

    def of_text(self, ctx: StageContext, prompts: Sequence[str], replies: Sequence[str]) -> list[float | None]:
        exchanges = list(zip(prompts, replies, strict=True))
        if new := [exchange for exchange in dict.fromkeys(exchanges) if exchange not in self.scores]:
            new_prompts, new_replies = zip(*new, strict=True)
            self.scores.update(zip(new, super().of_text(ctx, new_prompts, new_replies), strict=True))
        return [self.scores[exchange] for exchange in exchanges]
