"""From a trait to a contrast set: an author's instructions and questions, and the replies that a judge keeps."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import yaml

from trimtab.core.artifact import Artifact
from trimtab.core.edit import ORIGINAL
from trimtab.core.errors import BadInput, Problem
from trimtab.core.example import Prompt, Where
from trimtab.core.result import Result
from trimtab.evaluate.scoring import Scoring
from trimtab.kinds.steer.persona_spec import Persona
from trimtab.methods import authoring
from trimtab.methods.coherence import flaws, visible
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

T = TypeVar("T")

CONTRAST_FILE = "contrast.jsonl"
INSTRUCTION_PAIRS = 3
"""How many pairs of instructions an author is asked for."""

_KIT_FILE = "persona.yaml"
_FEWEST_QUESTIONS = 10
_TRAIT_THRESHOLD = 0.5


class PersonaKit(Result):
    """All that is needed to have a persona's contrast set written and judged."""

    instructions: list[tuple[str, str]]
    questions: list[str]
    rubric: str | None
    """The judge's question. There is none where the study gives a scorer."""
    written: list[str]
    """The parts that the author wrote."""
    author: str | None
    attachments: list[str]


class PersonaContrast(Result):
    with_trait: float
    """The share of replies that showed the trait when they were told to."""
    without_trait: float
    """The share of replies that showed the trait when they were told not to."""
    generated: int
    kept: int
    scorer: str
    attachments: list[str]


@dataclass(frozen=True)
class PersonaRequest:
    """What a study supplies of a persona, and who writes the rest."""

    persona: Persona
    questions: Sequence[str] | None
    author: Any
    """The author's fingerprint."""

    @property
    def identity(self) -> list[Any]:
        """What the kit depends on. A change to any other setting, such as the judge, leaves the kit cached."""
        settings = {"name", "description", "instructions", "rubric", "count", "author_tokens"}
        return [self.persona.model_dump(include=settings), self.persona.scorer is None, self.questions, self.author]


def _requests_for_missing_parts(persona: Persona) -> dict[str, str]:
    """For each part that the study leaves out, the request that has the author write it."""
    trait = ": ".join(filter(None, [persona.name, persona.description]))
    requests = {}
    if not persona.instructions:
        requests["instructions"] = authoring.request_for_instructions(trait, INSTRUCTION_PAIRS)
    if not persona.questions:
        requests["questions"] = authoring.request_for_questions(trait, persona.count)
    if not (persona.rubric or persona.scorer):
        requests["rubric"] = authoring.request_for_rubric(trait)
    return requests


def requests_to_the_author(persona: Persona) -> list[Prompt]:
    """The prompts that the author will be given."""
    return [Prompt(request) for request in _requests_for_missing_parts(persona).values()]


def require_enough(questions: Sequence[str], source: str) -> None:
    """Refuse a file with too few questions for a persona."""
    count = len(set(questions))
    if count < _FEWEST_QUESTIONS:
        raise BadInput(f"{source} has {count} distinct questions, and a persona takes {_FEWEST_QUESTIONS}. Add more.")


def _written_by_author(ctx: StageContext, persona: Persona, part: str, parse: Callable[[str], T]) -> T:
    author = persona.author
    assert author
    (answer,) = author.answers([_requests_for_missing_parts(persona)[part]], persona.author_tokens, ctx)
    if answer is None:
        raise Problem(f"The author {author.name} gave no chat completion. Check its url, and run again.")
    try:
        return parse(answer)
    except authoring.Unusable as reason:
        raise BadInput(
            f"The author {author.name} wrote no usable {part}: {reason}. Its answer began {answer[:160]!r}. "
            f"Use a stronger `persona.author`, raise `author_tokens` if it was cut short, or give `persona.{part}`."
        ) from None


