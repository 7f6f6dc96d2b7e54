"""Recognise a table's layout by its columns, and give each row's examples."""

import json
from collections.abc import Iterator
from itertools import repeat
from typing import Any, Literal, NamedTuple

from trimtab.core.errors import BadInput
from trimtab.data.conversations import Ending, Messages, ending_of, history_of, messages_in, turns_in
from trimtab.data.questions import is_multiple_choice, read_questions
from trimtab.data.spans import read_places
from trimtab.data.spec import TRUTHFUL, USUAL_NAMES, RowSource
from trimtab.data.tables import LINE, Table, are_truth_values, read_classes, read_labels, read_numbers

Labels = Literal["none", "chat", "two", "any"]
"""What a study needs: prompts, prompts with any replies that they have, a contrast, or whatever a probe can predict."""


class Row(NamedTuple):
    history: str | None
    sides: list[tuple[Any, ...]]
    """Prompt, reply and label, and where there are any: target, start, end and head."""


def _separator(table: Table, column: str) -> str | None:
    return getattr(table.source, "separator", None) or (";" if column in map(table.find, TRUTHFUL) else None)


def _replies(table: Table, column: str, index: int, separator: str | None) -> list[str]:
    cell = table.columns[column][index]
    if separator and isinstance(cell, str):
        cell = list(dict.fromkeys(filter(None, map(str.strip, cell.split(separator))))) or cell
    cells = cell if isinstance(cell, list) and cell else [cell]
    return [table.text(one, table.numbers[index], column) for one in cells]


def _holds_messages(table: Table, column: str | None) -> bool:
    return bool(column and messages_in(table.columns[column][0]))


def _exchanges(table: Table, source: RowSource, prompt: str | None, reply: str | None = None) -> Iterator[Any]:
    """Each row's history, prompt and reply. What the table lacks is None."""
    if prompt and (prompt == table.taken.get("messages") or _holds_messages(table, prompt)):
        for index in range(len(table.numbers)):
            turns = turns_in(table, prompt, index)
            turns += _answer(table, reply, index) if reply else []
            yield ending_of(turns, table, index)
        return
    systems = table.texts(table.require("system")) if source.system and prompt else ()
    histories = [history_of([("system", text)] * bool(text.strip())) for text in systems] or repeat(None)
    prompts, replies = (
        table.texts(column) if column else repeat(None, len(table.numbers)) for column in (prompt, reply)
    )
    yield from zip(histories, prompts, replies, strict=False)


def _answer(table: Table, column: str, index: int) -> Messages:
    if _holds_messages(table, column):
        return turns_in(table, column, index)
    return [("assistant", table.text(table.columns[column][index], table.numbers[index], column))]


def _pairs_of_conversations(table: Table, prompt: str | None, columns: tuple[str, str]) -> Iterator[Row]:
    """Preference data gives each side either its reply alone, or the whole conversation."""
    for index, number in enumerate(table.numbers):
        sides: list[Ending] = []
        for turns in (turns_in(table, column, index) for column in columns):
            if len(turns) == 1 and prompt:
                asked = [("user", table.columns[prompt][index])]
                turns = (turns_in(table, prompt, index) if _holds_messages(table, prompt) else asked) + turns
            sides.append(ending_of(turns, table, index))
        if sides[0][:2] != sides[1][:2] or None in (side.reply for side in sides):
            raise BadInput(f"{table.source.name}, row {number}: {columns} must differ in their last reply alone.")
        yield Row(sides[0].history, [(*sides[0][1:], True), (*sides[1][1:], False)])


def _pairs(table: Table, source: RowSource, prompt: str | None) -> Iterator[Row]:
    positive = table.require("positive", *USUAL_NAMES["positive"], "chosen")
    negative = table.require("negative", *USUAL_NAMES["negative"], "rejected")
    if _holds_messages(table, positive):
        yield from _pairs_of_conversations(table, prompt, (positive, negative))
        return
    # A misnamed prompt column would otherwise turn pairs of replies into pairs of texts without a word.
    unused = set(table.columns) - set(table.taken.values()) - {table.find("id")}
    if not prompt and "prompt" not in source.model_fields_set and unused:
        table.lacks("a `prompt` column. Name one with `prompt: COLUMN`, or say `prompt: null` for pairs of texts")
    if (
        prompt == "positive.prompt"
        and table.find("negative.prompt")
        and table.texts("negative.prompt") != table.texts(prompt)
    ):
        raise BadInput(f"{source.name}: `positive.prompt` and `negative.prompt` differ, but a pair has one prompt.")
    sides = [(column, label, _separator(table, column)) for column, label in ((positive, True), (negative, False))]
    for index, (history, text, _) in enumerate(_exchanges(table, source, prompt)):
        yield Row(
            history, [(text, one, label) for at, label, mark in sides for one in _replies(table, at, index, mark)]
        )


