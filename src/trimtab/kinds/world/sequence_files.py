"""Read a user's file of labelled sequences."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from trimtab.core.errors import BadInput
from trimtab.data.formats import fold
from trimtab.data.rows import Rows, assigned
from trimtab.data.spec import RowSource
from trimtab.data.tables import Table, read_table
from trimtab.kinds.world.sequences import LabelledSequence, Line, as_rows
from trimtab.kinds.world.spec import SequenceSource


def _variables_of(table: Table, labelling: str) -> dict[str, str]:
    """The column of each variable. A nested object in the file has become columns such as `state.lamp`."""
    parts = {column: column.partition(".") for column in sorted(table.columns)}
    columns = {
        variable: column for column, (name, dot, variable) in parts.items() if dot and fold(name) == fold(labelling)
    }
    if not columns:
        table.lacks(f"the labelling {labelling!r}: an object that gives each variable a list of labels")
    return columns


def _list_at(table: Table, column: str | None, index: int) -> list[Any] | None:
    """A cell that is text, as in a CSV file, holds its list as JSON."""
    cell = table.columns[column][index] if column else None
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        return None
    try:
        value = json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list):
        place = f"{table.source.name}, row {table.numbers[index]}"
        raise BadInput(f'{place}: {column!r} must be a list in JSON, with double quotes, such as ["one", "two"].')
    return value


def _label(value: Any) -> Any:
    """True and false are labels too, and so is a whole number that a table has stored as 1.0. An empty text is none."""
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, float):
        return None if value != value else int(value) if value.is_integer() else value
    return (value.strip() or None) if isinstance(value, str) else value


def _sequence_at(table: Table, index: int, columns: Mapping[str, Mapping[str, str]]) -> LabelledSequence:
    def labels_in(column: str) -> list[Any] | None:
        labels = _list_at(table, column, index)
        return labels and list(map(_label, labels))

    states = {
        name: {variable: labels for variable, column in variables.items() if (labels := labels_in(column)) is not None}
        for name, variables in columns.items()
    }
    changes = _list_at(table, table.taken.get("changes"), index) or []
    keys = {
        "steps": _list_at(table, table.taken["steps"], index),
        "states": states,
        "next": _list_at(table, table.taken.get("next"), index),
        "changes": [one | {"to": _label(one.get("to"))} if isinstance(one, dict) else one for one in changes],
    }
    try:
        return LabelledSequence.model_validate(keys)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])).removeprefix("states.")
        cause = f"`{where}`: {first['msg']}" if where else first["msg"].removeprefix("Value error, ")
        raise BadInput(f"{table.source.name}, row {table.numbers[index]}: {cause}.") from None


def read_sequences(source: SequenceSource, labellings: Sequence[str]) -> Rows:
    """Only these labellings are kept."""
    table = read_table(source)
    table.require("steps")
    table.role("next")
    table.role("changes")
    columns = {name: _variables_of(table, name) for name in labellings}
    places = zip(table.numbers, *table.groups_and_splits(), strict=True)
    lines = [
        Line(row, _sequence_at(table, index, columns), group, split) for index, (row, group, split) in enumerate(places)
    ]
    rows = replace(as_rows(source.name, lines), roles=table.taken)
    return assigned(
        [rows], source.shares, [RowSource(path=source.path, hub=source.hub, near_copies=source.near_copies)]
    )
