"""The table that sets a study's results on several models side by side, in a report and in the terminal.

The functions here take each model's result as the JSON of a `ResultOnModel`.
"""

from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from trimtab.core.files import Record
from trimtab.display.figures import interval


class ModelTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    """A row for each model. Its first cell names the model, and its second gives the verdict."""


def labels_of(results: Sequence[Record]) -> list[str]:
    """A short name for each model: as many of the last parts of its path or hub id as tell the models apart."""
    paths = [PurePath(result["model"]) for result in results]
    for parts in range(1, max(len(path.parts) for path in paths) + 1):
        labels = [str(PurePath(*path.parts[-parts:])) for path in paths]
        if len(set(labels)) == len(set(paths)):
            break
    edits = [result.get("edit") for result in results]
    return [f"{label} with the edit of {edit}" if edit else label for label, edit in zip(labels, edits, strict=True)]


def _in_section(name: str, section: Record, result: Record) -> str:
    return f"{name} ({section['key']})" if len(result["sections"]) > 1 else name


def figures_of(result: Record) -> dict[str, Record]:
    """A model's figures, by their headings."""
    return {
        _in_section(figure["name"], section, result): figure
        for section in result["sections"]
        for figure in section["figures"]
    }


def headings_of(results: Sequence[Record]) -> list[str]:
    """The heading of each figure that any of the models has."""
    return list(dict.fromkeys(heading for result in results for heading in figures_of(result)))


def _written(figure: Record | None) -> str:
    """The value, and its interval on a second line."""
    if figure is None:
        return ""
    return interval(figure["interval"], figure["in_points"], figure["in_points"]).replace(" (", "\n(")


def _criteria_not_met(result: Record) -> str:
    unmet = [
        f"{_in_section(criterion['name'], section, result)}: {criterion['state']}"
        for section in result["sections"]
        for criterion in section["gates"]
        if criterion["state"] != "passed"
    ]
    return "\n".join(unmet) or ("none" if result["sections"] else "")


def table_of(results: Sequence[Record]) -> ModelTable:
    """Each model's verdict, its figures, and the criteria that it does not meet."""
    headings = headings_of(results)
    rows = []
    for label, result in zip(labels_of(results), results, strict=True):
        verdict = (result["verdict"] or "no result").replace("_", " ")
        figures = figures_of(result)
        rows.append(
            [label, verdict, *(_written(figures.get(heading)) for heading in headings), _criteria_not_met(result)]
        )
    return ModelTable(["Model", "Verdict", *headings, "Criteria not met"], rows)