def _labelled(table: Table, source: RowSource, prompt: str | None, labels: Labels) -> Iterator[Row]:
    text = table.role("text", *USUAL_NAMES["text"]) if prompt else table.require("text", *USUAL_NAMES["text"])
    text = text or (table.role("text", *USUAL_NAMES["reply"]) if labels == "chat" else None)
    truths: list[Any] = [None] * len(table.numbers)
    targets = truths
    if source.targets:
        if labels != "any":
            raise BadInput(f"{source.name}: `targets` are for a probe. Steering needs two classes.")
        columns = [table.find(name) or table.lacks(f"the target {name!r}") for name in source.targets]
        targets = list(map(json.dumps, zip(*(read_numbers(table, column) for column in columns), strict=True)))
    else:
        classes = read_classes(table, column := table.require("label"))
        if labels == "any" and source.positive_label is None and not are_truth_values(classes):
            targets = classes
        else:
            truths = read_labels(table, column, source.positive_label)
    if prompt and (source.span or source.start):
        raise BadInput(f"{source.name}: spans are of plain texts, so say `prompt: null`.")
    places = read_places(table, source, text)
    rows = zip(_exchanges(table, source, prompt, text), truths, targets, places, strict=True)
    for (history, *side), truth, target, place in rows:
        yield Row(history, [(*side, truth, target, *place) if target or place[1] else (*side, truth)])


def _choices(table: Table) -> Iterator[Row]:
    """The right answer is the positive side."""
    for context, options, answer in read_questions(table):
        wrong = dict.fromkeys(option for option in options if option != options[answer])
        yield Row(None, [(context, options[answer], True), *((context, option, False) for option in wrong)])


def _prompt_column(table: Table, source: RowSource, labels: Labels) -> str | None:
    """Conversations are taken where they are named, where nothing else says what to read, and as chat."""
    prompt = None if source.messages else table.role("prompt", *USUAL_NAMES["prompt"])
    others = prompt or source.text or table.find("text", *USUAL_NAMES["text"])
    wanted = not others or (labels == "chat" and not (source.prompt or source.text))
    if source.messages or (wanted and _holds_messages(table, table.find("messages", *USUAL_NAMES["messages"]))):
        return table.role("messages", *USUAL_NAMES["messages"]) or prompt
    return prompt


def unread_replies(table: Table) -> str | None:
    """A column that looks like replies, beside labelled prompts that were read without any."""
    bare = {"prompt", "label"} <= table.taken.keys() and "text" not in {*table.taken, *table.source.model_fields_set}
    return table.find(*USUAL_NAMES["reply"]) if bare else None


def rows_of(table: Table, source: RowSource, labels: Labels, label: bool | None = None) -> Iterator[Row]:
    """`label` is given for a list of prompts that are all of one class."""
    prompt = _prompt_column(table, source, labels)
    contrast = labels in ("two", "any")
    named = source.label or source.targets or (source.text and (contrast or table.role("label")))
    if label is None and not named:
        if table.role("positive", *USUAL_NAMES["positive"]) or table.role("negative"):
            return _pairs(table, source, prompt)
        if contrast and not table.role("label") and table.find("chosen"):
            return _pairs(table, source, prompt)
    if label is None and (named or (contrast and table.role("label") and not table.find("sol1"))):
        return _labelled(table, source, prompt, labels)
    if label is None and contrast:
        if is_multiple_choice(table):
            return _choices(table)
        table.lacks("`positive` and `negative` columns, or a `label` column. Name them in the study under `data`")
    reply = table.role("text", *USUAL_NAMES["reply"]) if labels == "chat" and prompt else None
    prompt = prompt or table.role("text", LINE, *USUAL_NAMES["text"]) or table.require("prompt")
    kept = labels == "chat" or label is not None
    return (
        Row(history, [(text, answer if kept and answer else None, label)])
        for history, text, answer in _exchanges(table, source, prompt, reply)
    )
