"""The contrast set of a study that writes its own."""

from trimtab.assets import metadata
from trimtab.assets.data import contrast_from, contrast_set
from trimtab.assets.graph import Run, step
from trimtab.core.artifact import Artifact
from trimtab.data.examples import cases_of, take
from trimtab.data.rows import read_prompts
from trimtab.data.spec import TRAIN_ONLY, ContrastSource
from trimtab.stages import persona
from trimtab.stages.model import Model
from trimtab.stages.plan import Scoring
from trimtab.stages.sets import RowSet, Split
from trimtab.stages.steering.marking import Marking
from trimtab.study.persona import Persona
from trimtab.study.schema import Study


def _written(study: Study) -> bool:
    return study.persona is not None


def _spec(run: Run) -> Persona:
    assert run.study.persona
    return run.study.persona


@step(gpu=True, frozen=True, wanted=_written, show=metadata.facts("written", "instructions", "rubric"))
def persona_kit(run: Run) -> Artifact:
    """The instructions, questions and rubric: those that the study gives, and the rest from its author."""
    spec, questions = _spec(run), None
    if spec.questions:
        cases = cases_of(take(read_prompts(spec.questions, TRAIN_ONLY).frame, None, balance=False))
        questions = [case.prompt.text for case in cases[: spec.count]]
    if spec.author:
        spec.author.verify(run.bench)
    return persona.persona_kit(
        run.bench, persona.Commission(spec, questions, spec.author and spec.author.fingerprint(run.bench))
    )


@step(gpu=True, frozen=True, wanted=_written, show=metadata.facts("generated", "kept", "with_trait", "without_trait"))
def persona_contrast(run: Run, model: Model, persona_kit: Artifact) -> Artifact:
    """The model's replies under each instruction, as pairs that the judge agrees with."""
    spec = _spec(run)
    (scorer := spec.scorer_with(persona_kit.facts["rubric"])).verify(run.bench)
    return persona.persona_contrast(
        run.bench, model, persona_kit, Scoring.of(run.bench, scorer), spec.where, spec.reply_tokens
    )


@contrast_set.variant(wanted=_written)
def written_contrast_set(run: Run, persona_contrast: Artifact) -> RowSet:
    """The pairs that were kept, read as any file of pairs is."""
    return contrast_from(run, ContrastSource(path=persona_contrast.folder / persona.CONTRAST_FILE))


def settled(run: Run) -> Study:
    """The study, with a persona's own judge as its scorer of behaviour unless it names another."""
    study = run.study
    if not study.persona or study.steering.behaviour:
        return study
    scorer = study.persona.scorer_with(run.verified("persona_kit").facts["rubric"])
    return study.model_copy(update={"steer": study.steering.model_copy(update={"behaviour": scorer})})


def marking_of(run: Run, split: Split) -> Marking:
    return Marking(settled(run), split.facts)
