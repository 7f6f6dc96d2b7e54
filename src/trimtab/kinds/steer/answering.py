"""Whether an edited model still answers its prompts, and whether a study is held to that."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from jaxtyping import Float

from trimtab.core.artifact import Artifact
from trimtab.core.example import Case, Prompt
from trimtab.core.result import Result
from trimtab.data.near_copies import WRITTEN_WITHOUT_SPACES
from trimtab.evaluate.relevance import LEAST_RELEVANCE, relevance
from trimtab.evaluate.scoring import Scoring
from trimtab.kinds.steer.sides import replies_of_the_data
from trimtab.kinds.steer.spec import Sizes, Steer
from trimtab.kinds.steer.trial import original_exchanges
from trimtab.methods.coherence import visible
from trimtab.methods.scorers.axbench import AxBench
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_REPLIES_TRIED = 64
_LEAST_SHARE = 0.2
"""The share of the data's own replies that must answer for a study to be held to answering.

Replies that could follow many prompts, such as most of a short review, answer less clearly than a model's own do.
"""

_LEAST_LEAD_OVER_SWAPPED = 0.5
"""How far the share of replies that answer their own prompts must exceed the share that answer another's."""

Answered = Float[np.ndarray, " replies"]
"""1 for a reply that answers its prompt, 0 for one that does not, and NaN where that is not known."""


def _words(text: str) -> set[str]:
    """In scripts that are written without spaces, each character counts as a word."""
    plain = pl.Series([unicodedata.normalize("NFKC", text).casefold()])
    spaced = plain.str.replace_all(WRITTEN_WITHOUT_SPACES, " $0 ")
    return set(spaced.str.extract_all(r"\w+").item())


def holds_reference(case: Case, reply: str) -> float:
    """Whether a reply has over half of the words that some reference answer adds to the prompt."""
    if not case.references:
        return np.nan
    said, asked = _words(visible(reply)), _words(case.prompt.text)
    added = [_words(reference) - asked or _words(reference) for reference in case.references]
    return float(any(2 * len(words & said) > len(words) for words in added))


@dataclass(frozen=True)
class AnswerTest:
    """The way to tell whether a reply answers: by reference answers, else by a judge, else by the unedited model."""

    by_references: bool
    judge: Scoring | None

    @property
    def description(self) -> str:
        if self.by_references:
            return "A reply answers if it holds most of a reference answer."
        if self.judge:
            return "A reply answers if the judge gives it more than 0 for following the instruction."
        return (
            "A reply answers if the unedited model finds it clearly likelier after its own prompt than after others, "
            "not counting the words that it copies."
        )

    def answered(self, cached_model: CachedModel, cases: Sequence[Case], replies: Sequence[str]) -> Answered:
        if self.by_references:
            return np.array([holds_reference(case, reply) for case, reply in zip(cases, replies, strict=True)])
        if self.judge:
            scores = self.judge.of_text(cached_model.ctx, [case.prompt.text for case in cases], replies)
            return np.ceil(np.array(scores, dtype=float))
        return _is_relevant(cached_model, [case.prompt for case in cases], replies)


def answer_test_for(ctx: StageContext, steer: Steer, select: SelectSplit) -> AnswerTest:
    by_references = any(case.references for case in select.cases(steer.sign))
    if isinstance(steer.behaviour, AxBench) and not by_references:
        return AnswerTest(by_references=False, judge=Scoring.of(ctx, steer.behaviour.instruction_judge))
    return AnswerTest(by_references, judge=None)


def _is_relevant(cached_model: CachedModel, prompts: Sequence[Prompt], replies: Sequence[str]) -> Answered:
    nats = relevance(cached_model.ctx, cached_model.model, prompts, replies)
    return (nats > LEAST_RELEVANCE).astype(float)


class AnsweringRule(Result):
    applies: bool
    reason: str
    """A sentence on why the study is held to answering, or is not."""
    allowance: float = 0.0
    """How much further than the tolerance the share of replies that answer may fall, as the data's own replies do."""


class Answering(Artifact):
    """Whether a study's edit must keep the model answering."""

    result: AnsweringRule

    def as_tested(self) -> None:
        """It is a rule for the edit, and is not itself put to the test."""
        return


def _original_replies(cached_model: CachedModel, cases: Sequence[Case], sizes: Sizes) -> tuple[list[Prompt], list[str]]:
    exchanges = original_exchanges(cached_model, cases[: sizes.select_prompts], sizes.reply_limit)
    return [prompt for prompt, _ in exchanges], [reply.text for _, reply in exchanges]


def _rule_from_the_models_replies(cached_model: CachedModel, cases: Sequence[Case], sizes: Sizes) -> AnsweringRule:
    """For data with no replies. `cases` are the prompts on which the model already behaves as the edit should make it.

    One refusal suits all such prompts equally, and so does any ending to a sentence that a base model is to continue.
    So the replies must answer far more often than they seem to when they are swapped.
    """
    prompts, replies = _original_replies(cached_model, cases, sizes)
    own = _is_relevant(cached_model, prompts, replies).mean()
    swapped = _is_relevant(cached_model, prompts, replies[1:] + replies[:1]).mean()
    found = (
        f"The data has no replies, so the model's own were tried: {own:.0%} answer their prompts, "
        f"and {swapped:.0%} seem to when they are swapped."
    )
    return AnsweringRule(applies=bool(own - swapped >= _LEAST_LEAD_OVER_SWAPPED), reason=found)


@stage(Answering, role="fit")
def answering_rule(
    ctx: StageContext,
    folder: Path,
    model: Model,
    train: TrainSplit | None,
    select: SelectSplit,
    test: AnswerTest,
    wanted: bool | None,
    sign: int,
    orientation: int,
    sizes: Sizes,
    tolerance: float,
) -> AnsweringRule:
    """Hold the edit to answering if the replies that it aims at answer their own prompts."""
    if wanted is not None:
        return AnsweringRule(applies=wanted, reason=f"The study says `answering: {str(wanted).lower()}`.")
    if test.by_references or test.judge:
        return AnsweringRule(applies=True, reason="The study says how to tell whether a reply answers.")
    if select.result.answers:
        return AnsweringRule(applies=False, reason="The data's replies only pick one of two answers.")
    cases = select.cases(sign)
    if not cases[0].prompt.chat:
        return AnsweringRule(applies=False, reason="The prompts are texts to be continued, and ask nothing.")

    cached_model = CachedModel(ctx, model)
    aims_at_positives = sign * orientation > 0
    aimed_at = replies_of_the_data(train, select, _REPLIES_TRIED).side(aims_at_positives)
    if not (aimed_at.examples and aimed_at.prompts[0].text):
        return _rule_from_the_models_replies(cached_model, select.cases(-sign), sizes)
    side = "positive" if aims_at_positives else "negative"
    share = float(_is_relevant(cached_model, aimed_at.prompts, aimed_at.texts).mean())
    counted = f"{share:.0%} of {len(aimed_at.examples)}"
    if share < _LEAST_SHARE:
        reason = f"The edit aims at replies that give no answer, like the data's own {side} examples."
        return AnsweringRule(applies=False, reason=reason)
    originals_share = float(_is_relevant(cached_model, *_original_replies(cached_model, cases, sizes)).mean())
    return AnsweringRule(
        applies=True,
        reason=f"Of the data's own {side} replies, {counted} answer their prompts.",
        allowance=float(np.clip(originals_share - share, 0, tolerance)),
    )
