"""Recognise a table's layout by its columns, and give each row's examples."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from trimtab.core.errors import BadInput, listing
from trimtab.data.conversations import conversations_in, holds_conversations, read_exchanges
from trimtab.data.formats import fold
from trimtab.data.labels import are_truth_values, read_classes, truths_of
from trimtab.data.messages import is_transcript, listed_messages
from trimtab.data.questions import is_multiple_choice, read_questions
from trimtab.data.spans import read_places
from trimtab.data.spec import TRUTHFUL, USUAL_NAMES, RowSource
from trimtab.data.tables import LINE, Table, read_numbers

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


def _replies_by_row(table: Table, column: str) -> Iterator[Sequence[str]]:
    """A column with one text in each cell is read all at once, which is several times quicker."""
    separator = _separator(table, column)
    if not separator and set(map(type, table.columns[column])) == {str}:
        return zip(table.texts(column))
    return (_replies(table, column, index, separator) for index in range(len(table.numbers)))


def references_of(table: Table, source: RowSource) -> list[str | None]:
    """Each row's reference answers as a JSON list, or None if it has none. The column is never guessed."""
    if source.reference is None:
        return [None] * len(table.numbers)
    column = table.require("reference")
    separator = _separator(table, column)
    references: list[str | None] = []
    for index, cell in enumerate(table.columns[column]):
        cells = _replies(table, column, index, separator) if cell != [] else []
        answers = [answer for answer in cells if answer.strip()]
        references.append(json.dumps(answers) if answers else None)
    return references


def _pairs_of_conversations(table: Table, prompt: str | None, columns: tuple[str, str]) -> Iterator[Row]:
    """Preference data gives each side either its reply alone, or the whole conversation."""
    conversations = conversations_in(table, prompt)
    rows = zip(table.numbers, *(read_exchanges(conversations, column) for column in columns), strict=True)
    unpaired = []
    for number, (history, asked, positive), (*other_context, negative) in rows:
        if [history, asked] != other_context or positive is None or negative is None:
            unpaired.append(number)
        yield Row(history, [(asked, positive, True), (asked, negative, False)])
    if unpaired:
        raise BadInput(
            f"{table.source.name}, rows {listing(unpaired)}: {columns} must each end with a reply, and differ in "
            "their last reply alone. Remove the rows, or name them under `skip_rows`."
        )


def _pairs(table: Table, source: RowSource, prompt: str | None) -> Iterator[Row]:
    positive = table.require("positive", *USUAL_NAMES["positive"], "chosen")
    negative = table.require("negative", *USUAL_NAMES["negative"], "rejected")
    if holds_conversations(table, positive):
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
    conversations = conversations_in(table, prompt)
    replies_by_side = [_replies_by_row(table, column) for column in (positive, negative)]
    rows = zip(read_exchanges(conversations), *replies_by_side, strict=True)
    for index, ((history, text, _), positives, negatives) in enumerate(rows):
        replies = [(text, one, True) for one in positives] + [(text, one, False) for one in negatives]
        if conversations.prompts_are_logs:
            replies = [(text, conversations.reply_text(index, one), label) for _, one, label in replies]
        yield Row(history, replies)


def _reply_column(table: Table, prompt: str | None) -> str | None:
    """Alpaca's `text` column repeats the whole row in a template, so there the reply is its `output`."""
    is_alpaca = fold(prompt or "") == "instruction" and "text" not in table.source.model_fields_set
    if is_alpaca and (output := table.find("output")):
        table.taken["text"] = output
        return output
    return table.role("text", *USUAL_NAMES["reply"])


def _labelled(table: Table, source: RowSource, prompt: str | None, labels: Labels) -> Iterator[Row]:
    text = table.role("text", *USUAL_NAMES["text"]) if prompt else table.require("text", *USUAL_NAMES["text"])
    text = text or (_reply_column(table, prompt) if labels == "chat" else None)
    truths: list[Any] = [None] * len(table.numbers)
    targets = truths
    if source.targets:
        if labels != "any":
            raise BadInput(f"{source.name}: `targets` are for a probe. Steering needs two classes.")
        columns = [table.find(name) or table.lacks(f"the target {name!r}") for name in source.targets]
        targets = list(map(json.dumps, zip(*(read_numbers(table, column) for column in columns), strict=True)))
    else:
        classes = read_classes(table, source, column := table.require("label"))
        if labels == "any" and source.positive_label is None and not are_truth_values(classes):
            targets = classes
        else:
            truths = truths_of(table, source, column, classes)
    if prompt and (source.span or source.start):
        raise BadInput(f"{source.name}: spans are of plain texts, so say `prompt: null`.")
    places = read_places(table, source, text)
    if places[0][1]:  # Spans count the characters of a text as it stands, even if it is a transcript.
        exchanges: Iterable[Any] = ((None, None, plain) for plain in table.texts(text or ""))
    else:
        exchanges = read_exchanges(conversations_in(table, prompt), text)
    rows = zip(exchanges, truths, targets, places, strict=True)
    for (history, *side), truth, target, place in rows:
        yield Row(history, [(*side, truth, target, *place) if target or place[1] else (*side, truth)])


def _choices(table: Table) -> Iterator[Row]:
    """The right answer is the positive side."""
    for context, options, answer in read_questions(table):
        wrong = dict.fromkeys(option for option in options if option != options[answer])
        yield Row(None, [(context, options[answer], True), *((context, option, False) for option in wrong)])


def _may_be_log(cell: Any) -> bool:
    return isinstance(cell, list) or listed_messages(cell) is not None or is_transcript(cell)


def _has_logs(table: Table, column: str, alone: bool) -> bool:
    """A column that has nothing else beside it to read is taken even if its first log is bad, to say what is wrong."""
    if holds_conversations(table, column):
        return True
    return alone and (len(table.columns) == 1 or any(map(_may_be_log, table.columns[column])))


def _prompt_column(table: Table, source: RowSource, labels: Labels) -> str | None:
    """Conversations are taken where they are named, where nothing else says what to read, and as chat."""
    prompt = None if source.messages else table.role("prompt", *USUAL_NAMES["prompt"])
    others = prompt or source.text or table.find("text", *USUAL_NAMES["text"])
    wanted = not others or (labels == "chat" and not (source.prompt or source.text))
    logs = table.find("messages", *USUAL_NAMES["messages"]) if wanted and not source.messages else None
    if source.messages or (logs and _has_logs(table, logs, alone=not others)):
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
        if labels == "chat" and not (prompt or source.text) and holds_conversations(table, table.find("chosen")):
            return _pairs(table, source, prompt)
    if label is None and (named or (contrast and table.role("label") and not table.find("sol1"))):
        return _labelled(table, source, prompt, labels)
    if label is None and contrast:
        if is_multiple_choice(table):
            return _choices(table)
        table.lacks("`positive` and `negative` columns, or a `label` column. Name them in the study under `data`")
    reply = _reply_column(table, prompt) if labels == "chat" and prompt else None
    prompt = prompt or table.role("text", LINE, *USUAL_NAMES["text"])
    if not prompt:  # Preference data may keep its prompts only inside the conversations that it compares.
        compares_logs = holds_conversations(table, table.find("chosen"))
        prompt = table.require("prompt", "chosen") if compares_logs else table.require("prompt")
    kept = labels == "chat" or label is not None
    exchanges = read_exchanges(conversations_in(table, prompt), reply, needs_prompt=labels != "chat")
    return (Row(history, [(text, answer if kept and answer else None, label)]) for history, text, answer in exchanges)
