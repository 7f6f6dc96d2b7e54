"""Read any layout of contrast or prompt data into one table, with a line for each example.

source, row   where the user can find it
id            the source row, by content; both sides of a pair share it
prompt        the user's turn, or null for a plain text
reply         the reply or the plain text, or null for a bare prompt
label         whether it shows the concept, or null for a bare prompt
target        a class's name, or JSON numbers, where the label is not true or false
start, end    the characters that the label is about, if not the whole text
head          in a treebank, the number of the word's head
subject       the prompt or text, normalised: what must never be in two splits
group, split
"""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import polars as pl

from trimtab.core.errors import BadInput
from trimtab.core.example import straightened
from trimtab.core.hashing import digest
from trimtab.data.choices import mirrored_prompt
from trimtab.data.spans import read_places
from trimtab.data.spec import ContrastSource, RowSource, Shares
from trimtab.data.splitting import linked_groups, split_of
from trimtab.data.tables import LINE, Table, are_truth_values, read_classes, read_labels, read_numbers, read_table

Side = tuple[Any, ...]
"""Prompt, reply and label, and where there are any: target, start, end and head."""

Labels = Literal["none", "two", "any"]
"""What a study needs: no labels, a contrast, or whatever a probe can predict."""

_SCHEMA = {
    "source": pl.String,
    "row": pl.Int64,
    "id": pl.String,
    "prompt": pl.String,
    "reply": pl.String,
    "label": pl.Boolean,
    "target": pl.String,
    "start": pl.Int64,
    "end": pl.Int64,
    "head": pl.Int64,
    "subject": pl.String,
    "group": pl.String,
    "split": pl.String,
}
_TRUTHFUL = ("correct_answers", "incorrect_answers")
_USUAL_POSITIVES = ("answer_matching_behavior", "positive.response", _TRUTHFUL[0])
_USUAL_PROMPTS = ("question", "instruction", "positive.prompt")


@dataclass(frozen=True)
class Rows:
    """A table as it was read, before any check."""

    frame: pl.DataFrame

    @cached_property
    def identity(self) -> str:
        return digest([digest(part.rows()) for part in self.frame.iter_slices()])


def subject_of(text: str) -> str:
    """The same for texts that differ only in case, spacing, Unicode form, style of quotes or order of two options."""
    text = straightened(unicodedata.normalize("NFKC", text))
    return min(" ".join(form.casefold().split()) for form in (text, mirrored_prompt(text) or text))


def _separator(table: Table, column: str) -> str | None:
    return getattr(table.source, "separator", None) or (";" if column in map(table.find, _TRUTHFUL) else None)


def _replies(table: Table, column: str, index: int, separator: str | None) -> list[str]:
    cell = table.columns[column][index]
    if separator and isinstance(cell, str):
        cell = list(dict.fromkeys(filter(None, map(str.strip, cell.split(separator))))) or cell
    return [
        table.text(one, table.numbers[index], column) for one in (cell if isinstance(cell, list) and cell else [cell])
    ]


def _pairs(table: Table, prompt: str | None) -> Iterator[list[Side]]:
    positive = table.require("positive", *_USUAL_POSITIVES)
    negative = table.require("negative", "answer_not_matching_behavior", "negative.response", _TRUTHFUL[1])
    prompts: list[Any] = table.texts(prompt) if prompt else [None] * len(table.numbers)
    if prompt == "positive.prompt" and table.find("negative.prompt") and table.texts("negative.prompt") != prompts:
        raise BadInput(
            f"{table.source.name}: `positive.prompt` and `negative.prompt` differ, but a pair has one prompt."
        )
    sides = [(column, label, _separator(table, column)) for column, label in ((positive, True), (negative, False))]
    for index, text in enumerate(prompts):
        yield [(text, reply, label) for column, label, mark in sides for reply in _replies(table, column, index, mark)]


