"""Check the models behind a study's scorers and its author, from their configurations and tokenizers."""

from collections.abc import Iterable, Sequence
from typing import TypeGuard

from trimtab.core.example import Prompt
from trimtab.engine.spec import ModelSpec
from trimtab.methods.scorers import Exchange, Scorer
from trimtab.methods.scorers.answerer import Answerer
from trimtab.methods.scorers.classifier import Classifier
from trimtab.methods.scorers.judge import Judge
from trimtab.stages.architecture import architecture, classifier_architecture
from trimtab.stages.bench import Bench
from trimtab.stages.context import require_room
from trimtab.stages.model import Model, other_model


def is_local_judge(scorer: Scorer | None) -> TypeGuard[Judge]:
    return isinstance(scorer, Judge) and scorer.judge.model is not None


def require_answers(
    bench: Bench, base: Model, answerer: Answerer, key: str, questions: Iterable[Prompt], tokens: int
) -> None:
    """Refuse a judge or an author with no room to answer these questions. `base` is the study's own model."""
    answerer.verify(bench)
    if answerer.model:
        model = other_model(bench, base, answerer.model)
        architecture(bench, model)
        require_room(bench, model, key, questions, tokens)


def require_usable_scorer(bench: Bench, base: Model, scorer: Scorer, prompts: Sequence[str] = ("",)) -> None:
    """Refuse a scorer that could not score replies to these prompts, even if the replies were empty."""
    scorer.verify(bench)
    if isinstance(scorer, Judge):
        questions = [Prompt(scorer.question(Exchange(prompt, ""))) for prompt in prompts]
        require_answers(bench, base, scorer.judge, "judge", questions, scorer.judge.token_limit)
    elif isinstance(scorer, Classifier):
        spec = ModelSpec(id=scorer.classifier, revision=scorer.revision, dtype="float32")
        classifier_architecture(bench, bench.locate(spec))