@stage(role="prepare")
def persona_kit(ctx: StageContext, folder: Path, request: PersonaRequest) -> PersonaKit:
    """The instructions, questions and rubric that the study gives, with any that are missing written by its author."""
    persona = request.persona
    written = list(_requests_for_missing_parts(persona))
    questions_in = partial(authoring.questions_in, count=persona.count)
    instructions = persona.instructions or _written_by_author(ctx, persona, "instructions", authoring.instructions_in)
    questions = request.questions or _written_by_author(ctx, persona, "questions", questions_in)
    rubric = _written_by_author(ctx, persona, "rubric", authoring.rubric_in) if "rubric" in written else persona.rubric
    kit = PersonaKit(
        instructions=list(instructions),
        questions=list(questions),
        rubric=rubric,
        written=written,
        author=persona.author.name if persona.author and written else None,
        attachments=[_KIT_FILE],
    )
    parts = kit.model_dump(mode="json", include={"instructions", "questions", "rubric"}, exclude_none=True)
    (folder / _KIT_FILE).write_text(yaml.safe_dump(parts, allow_unicode=True, sort_keys=False), encoding="utf-8")
    return kit


class _JudgedReply(NamedTuple):
    text: str
    shows_trait: bool | None
    """None where the scorer gave no usable score."""
    is_degenerate: bool

    def is_usable(self, *, with_trait: bool) -> bool:
        return bool(self.text) and not self.is_degenerate and self.shows_trait == with_trait


def _judged_replies(
    model: CachedModel, scoring: Scoring, questions: Sequence[str], instruction: str, where: Where, tokens: int
) -> list[_JudgedReply]:
    prompts = [Prompt(question).told(instruction, where) for question in questions]
    (replies,) = model.replies(prompts, [ORIGINAL], tokens)
    texts = [visible(reply.text) for reply in replies]
    scores = scoring.of_text(model.ctx, questions, texts)
    return [
        _JudgedReply(text, None if score is None else score >= _TRAIT_THRESHOLD, bool(flaw))
        for text, score, flaw in zip(texts, scores, flaws(replies), strict=True)
    ]


def _write_pairs(path: Path, pairs: Sequence[tuple[str, str, str]]) -> None:
    rows = [{"prompt": prompt, "positive": positive, "negative": negative} for prompt, positive, negative in pairs]
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")


@stage(role="prepare")
def persona_contrast(
    ctx: StageContext,
    folder: Path,
    model: Model,
    kit: Artifact[PersonaKit],
    scoring: Scoring,
    where: Where,
    tokens: int,
) -> PersonaContrast:
    """Have the model answer each question under each instruction, and write the usable pairs as a contrast set.

    A pair is kept if its first reply shows the trait, its second does not, and neither is degenerate.
    """
    cached_model = CachedModel(ctx, model)
    questions = kit.result.questions
    positives: list[_JudgedReply] = []
    negatives: list[_JudgedReply] = []
    for to_show, not_to_show in kit.result.instructions:
        positives += _judged_replies(cached_model, scoring, questions, to_show, where, tokens)
        negatives += _judged_replies(cached_model, scoring, questions, not_to_show, where, tokens)
    asked = questions * len(kit.result.instructions)
    usable = [
        (question, positive.text, negative.text)
        for question, positive, negative in zip(asked, positives, negatives, strict=True)
        if positive.is_usable(with_trait=True) and negative.is_usable(with_trait=False)
    ]
    pairs = list(dict.fromkeys(usable))

    shown_when_told = sum(bool(reply.shows_trait) for reply in positives)
    shown_when_told_not_to = sum(bool(reply.shows_trait) for reply in negatives)
    usable_questions = len({question for question, _, _ in pairs})
    if usable_questions < _FEWEST_QUESTIONS:
        unscored = sum(reply.shows_trait is None for reply in (*positives, *negatives))
        raise BadInput(
            f"Only {usable_questions} questions gave a usable pair of replies, and it takes {_FEWEST_QUESTIONS}. "
            f"Of {len(asked)} replies on each side, the trait was found in {shown_when_told} that were told to show it "
            f"and {shown_when_told_not_to} that were not, and {unscored} had no usable score. "
            "Try other `instructions`, `where: user`, or another judge."
        )
    _write_pairs(folder / CONTRAST_FILE, pairs)
    return PersonaContrast(
        with_trait=shown_when_told / len(asked),
        without_trait=shown_when_told_not_to / len(asked),
        generated=len(asked),
        kept=len(pairs),
        scorer=scoring.scorer.description,
        attachments=[CONTRAST_FILE],
    )
