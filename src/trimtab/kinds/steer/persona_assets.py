"""The assets of a study that writes its own contrast set, from a `persona`."""

from functools import partial

from trimtab.core.artifact import Artifact
from trimtab.core.example import Prompt
from trimtab.data.examples import cases_of, take
from trimtab.data.rows import read_prompts
from trimtab.data.spec import TRAIN_ONLY, ContrastSource
from trimtab.evaluate.scoring import Scoring
from trimtab.graph.asset import Asset, fields, with_upstream
from trimtab.graph.call import Call, call
from trimtab.graph.needs import WrittenContrast
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.steer.persona import (
    CONTRAST_FILE,
    INSTRUCTION_PAIRS,
    PersonaContrast,
    PersonaKit,
    PersonaRequest,
    persona_contrast,
    persona_kit,
    requests_to_the_author,
    require_enough,
)
from trimtab.kinds.steer.persona_spec import Persona
from trimtab.kinds.steer.plan import WRITTEN_PAIRS
from trimtab.methods.scorers import Scorer
from trimtab.model.spec import Reading
from trimtab.stages.context_length import require_room
from trimtab.stages.defaults import reading_for
from trimtab.stages.model import Model
from trimtab.stages.scorer_models import require_answers, require_usable_scorer
from trimtab.stages.stage_context import StageContext

_KIT = "persona_kit"
_SHORTEST_RUBRIC = "?"


def _scorer(persona: Persona, kit: Artifact[PersonaKit] | None) -> Scorer:
    """The scorer of the trait. Until the author has written the rubric, the shortest possible one stands in."""
    if kit:
        return persona.scorer_with(kit.result.rubric)
    return persona.scorer_with(persona.rubric or _SHORTEST_RUBRIC)


def _given_questions(persona: Persona) -> list[str] | None:
    if not persona.questions:
        return None
    rows = take(read_prompts(persona.questions, TRAIN_ONLY).frame, None, balance=False)
    return [case.prompt.text for case in cases_of(rows)[: persona.count]]


def _request(ctx: StageContext, persona: Persona, questions: list[str] | None) -> PersonaRequest:
    author = persona.author.fingerprint(ctx) if persona.author else None
    return PersonaRequest(persona, questions, author)


def _require_an_able_author(ctx: StageContext, model: Model, persona: Persona) -> None:
    assert persona.author
    requests = requests_to_the_author(persona)
    require_answers(ctx, model, persona.author, "persona.author", requests, persona.author_tokens)


def _require_room_to_answer_and_judge(
    ctx: StageContext, model: Model, persona: Persona, given_questions: list[str] | None, scorer: Scorer
) -> None:
    """An empty text stands in for whatever the author has yet to write."""
    questions = given_questions or [""]
    instructions = [instruction for pair in persona.instructions or [("",)] for instruction in pair]
    prompts = [Prompt(question).told(words, persona.where) for words in instructions for question in questions]
    require_room(ctx, model, "persona", prompts, persona.reply_tokens)
    require_usable_scorer(ctx, model, scorer, questions)


def _file_of(contrast: Artifact[PersonaContrast]) -> ContrastSource:
    return ContrastSource(path=contrast.folder / CONTRAST_FILE)


def _declare(persona: Persona, read: Reading, model: Asset[Model]) -> Call[ContrastSource]:
    """Declare the persona's two assets, and give the file of pairs that they end in."""
    questions = call(_given_questions, persona)
    kit = Asset(
        _KIT,
        call(persona_kit, call(_request, persona, questions)),
        "The instructions, questions and rubric: those that the study gives, and the rest from its author.",
        doing="Preparing instructions and questions for the trait",
        gpu=True,
        show=fields("written", "instructions", "rubric"),
    )
    kit.require(reading_for, read, WRITTEN_PAIRS)
    if persona.questions:
        kit.require(require_enough, questions, persona.questions.name)
    if persona.author:
        kit.require(_require_an_able_author, model, persona)

    scorer = call(_scorer, persona, kit)
    contrast = Asset(
        "persona_contrast",
        call(persona_contrast, model, kit, call(Scoring.of, scorer), persona.where, persona.reply_tokens),
        "The model's replies under each instruction, as pairs that the judge agrees with.",
        doing="Writing replies with the trait and without it",
        gpu=True,
        show=fields("generated", "kept", "with_trait", "without_trait"),
    )
    contrast.require(_require_room_to_answer_and_judge, model, persona, questions, scorer)
    return call(_file_of, contrast)


def contrast_written_by(persona: Persona, read: Reading) -> WrittenContrast:
    """The persona's pairs, as the study's contrast set. Its assets are declared when that set is."""
    instruction_pairs = len(persona.instructions) if persona.instructions else INSTRUCTION_PAIRS
    return WrittenContrast(
        source=partial(_declare, persona, read),
        examples={"train": 2 * persona.count, "select": persona.count // 5, "heldout": persona.count // 5},
        reply_tokens=persona.reply_tokens,
        replies=2 * instruction_pairs * persona.count,
        scorers=[persona.scorer] if persona.scorer else [],
    )


def scorer_of_the_trait(persona: Persona, shared: SharedAssets) -> Call[Scorer]:
    """The scorer that judged the study's written contrast set."""
    assert shared.contrast_set
    (kit,) = (asset for asset in with_upstream([shared.contrast_set]) if asset.name == _KIT)
    return call(_scorer, persona, kit)
