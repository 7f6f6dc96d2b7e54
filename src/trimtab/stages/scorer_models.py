"""Check the models behind a study's scorers and its author, from their configurations and tokenizers."""

from collections.abc import Iterable, Sequence
from typing import TypeGuard

from trimtab.core.example import Prompt
from trimtab.methods.scorers import Exchange, Scorer
from trimtab.methods.scorers.answerer import GeneratorModel
from trimtab.methods.scorers.axbench import judges_of
from trimtab.methods.scorers.classifier import Classifier
from trimtab.model.spec import ModelSpec
from trimtab.stages.architecture import architecture, classifier_architecture
from trimtab.stages.context_length import require_room
from trimtab.stages.model import Model, other_model
from trimtab.stages.stage_context import StageContext


def has_local_judge(scorer: Scorer | None) -> TypeGuard[Scorer]:
    return any(judge.judge.model for judge in judges_of(scorer))


def require_answers(
    ctx: StageContext, base: Model, answerer: GeneratorModel, key: str, questions: Iterable[Prompt], tokens: int
) -> None:
    """Refuse a judge or an author with no room to answer these questions. `base` is the study's own model."""
    answerer.verify(ctx)
    if answerer.model:
        model = other_model(ctx, base, answerer.model)
        architecture(ctx, model)
        require_room(ctx, model, key, questions, tokens)


def require_usable_scorer(ctx: StageContext, base: Model, scorer: Scorer, prompts: Sequence[str] = ("",)) -> None:
    """Refuse a scorer that could not score replies to these prompts, even if the replies were empty."""
    scorer.verify(ctx)
    for judge in judges_of(scorer):
        questions = [Prompt(judge.question(Exchange(prompt, ""))) for prompt in prompts]
        require_answers(ctx, base, judge.judge, "judge", questions, judge.judge.token_limit)
    if isinstance(scorer, Classifier):
        spec = ModelSpec(id=scorer.classifier, revision=scorer.revision, dtype="float32")
        classifier_architecture(ctx, ctx.locate(spec))
