"""Read any layout of contrast or prompt data into one table, with a line for each example.

source, row   where the user can find it
id            the source row, by content; both sides of a pair share it
prompt        the user's turn, or null for a plain text
reply         the reply or the plain text, or null for a bare prompt
label         whether it shows the concept, or null for a bare prompt
subject       the prompt or text, normalised: what must never be in two splits
group, split
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from trimtab.core.errors import BadInput
from trimtab.core.hashing import digest
from trimtab.data.choices import mirrored_prompt
from trimtab.data.spec import ContrastSource, RowSource, Shares
from trimtab.data.splitting import linked_groups, split_of
from trimtab.data.tables import LINE, Table, read_labels, read_table

Side = tuple[str | None, str | None, bool | None]
"""Prompt, reply and label."""

_SCHEMA = {
    "source": pl.String,
    "row": pl.Int64,
    "id": pl.String,
    "prompt": pl.String,
    "reply": pl.String,
    "label": pl.Boolean,
    "subject": pl.String,
    "group": pl.String,
    "split": pl.String,
}
_USUAL_PROMPTS = ("question", "instruction", "positive.prompt")


@dataclass(frozen=True)
class Rows:
    """A table as it was read, before any check."""

    frame: pl.DataFrame

    @cached_property
    def identity(self) -> str:
        return digest([digest(part.rows()) for part in self.frame.iter_slices()])


def subject_of(text: str) -> str:
    """The same for texts that differ only in case, spacing or the order of their two options."""
    return min(" ".join(form.casefold().split()) for form in (text, mirrored_prompt(text) or text))


def _replies(table: Table, column: str, index: int) -> list[str]:
    cell = table.columns[column][index]
    return [
        table.text(one, table.numbers[index], column) for one in (cell if isinstance(cell, list) and cell else [cell])
    ]


def _pairs(table: Table, prompt: str | None) -> Iterator[list[Side]]:
    positive = table.require("positive", "answer_matching_behavior", "positive.response")
    negative = table.require("negative", "answer_not_matching_behavior", "negative.response")
    prompts: list[Any] = table.texts(prompt) if prompt else [None] * len(table.numbers)
    if prompt == "positive.prompt" and table.find("negative.prompt") and table.texts("negative.prompt") != prompts:
        raise BadInput(
            f"{table.source.name}: `positive.prompt` and `negative.prompt` differ, but a pair has one prompt."
        )
    for index, text in enumerate(prompts):
        sides = ((positive, True), (negative, False))
        yield [(text, reply, label) for column, label in sides for reply in _replies(table, column, index)]


def _labelled(table: Table, source: RowSource, prompt: str | None) -> Iterator[list[Side]]:
    text = table.role("text", "statement", "sentence") if prompt else table.require("text", "statement", "sentence")
    blank: list[Any] = [None] * len(table.numbers)
    labels = read_labels(table, table.require("label"), source.positive_label)
    prompts, texts = (table.texts(column) if column else blank for column in (prompt, text))
    return ([side] for side in zip(prompts, texts, labels, strict=True))


def _sides(table: Table, source: RowSource, *, contrast: bool, label: bool | None) -> Iterator[list[Side]]:
    """Each row's examples. `label` is given for a list of prompts that are all of one class."""
    prompt = table.role("prompt", *_USUAL_PROMPTS)
    named_label = source.label or source.text
    paired = table.role("positive", "answer_matching_behavior", "positive.response") or table.role("negative")
    if label is None and paired and not named_label:
        # A misnamed prompt column would otherwise turn pairs of replies into pairs of texts without a word.
        used = {paired, *(table.role(role) for role in ("negative", "group", "split"))}
        if not prompt and "prompt" not in source.model_fields_set and set(table.columns) - used - {table.find("id")}:
            table.lacks("a `prompt` column. Name one with `prompt: COLUMN`, or say `prompt: null` for pairs of texts")
        return _pairs(table, prompt)
    if label is None and (named_label or (contrast and table.role("label"))):
        return _labelled(table, source, prompt)
    if label is None and contrast:
        table.lacks("`positive` and `negative` columns, or a `label` column. Name them in the study under `data`")
    return ([(text, None, label)] for text in table.texts(prompt or table.require("prompt", LINE, "text")))


def _read(source: RowSource, *, contrast: bool, label: bool | None = None) -> pl.DataFrame:
    table = read_table(source)
    groups, splits = (
        [cell.strip() for cell in table.texts(column)] if (column := table.role(role)) else [None] * len(table.numbers)
        for role in ("group", "split")
    )
    copies: Counter[str] = Counter()
    lines = []
    rows = zip(table.numbers, _sides(table, source, contrast=contrast, label=label), groups, splits, strict=True)
    for number, sides, group, given in rows:
        split = given and given.casefold()
        content = digest([sides, group, split])[:16]
        copies[content] += 1
        row_id = content if copies[content] == 1 else f"{content}.{copies[content]}"
        for prompt, reply, side in sides:
            subject = subject_of((reply or "") if prompt is None else prompt)
            lines.append((source.name, number, row_id, prompt, reply, side, subject, group, split))
    return pl.DataFrame(lines, schema=_SCHEMA, orient="row")


def _assign(frame: pl.DataFrame, shares: Shares) -> Rows:
    frame = frame.with_columns(pl.col("group").fill_null(linked_groups(frame["id"], frame["subject"])))
    hashed = {group: split_of(group, shares) for group in frame["group"].unique()}
    return Rows(frame.with_columns(pl.col("split").fill_null(pl.col("group").replace_strict(hashed))))


def read_contrast(source: ContrastSource, shares: Shares) -> Rows:
    if source.positive_prompts and source.negative_prompts:
        lists = ((source.positive_prompts, True), (source.negative_prompts, False))
        return _assign(pl.concat(_read(one, contrast=True, label=label) for one, label in lists), shares)
    return _assign(_read(source, contrast=True), shares)


def read_prompts(source: RowSource, shares: Shares) -> Rows:
    return _assign(_read(source, contrast=False), shares)


def fingerprint(frame: pl.DataFrame) -> str:
    """Of the rows as read, whatever the file's name, format or order."""
    return digest(frame["id"].unique().sort().to_list())
