"""Guess a data file's layout, and write a first study for it."""

import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.core.errors import BadInput
from trimtab.data.conversations import holds_conversations
from trimtab.data.formats import fold
from trimtab.data.layouts import Labels
from trimtab.data.resharing import as_yaml
from trimtab.data.rows import Rows, lines_of
from trimtab.data.spec import USUAL_NAMES, ContrastSource, Shares
from trimtab.data.tables import Table, read_numbers, read_tables
from trimtab.study.loading import validated

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_ROWS_LOOKED_AT = 5000
_MOST_CLASSES = 50
_SECTIONS = {
    "steer": """
# Find the direction from the negative replies to the positive ones, and choose a layer and strength to add it at.
steer:
  # The most damage to allow on ordinary prompts, as KL per token. 0.1 is mild, and 0.5 is strong.
  kl_budget: 0.1
  # By default the model's replies are judged by a scorer that is fitted to the train split's positive and negative
  # replies. To judge them by their wording or by their length instead, give one of these:
  # behaviour: {phrases: ["a phrase that shows it", "another"]}
  # behaviour: {length: words}
  # Words that ask for the behaviour, to see whether a prompt does as well as the edit:
  # ask: Please do it.
""",
    "probe": """
# Fit a probe at every layer, and test the best on held-out rows.
probe: {}
# To see whether the model uses the concept:
# erase: {}
""",
    "lens": """
# The file has no labels, so this trains a tuned lens on its texts. For a probe, name a `label` column above.
lens: {}
""",
}


def _read(table: Table, keys: dict[str, Any], labels: Labels) -> Rows:
    source: Any = table.source.model_copy(update=keys)
    return lines_of(Table(source, table.numbers, table.columns), source, labels)


def _is_numeric(table: Table, column: str) -> bool:
    try:
        return bool(read_numbers(table, column))
    except BadInput:
        return False


class _Candidates(NamedTuple):
    """The columns that could play each role, the likeliest first."""

    texts: list[str]
    classes: list[str]
    numbers: tuple[str, ...]


def _candidates(table: Table) -> _Candidates:
    """Texts are the varied columns with the most words, and classes are the columns with the fewest values."""
    cells = {}
    for name in table.columns:
        with suppress(BadInput):  # Lists and dates play no role.
            cells[name] = table.texts(name)
    rows = len(table.numbers)
    distinct = {name: len({cell.strip().casefold() for cell in column}) for name, column in cells.items()}

    def rank_as_text(name: str) -> tuple[int, int]:
        variety = math.ceil(distinct[name] / (1 + rows // 2))
        words = sum(len(cell.split()) for cell in cells[name])
        return -variety, -words

    def rank_as_class(name: str) -> tuple[bool, int]:
        return "label" not in name.casefold(), distinct[name]

    texts = [name for name in cells if distinct[name] > 1 and not _is_numeric(table, name)]
    classes = [name for name in cells if 2 <= distinct[name] <= min(_MOST_CLASSES, rows / 4)]
    measures = [name for name in cells if distinct[name] > _MOST_CLASSES and fold(name).rpartition("_")[2] != "id"]
    numbers = tuple(name for name in measures if _is_numeric(table, name))
    return _Candidates(sorted(texts, key=rank_as_text), sorted(classes, key=rank_as_class), numbers)


def _guesses(table: Table) -> list[dict[str, Any]]:
    """Keys for `data` that might read the table, the likeliest first. The last is for a file with no labels."""
    texts, classes, numbers = _candidates(table)
    prompt = table.find("prompt", *USUAL_NAMES["prompt"], "messages", *USUAL_NAMES["messages"])
    text: dict[str, Any] = {"text": texts[0]} if texts and texts[0] != prompt else {}
    if holds_conversations(table, prompt):  # They hold their replies, so another column of words is not one.
        text = {}
    elif fold(prompt or "") == "instruction" and table.find("output"):
        text = {"text": table.find("output")}
    if table.find("positive", "chosen"):
        sides = {table.find(name) for name in ("positive", "negative", "chosen", "rejected")}
        return [*({"prompt": name} for name in texts if name not in sides), text]
    if table.find("label"):
        return [text, text]
    guesses = [text | {"label": name} for name in classes if name != text.get("text")]
    if numbers:
        guesses.append(text | {"targets": numbers[:2]})
    return [*guesses, text]


def _understood(table: Table) -> tuple[dict[str, Any], Rows, str]:
    """The keys that the file needs, its rows as they read it, and the section that suits them."""
    *labelled, bare = _guesses(table)
    problems = []
    for keys in ({}, *labelled):
        try:
            rows = _read(table, keys, "any")
        except BadInput as problem:
            problems.append(problem)
            continue
        if rows.unread_replies:
            keys = keys | {"text": rows.unread_replies}
            rows = _read(table, keys, "any")
        paired = rows.frame["prompt"].is_not_null().all() and "label" not in rows.roles and "targets" not in keys
        return keys, rows, "steer" if paired else "probe"
    if table.find("label", "positive", "chosen"):  # It is meant to have labels, so say what is wrong with them.
        raise problems[-1]
    with suppress(BadInput):
        return {}, _read(table, {}, "none"), "lens"
    return bare, _read(table, bare, "none"), "lens"


def draft(data: Path, study: Path, model: str, schema: Path, **reading: str | None) -> str:
    """The text of a commented study for a data file. `reading` holds the `encoding` and `sheet` that the file needs."""
    given = {key: value for key, value in reading.items() if value}
    table = next(read_tables(validated(ContrastSource, {"path": data, **given}, data), _ROWS_LOOKED_AT))
    keys, rows, section = _understood(table)

    def written(value: Any) -> str:
        """JSON is YAML too, and keeps any name on its one line."""
        return json.dumps(value, ensure_ascii=not str(value).isprintable())

    roles = {role: column for role, column in rows.roles.items() if role not in keys}
    unused = [name for name in table.columns if name not in {*rows.roles.values(), *keys.get("targets", ())}]
    lines = [
        f"# yaml-language-server: $schema={schema.as_uri()}",
        "# For the report's readers, say what the study is for and where its data came from:",
        "# description: One sentence.",
        f"# credits: {{{written(data.name)}: {{source: Who wrote it, licence: Who may use it}}}}",
        "",
        "# A Hugging Face id, or a folder.",
        f"model: {written(model)}",
        "",
        "data:",
        f"  path: {written(os.path.relpath(data, study.parent))}",
        *(f"  {key}: {written(value)}" for key, value in given.items()),
        *(f"  {key}: {written(value)}   # A guess: change it if it is wrong." for key, value in keys.items()),
    ]
    if roles:
        lines.append(f"  # Found by their names: {written(roles)}")
    if unused:
        lines.append(f"  # Not used: {written(unused[:20])}")
    if "group" not in rows.roles:
        lines += ["  # If rows belong together, keep them in one split:", "  # group: COLUMN"]
    return "\n".join(lines) + "\n" + _SECTIONS[section]


def with_shares(text: str, shares: Shares) -> str:
    """A drafted study with shares for its data."""
    before, after = text.split("\ndata:\n", 1)
    path, rest = after.split("\n", 1)
    why = "  # The usual fifth of the groups is too few to hold out for a verdict of `supported`."
    return "\n".join([before, "data:", path, why, f"  shares: {as_yaml(shares)}", rest])
