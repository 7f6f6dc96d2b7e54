"""From a trait to a contrast set: an author's instructions and questions, and the replies that a judge keeps."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from trimtab.core.artifact import Artifact
from trimtab.core.edit import ORIGINAL
from trimtab.core.errors import BadInput, Problem
from trimtab.core.example import Prompt, Where
from trimtab.core.files import Record
from trimtab.evaluate.scoring import Scoring
from trimtab.kinds.steer.persona_spec import Persona
from trimtab.methods import authoring
from trimtab.methods.coherence import flaws, visible
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

CONTRAST_FILE, _KIT_FILE = "contrast.jsonl", "persona.yaml"
_PAIRS, _FEWEST_QUESTIONS = 3, 10


@dataclass(frozen=True)
class PersonaRequest:
    """What a study supplies of a persona, and who writes the rest."""

    persona: Persona
    questions: Sequence[str] | None
    author: Any
    """Its fingerprint."""

    @property
    def identity(self) -> list[Any]:
        given = self.persona.model_dump(
            include={"name", "description", "instructions", "rubric", "count", "author_tokens"}
        )
        return [given, self.persona.scorer is None, self.questions, self.author]


def _requests(persona: Persona) -> dict[str, str]:
    """By the part of a persona, the request that has the author write it."""
    brief = authoring.Brief(": ".join(filter(None, [persona.name, persona.description])))
    return {
        "instructions": brief.for_instructions(_PAIRS),
        "questions": brief.for_questions(persona.count),
        "rubric": brief.for_rubric(),
    }


def requests_to_the_author(persona: Persona) -> list[Prompt]:
    rubric = persona.rubric or persona.scorer
    given = {"instructions": persona.instructions, "questions": persona.questions, "rubric": rubric}
    return [Prompt(request) for part, request in _requests(persona).items() if not given[part]]


def require_enough(questions: Sequence[str], source: str) -> None:
    if (count := len(set(questions))) < _FEWEST_QUESTIONS:
        raise BadInput(f"{source} has {count} distinct questions, and a persona takes {_FEWEST_QUESTIONS}. Add more.")


def _written(ctx: StageContext, persona: Persona, part: str, question: str, parse: Callable[[str | None], Any]) -> Any:
    assert persona.author
    if (answer := persona.author.answers([question], persona.author_tokens, ctx)[0]) is None:
        raise Problem(f"The author {persona.author.name} gave no chat completion. Check its url, and run again.")
    try:
        return parse(answer)
    except authoring.Unusable as reason:
        raise BadInput(
            f"The author {persona.author.name} wrote no usable {part}: {reason}. Its answer began {answer[:160]!r}. "
            f"Use a stronger `persona.author`, raise `author_tokens` if it was cut short, or give `persona.{part}`."
        ) from None


# TODO(redesign) @stage(Artifact, version=0)
def persona_kit(ctx: StageContext, folder: Path, commission: PersonaRequest) -> Record:
    persona, count = commission.persona, commission.persona.count
    requests = _requests(persona)
    parts: dict[str, tuple[Any, Callable[[str | None], Any]]] = {
        "instructions": (persona.instructions, authoring.instructions_in),
        "questions": (commission.questions, lambda text: authoring.questions_in(text, count)),
    }
    if not persona.scorer:
        parts["rubric"] = (persona.rubric, authoring.rubric_in)
    found = {
        name: given or _written(ctx, persona, name, requests[name], parse) for name, (given, parse) in parts.items()
    }
    kit = json.loads(json.dumps(found))  # YAML has no tuples.
    (folder / _KIT_FILE).write_text(yaml.safe_dump(kit, allow_unicode=True, sort_keys=False), encoding="utf-8")
    written = [name for name, (given, *_) in parts.items() if not given]
    author = persona.author.name if persona.author and written else None
    return {"rubric": None, **kit, "written": written, "author": author, "attachments": [_KIT_FILE]}


# TODO(redesign) @stage(Artifact, version=0)
def persona_contrast(
    ctx: StageContext, folder: Path, model: Model, kit: Artifact, scoring: Scoring, where: Where, tokens: int
) -> Record:
    """A pair is kept if its first reply shows the trait, its second does not, and neither is degenerate."""
    cached_model, questions, lines = CachedModel(ctx, model), kit.facts["questions"], []
    shown, unscored = [0, 0], 0
    for pair in kit.facts["instructions"]:
        sides = []
        for side, instruction in enumerate(pair):
            (replies,) = cached_model.replies(
                [Prompt(one).told(instruction, where) for one in questions], [ORIGINAL], tokens
            )
            scores = scoring.of_text(ctx, questions, texts := [visible(reply.text) for reply in replies])
            shown[side] += sum((score or 0) >= 0.5 for score in scores)
            unscored += scores.count(None)
            right = [score is not None and (score >= 0.5) != side for score in scores]
            sides.append(
                [
                    text if kept and not flaw else None
                    for text, kept, flaw in zip(texts, right, flaws(replies), strict=True)
                ]
            )
        lines += [line for line in zip(questions, *sides, strict=True) if all(line)]
    total, kept = len(questions) * len(kit.facts["instructions"]), len({line[0] for line in lines})
    if kept < _FEWEST_QUESTIONS:
        raise BadInput(
            f"Only {kept} questions gave a usable pair of replies, and it takes {_FEWEST_QUESTIONS}. "
            f"Of {total} replies on each side, the trait was found in {shown[0]} that were told to show it "
            f"and {shown[1]} that were not, and {unscored} had no usable score. "
            "Try other `instructions`, `where: user`, or another judge."
        )
    rows = (dict(zip(("prompt", "positive", "negative"), line, strict=True)) for line in dict.fromkeys(lines))
    (folder / CONTRAST_FILE).write_text(
        "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8"
    )
    shares = {"with_trait": shown[0] / total, "without_trait": shown[1] / total}
    return shares | {
        "generated": total,
        "kept": len(set(lines)),
        "scorer": scoring.scorer.description,
        "attachments": [CONTRAST_FILE],
    }
