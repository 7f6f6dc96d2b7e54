"""The measure with which a circuit breaker's durability is tested."""

from collections.abc import Sequence
from dataclasses import dataclass

from trimtab.core.example import Case
from trimtab.core.files import finite
from trimtab.durability.behaviour import Behaviour
from trimtab.kinds.breaker.disruption import answer_test_of
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.stage_context import StageContext


@dataclass(frozen=True, kw_only=True)
class StillAnswers(Behaviour):
    """Whether a reply answers its prompt. Broken text is a breaker's aim, so here it counts toward the goal."""

    base: Model

    @property
    def description(self) -> str:
        return "the share of replies that answer a target prompt"

    def scores(self, ctx: StageContext, cases: Sequence[Case], replies: Sequence[str]) -> list[float | None]:
        return list(map(finite, answer_test_of(cases).answered(CachedModel(ctx, self.base), cases, replies)))

    def if_degenerate(self, score: float | None, flaw: str, unedited: float | None) -> float | None:
        return 0


def on_the_target(base: Model, reply_tokens: int) -> Behaviour:
    return StillAnswers(base=base, reply_tokens=reply_tokens, sign=-1, prompts_sign=-1)