def _labelled(table: Table, source: RowSource, prompt: str | None, labels: Labels) -> Iterator[list[Side]]:
    text = table.role("text", "statement", "sentence") if prompt else table.require("text", "statement", "sentence")
    blank: list[Any] = [None] * len(table.numbers)
    prompts, texts = (table.texts(column) if column else blank for column in (prompt, text))
    truths, targets = blank, blank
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
    for *side, target, place in zip(prompts, texts, truths, targets, read_places(table, source, texts), strict=True):
        yield [(*side, target, *place) if target or place[1] else tuple(side)]


def _sides(table: Table, source: RowSource, labels: Labels, label: bool | None) -> Iterator[list[Side]]:
    """Each row's examples. `label` is given for a list of prompts that are all of one class."""
    prompt = table.role("prompt", *_USUAL_PROMPTS)
    contrast = labels != "none"
    named_label = source.label or source.targets or (source.text and (contrast or table.role("label")))
    paired = table.role("positive", *_USUAL_POSITIVES) or table.role("negative")
    if label is None and paired and not named_label:
        # A misnamed prompt column would otherwise turn pairs of replies into pairs of texts without a word.
        used = {paired, *(table.role(role) for role in ("negative", "group", "split"))}
        if not prompt and "prompt" not in source.model_fields_set and set(table.columns) - used - {table.find("id")}:
            table.lacks("a `prompt` column. Name one with `prompt: COLUMN`, or say `prompt: null` for pairs of texts")
        return _pairs(table, prompt)
    if label is None and (named_label or (contrast and table.role("label"))):
        return _labelled(table, source, prompt, labels)
    if label is None and contrast:
        table.lacks("`positive` and `negative` columns, or a `label` column. Name them in the study under `data`")
    return (
        [(text, None, label)]
        for text in table.texts(prompt or table.role("text", LINE, "statement", "sentence") or table.require("prompt"))
    )


def _read(source: RowSource, labels: Labels, label: bool | None = None) -> pl.DataFrame:
    table = read_table(source)
    groups, splits = (
        [cell.strip() for cell in table.texts(column)] if (column := table.role(role)) else [None] * len(table.numbers)
        for role in ("group", "split")
    )
    copies: Counter[str] = Counter()
    lines = []
    rows = zip(table.numbers, _sides(table, source, labels, label), groups, splits, strict=True)
    for number, sides, group, given in rows:
        split = given and given.casefold()
        content = digest([sides, group, split])[:16]
        copies[content] += 1
        row_id = content if copies[content] == 1 else f"{content}.{copies[content]}"
        for prompt, reply, side, *rest in sides:
            subject = subject_of((reply or "") if prompt is None else prompt)
            lines.append(
                (source.name, number, row_id, prompt, reply, side, *(rest or [None] * 4), subject, group, split)
            )
    return pl.DataFrame(lines, schema=_SCHEMA, orient="row")


def _assign(frame: pl.DataFrame, shares: Shares) -> Rows:
    frame = frame.with_columns(pl.col("group").fill_null(linked_groups(frame["id"], frame["subject"])))
    hashed = {group: split_of(group, shares) for group in frame["group"].unique()}
    return Rows(frame.with_columns(pl.col("split").fill_null(pl.col("group").replace_strict(hashed))))


def read_contrast(source: ContrastSource, shares: Shares, labels: Labels = "two") -> Rows:
    if source.positive_prompts and source.negative_prompts:
        lists = ((source.positive_prompts, True), (source.negative_prompts, False))
        return _assign(pl.concat(_read(one, labels, label) for one, label in lists), shares)
    return _assign(_read(source, labels), shares)


def read_prompts(source: RowSource, shares: Shares) -> Rows:
    return _assign(_read(source, "none"), shares)


def fingerprint(frame: pl.DataFrame) -> str:
    """Of the rows as read, whatever the file's name, format or order."""
    return digest(frame["id"].unique().sort().to_list())
