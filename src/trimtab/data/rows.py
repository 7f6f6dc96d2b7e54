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
history       the system prompt and earlier turns, as JSON. Only a table that has any has this column
references    the prompt's reference answers, as a JSON list. Only a table that has any has this column
copy_of       a name that near copies share, or null. Only a table that has any has this column
kept_out      true where an imported direction's own rows were kept out of the held-out split, or null. Likewise
"""

import hashlib
import io
import json
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

import polars as pl

from trimtab.core.example import straightened
from trimtab.core.hashing import digest
from trimtab.data.choices import mirrored_prompt
from trimtab.data.layouts import Labels, references_of, rows_of, unread_replies
from trimtab.data.near_copies import Reach, first_copies
from trimtab.data.spec import ContrastSource, RowSource, Shares
from trimtab.data.splitting import group_names, linked_groups, split_of
from trimtab.data.tables import Table, read_table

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
    "history": pl.String,
    "references": pl.String,
}
_OPTIONAL = ("history", "references")
_LINES_AT_ONCE = 50_000
_spelled = json.JSONEncoder(separators=(",", ":")).encode
"""As `digest` spells a list. It is called for every row, where building an encoder would double the time."""


@dataclass(frozen=True)
class Rows:
    """A table as it was read, before any check."""

    frame: pl.DataFrame
    roles: dict[str, str] = field(default_factory=dict)
    """The column that each role was read from."""
    unread_replies: str | None = None

    @cached_property
    def identity(self) -> str:
        with ThreadPoolExecutor() as pool:
            return digest(list(pool.map(_hash_of_lines, self.frame.iter_slices())))


def _hash_of_lines(lines: pl.DataFrame) -> str:
    as_json = io.BytesIO()
    lines.write_ndjson(as_json)
    return hashlib.sha256(as_json.getbuffer()).hexdigest()


def subject_of(text: str) -> str:
    """The same for texts that differ only in case, spacing, Unicode form, style of quotes or order of two options."""
    text = text if text.isascii() else straightened(unicodedata.normalize("NFKC", text))
    plain, mirrored = " ".join(text.casefold().split()), mirrored_prompt(text)
    return min(plain, " ".join(mirrored.casefold().split())) if mirrored else plain


def earlier_subjects(frame: pl.DataFrame) -> pl.Series:
    """For each line, what the user said before the prompt, normalised as a subject is. It is null for a first turn."""
    if "history" not in frame.columns:
        return pl.repeat(None, frame.height, dtype=pl.String, eager=True)
    said = {}
    for history in frame["history"].drop_nulls().unique():
        turns = [text for role, text in json.loads(history) if role == "user"]
        said[history] = digest(subject_of("\n".join(turns))) if turns else None
    return pl.Series([said.get(history) for history in frame["history"]], dtype=pl.String)


def _lines(table: Table, source: RowSource, labels: Labels, label: bool | None) -> Iterator[tuple[Any, ...]]:
    groups, splits = table.groups_and_splits()
    references = references_of(table, source)
    name, rows = source.name, rows_of(table, source, labels, label)
    cells = zip(table.numbers, rows, groups, splits, references, strict=True)
    for number, (history, sides), group, split, answers in cells:
        shared = sides[0][0] is not None and subject_of(sides[0][0])
        content: list[Any] = [sides, group, split, history] if history else [sides, group, split]
        if answers:
            content.append({"references": answers})
        row_id = hashlib.sha256(_spelled(content).encode()).hexdigest()[:16]
        for prompt, reply, side, *rest in sides:
            subject = subject_of(reply or "") if prompt is None else shared
            details = rest or [None] * 4
            yield name, number, row_id, prompt, reply, side, *details, subject, group, split, history, answers


def lines_of(table: Table, source: RowSource, labels: Labels, label: bool | None = None) -> Rows:
    """With groups and splits only where the table gives them."""
    lines, parts = _lines(table, source, labels, label), []
    while some := list(islice(lines, _LINES_AT_ONCE)):
        parts.append(pl.DataFrame(dict(zip(_SCHEMA, zip(*some, strict=True), strict=True)), schema=_SCHEMA))
    copy = pl.col("row").rank("dense").over("id")
    frame = pl.concat(parts)
    if frame["id"].n_unique() < len(table.numbers):
        frame = frame.with_columns(id=pl.when(copy > 1).then(pl.format("{}.{}", "id", copy)).otherwise("id"))
    return Rows(frame, table.taken, unread_replies(table))


def _read(source: RowSource, labels: Labels, label: bool | None = None) -> Rows:
    return lines_of(read_table(source), source, labels, label)


def _grouped(frame: pl.DataFrame, *, joins_near_copies: bool) -> pl.DataFrame:
    """Give a group to each line that has none, and mark the near copies.

    The user's own groups and splits stand. Where those part near copies, a contract decides whether that is a leak.
    """
    needs_groups = frame["group"].has_nulls()
    if not (needs_groups or joins_near_copies):
        return frame
    exact = linked_groups(frame["id"], frame["subject"]) if needs_groups else frame["subject"]
    if not joins_near_copies:
        return frame.with_columns(pl.col("group").fill_null(exact))

    has_own_splits = frame["split"].is_not_null().any()
    reach: Reach = "punctuation" if not needs_groups else "outside templates" if has_own_splits else "everywhere"
    frame = frame.with_columns(copy_of=group_names(first_copies(frame["subject"], exact, reach)))
    share_a_split = pl.col("split").n_unique().over("copy_of") == 1
    frame = frame.with_columns(group=pl.coalesce("group", pl.when(share_a_split).then("copy_of"), exact))
    return frame.drop("copy_of") if frame["copy_of"].is_null().all() else frame


def assigned(parts: Sequence[Rows], shares: Shares, sources: Sequence[RowSource]) -> Rows:
    frame = pl.concat(part.frame for part in parts)
    frame = frame.drop(name for name in _OPTIONAL if frame[name].is_null().all())
    frame = _grouped(frame, joins_near_copies=all(source.near_copies == "group" for source in sources))
    groups = frame["group"].unique()
    hashed = pl.Series([split_of(group, shares) for group in groups])
    splits = pl.col("split").fill_null(pl.col("group").replace_strict(groups, hashed))
    return replace(parts[0], frame=frame.with_columns(splits))


def read_contrast(source: ContrastSource, shares: Shares, labels: Labels = "two") -> Rows:
    if source.positive_prompts and source.negative_prompts:
        lists = ((source.positive_prompts, True), (source.negative_prompts, False))
        parts = [_read(one, labels, label) for one, label in lists]
        return assigned(parts, shares, [source, source.positive_prompts, source.negative_prompts])
    return assigned([_read(source, labels)], shares, [source])


def read_prompts(source: RowSource, shares: Shares) -> Rows:
    return assigned([_read(source, "none")], shares, [source])


def read_chat(sources: Sequence[RowSource], shares: Shares) -> Rows:
    """Prompts, each with its reply where it has one."""
    return assigned([_read(source, "chat") for source in sources], shares, sources)


def fingerprint(frame: pl.DataFrame) -> str:
    """Of the rows as read, whatever the file's name, format or order."""
    return digest(frame["id"].unique().sort().to_list())
