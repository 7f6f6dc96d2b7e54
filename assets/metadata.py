"""Metadata for Dagster's UI. Users' and models' text goes only into kinds that show it as it is, never Markdown."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dagster as dg

from trimtab.core.artifact import Artifact

_LONGEST_CELL = 400


def _cell(value: Any) -> str | int | float | bool | None:
    return value if isinstance(value, int | float | None) else str(value)[:_LONGEST_CELL]


def table(rows: Sequence[Mapping[str, Any]], limit: int = 8) -> dg.MetadataValue:
    if not rows:
        return dg.MetadataValue.text("none")
    records = [dg.TableRecord({name: _cell(value) for name, value in row.items()}) for row in rows[:limit]]
    return dg.MetadataValue.table(records, dg.TableSchema([dg.TableColumn(name) for name in rows[0]]))


text = dg.MetadataValue.text


def image(title: str, uri: str) -> dg.MetadataValue:
    return dg.MetadataValue.md(f"![{title}]({uri})")


def problem(message: str, exit_code: int) -> dict[str, Any]:
    return {"problem": dg.MetadataValue.text(message), "exit_code": exit_code}


def facts(*names: str, tables: Sequence[str] = ()) -> Callable[[Artifact], dict[str, Any]]:
    """Show some of an artifact's facts as they are, and others as tables."""

    def show(artifact: Artifact) -> dict[str, Any]:
        found = {name: artifact.facts[name] for name in names if artifact.facts.get(name) is not None}
        return found | {name: table(artifact.facts[name], 100) for name in tables}

    return show


VERDICT = facts("verdict", "remarks", tables=["gates"])
