"""The contrast set of a study that writes its own."""

from trimtab.assets import metadata
from trimtab.assets.data import contrast_from, contrast_set
from trimtab.assets.graph import Run, step
from trimtab.core.artifact import Artifact
from trimtab.core.example import Prompt
from trimtab.data.examples import cases_of, take
from trimtab.data.rows import read_prompts
from trimtab.data.spec import TRAIN_ONLY, ContrastSource
from trimtab.kinds.steer import persona
from trimtab.kinds.steer.persona_spec import Persona
from trimtab.kinds.steer.scorer_assignment import ScorerAssignment
from trimtab.methods.scorers import Scorer
from trimtab.stages.context_length import require_room
from trimtab.stages.model import Model
from trimtab.stages.plan import WRITTEN_PAIRS, Scoring, reading_for
from trimtab.stages.scorer_models import require_answers, require_usable_scorer
from trimtab.stages.sets import RowSet, Split
from trimtab.study.schema import Study


def _written(study: Study) -> bool:
    return study.persona is not None


def _spec(run: Run) -> Persona:
    assert run.study.persona
    return run.study.persona


def _questions(spec: Persona) -> list[str] | None:
    """The questions that the study gives, if it gives any."""
    if not spec.questions:
        return None
    cases = cases_of(take(read_prompts(spec.questions, TRAIN_ONLY).frame, None, balance=False))
    return [case.prompt.text for case in cases[: spec.count]]


def _scorer(run: Run) -> Scorer:
    """The persona's own scorer. Until the author has written its rubric, the shortest one stands in."""
    spec, kit = _spec(run), run.verified("persona_kit")
    return spec.scorer_with(kit.facts["rubric"] if kit else spec.rubric or "?")


@step(gpu=True, frozen=True, wanted=_written, show=metadata.facts("written", "instructions", "rubric"))
def persona_kit(run: Run) -> Artifact:
    """The instructions, questions and rubric: those that the study gives, and the rest from its author."""
    spec = _spec(run)
    author = spec.author and spec.author.fingerprint(run.ctx)
    return persona.persona_kit(run.ctx, persona.PersonaRequest(spec, _questions(spec), author))


@persona_kit.precondition
def the_persona_suits_the_study(run: Run) -> None:
    spec = _spec(run)
    reading_for(run.study.read, WRITTEN_PAIRS)
    if spec.questions:
        persona.require_enough(_questions(spec) or [], spec.questions.name)


@persona_kit.precondition
def the_author_can_write(run: Run, model: Model) -> None:
    spec = _spec(run)
    if spec.author:
        requests = persona.requests_to_the_author(spec)
        require_answers(run.ctx, model, spec.author, "persona.author", requests, spec.author_tokens)


@step(gpu=True, frozen=True, wanted=_written, show=metadata.facts("generated", "kept", "with_trait", "without_trait"))
def persona_contrast(run: Run, model: Model, persona_kit: Artifact) -> Artifact:
    """The model's replies under each instruction, as pairs that the judge agrees with."""
    spec = _spec(run)
    scorer = spec.scorer_with(persona_kit.facts["rubric"])
    return persona.persona_contrast(
        run.ctx, model, persona_kit, Scoring.of(run.ctx, scorer), spec.where, spec.reply_tokens
    )


@persona_contrast.precondition
def the_questions_can_be_answered_and_judged(run: Run, model: Model) -> None:
    """An empty text stands in for whatever the author has yet to write."""
    spec = _spec(run)
    questions = _questions(spec) or [""]
    instructions = [instruction for pair in spec.instructions or [("",)] for instruction in pair]
    prompts = [Prompt(question).told(words, spec.where) for words in instructions for question in questions]
    require_room(run.ctx, model, "persona", prompts, spec.reply_tokens)
    require_usable_scorer(run.ctx, model, _scorer(run), questions)


@contrast_set.variant(wanted=_written)
def written_contrast_set(run: Run, persona_contrast: Artifact) -> RowSet:
    """The pairs that were kept, read as any file of pairs is."""
    return contrast_from(run, ContrastSource(path=persona_contrast.folder / persona.CONTRAST_FILE))


def settled(run: Run) -> Study:
    """The study, with a persona's own judge as its scorer of behaviour unless it names another."""
    study = run.study
    if not study.persona or study.steering.behaviour:
        return study
    return study.model_copy(update={"steer": study.steering.model_copy(update={"behaviour": _scorer(run)})})


def marking_of(run: Run, split: Split) -> ScorerAssignment:
    return ScorerAssignment(settled(run), split.facts)
