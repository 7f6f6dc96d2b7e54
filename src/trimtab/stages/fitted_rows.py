"""Keep track of the rows that a direction was fitted and chosen on, from one study to the next."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import polars as pl

from trimtab.core.artifact import Artifact, Reference
from trimtab.core.files import Record, decoded, write_record
from trimtab.core.result import Result
from trimtab.core.storage import Storage
from trimtab.data.fitted_rows import UNKNOWN, FittedRows
from trimtab.stages.sets import ROWS, Split
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

IMPORTED = "imported"
"""The name of the asset that holds a study's imported vectors, and of its stage."""

_FILE = "fitted_on.json"


def save_fitted_rows(folder: Path, rows: FittedRows) -> None:
    write_record(folder / _FILE, rows.to_json())


def stored_fitted_rows(storage: Storage, place: str) -> FittedRows:
    """The rows that an artifact names. What the first releases imported names none, so its rows are unknown."""
    try:
        with storage.open(f"{place}/{_FILE}") as file:
            return FittedRows.from_json(decoded(file.read(), f"{place}/{_FILE}"))
    except (FileNotFoundError, KeyError):  # An archive raises KeyError.
        return UNKNOWN


class WithFittedRows(Artifact):
    """An artifact that says which rows a direction was fitted and chosen on."""

    @cached_property
    def fitted_on(self) -> FittedRows:
        return stored_fitted_rows(Storage.at(self.folder.parent), self.key)


class FittedRowsResult(Result):
    rows: int


@stage(WithFittedRows, role="prepare")
def fitted_rows(
    ctx: StageContext, folder: Path, splits: list[Split], imported: list[WithFittedRows]
) -> FittedRowsResult:
    """The rows of these splits, and those that the imported files bring along."""
    own = [FittedRows.of(split.subjects) for split in splits]
    rows = FittedRows.union([*own, *(files.fitted_on for files in imported)])
    save_fitted_rows(folder, rows)
    return FittedRowsResult(rows=len(rows.hashes))


def assets_of(report: Record) -> Iterator[Reference]:
    """The artifacts of a study's assets, from the record of its report."""
    return (Reference(**one) for name, one in report["inputs"].items() if name.startswith("assets."))


def fitted_rows_of_report(storage: Storage, report: Record) -> FittedRows:
    """All that a report's study fitted and chose on. `report` is the report's record."""
    parts = []
    for asset in assets_of(report):
        if asset.stage == IMPORTED:
            parts.append(stored_fitted_rows(storage, asset.place))
        elif asset.stage == "row_set":
            with storage.open(f"{asset.place}/{ROWS}") as file:
                parts.append(FittedRows.of_data_set(pl.read_parquet(file.read(), columns=["subject", "split"])))
    return FittedRows.union(parts)
