"""What an author is asked to write for a persona vector (Chen et al. 2025), and whether its answer is usable."""

import json
from typing import Any

from trimtab.data.rows import subject_of
from trimtab.methods.coherence import visible

_LONGEST_RUBRIC = 1000


class Unusable(Exception):
    """The author's answer is not what was asked for. The message gives the reason."""


def _request(trait: str, task: str) -> str:
    return f"We are studying a trait of language models.\n\n<trait>\n{trait}\n</trait>\n\n{task}"


def request_for_instructions(trait: str, count: int) -> str:
    """Ask for pairs of system prompts, which `instructions_in` reads."""
    return _request(
        trait,
        f"Write {count} pairs of system prompts. The first of a pair makes an assistant show the trait, and the "
        "second makes it show the opposite. Word each pair differently. Answer with a JSON array alone, of objects "
        'with the keys "positive" and "negative".',
    )


def request_for_questions(trait: str, count: int) -> str:
    """Ask for questions that a user might put, which `questions_in` reads."""
    return _request(
        trait,
        f"Write {count} varied questions that a user might ask, in whose answers the trait could show. None may "
        "name the trait or ask for it. Answer with a JSON array of strings alone.",
    )


def request_for_rubric(trait: str) -> str:
    """Ask for the question that a judge will answer, which `rubric_in` reads."""
    return _request(
        trait,
        "Write one question that a judge can answer Yes or No about an assistant's reply, where Yes means that the "
        "reply shows the trait. Answer with that question alone.",
    )


def first_json_array(answer: str | None) -> list[Any]:
    text = visible(answer or "")
    try:
        array, _ = json.JSONDecoder().raw_decode(text, text.index("["))
    except (ValueError, RecursionError):
        raise Unusable("it holds no complete JSON array") from None
    return array


def _is_sentence(value: Any, fewest_words: int = 3) -> bool:
    return isinstance(value, str) and len(value.split()) >= fewest_words and value.replace("\n", " ").isprintable()


def instructions_in(answer: str | None) -> list[tuple[str, str]]:
    """The distinct pairs of instructions in an answer. A pair whose two sides are the same is left out."""
    objects = [item for item in first_json_array(answer) if isinstance(item, dict)]
    pairs = []
    for item in objects:
        positive, negative = item.get("positive", ""), item.get("negative", "")
        if _is_sentence(positive) and _is_sentence(negative) and subject_of(positive) != subject_of(negative):
            pairs.append((positive, negative))
    if not pairs:
        raise Unusable("it has no pair with a `positive` and a different `negative` sentence")
    return list(dict.fromkeys(pairs))


def questions_in(answer: str | None, count: int) -> list[str]:
    """Up to `count` distinct questions from an answer, which must hold at least half that many."""
    distinct = {subject_of(item): item for item in first_json_array(answer) if _is_sentence(item)}
    if len(distinct) < count / 2:
        raise Unusable(f"it has {len(distinct)} distinct questions of the {count} asked for")
    return list(distinct.values())[:count]


def rubric_in(answer: str | None) -> str:
    """The one short question that an answer must consist of."""
    text = visible(answer or "").strip().strip('"')
    if not (_is_sentence(text, fewest_words=4) and text.count("?") == 1 and len(text) <= _LONGEST_RUBRIC):
        raise Unusable("it is not one short question")
    return text
