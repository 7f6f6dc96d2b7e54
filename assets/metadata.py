"""Metadata for Dagster's UI. Users' and models' text goes only into kinds that show it as it is, never Markdown."""

from collections.abc import Mapping, Sequence
from typing import Any

import dagster as dg

from trimtab.graph.asset import Image, Metadata

_LONGEST_CELL, _MOST_ROWS = 400, 100


def _cell(value: Any) -> str | int | float | bool | None:
    return value if isinstance(value, int | float | None) else str(value)[:_LONGEST_CELL]


def table(rows: Sequence[Mapping[str, Any]]) -> dg.MetadataValue:
    if not rows:
        return dg.MetadataValue.text("none")
    records = [dg.TableRecord({name: _cell(value) for name, value in row.items()}) for row in rows[:_MOST_ROWS]]
    return dg.MetadataValue.table(records, dg.TableSchema([dg.TableColumn(name) for name in rows[0]]))


text = dg.MetadataValue.text


def problem(message: str, exit_code: int) -> dict[str, Any]:
    return {"problem": dg.MetadataValue.text(message), "exit_code": exit_code}


def _shown(value: Any) -> Any:
    if isinstance(value, Image):
        return dg.MetadataValue.md(f"![{value.title}]({value.uri})")
    is_table = isinstance(value, list) and value and all(isinstance(row, Mapping) for row in value)
    return table(value) if is_table else value


def for_dagster(shown: Metadata) -> dict[str, Any]:
    """An asset's metadata, with each list of dicts as a table and each Image as a picture."""
    return {name: _shown(value) for name, value in shown.items()}
