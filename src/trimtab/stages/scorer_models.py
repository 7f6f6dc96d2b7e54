"""Check the models behind a study's scorers and its author, from their configurations and tokenizers."""

from collections.abc import Iterable, Sequence
from typing import TypeGuard

from trimtab.core.example import Prompt
from trimtab.methods.scorers import Exchange, Scorer
from trimtab.methods.scorers.answerer import GeneratorModel
from trimtab.methods.scorers.classifier import Classifier
from trimtab.methods.scorers.judge import Judge
from trimtab.model.spec import ModelSpec
from trimtab.stages.architecture import architecture, classifier_architecture
from trimtab.stages.context_length import require_room
from trimtab.stages.model import Model, other_model
from trimtab.stages.stage_context import StageContext


def is_local_judge(scorer: Scorer | None) -> TypeGuard[Judge]:
    return isinstance(scorer, Judge) and scorer.judge.model is not None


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
    if isinstance(scorer, Judge):
        questions = [Prompt(scorer.question(Exchange(prompt, ""))) for prompt in prompts]
        require_answers(ctx, base, scorer.judge, "judge", questions, scorer.judge.token_limit)
    elif isinstance(scorer, Classifier):
        spec = ModelSpec(id=scorer.classifier, revision=scorer.revision, dtype="float32")
        classifier_architecture(ctx, ctx.locate(spec))
