"""What a report says of the data sets that its study read: each one's name, size, source and licence."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import polars as pl

from trimtab.assets.study_run import StudyRun
from trimtab.core.errors import BadInput
from trimtab.core.result import Result
from trimtab.data.shards import files_of
from trimtab.data.spec import Source
from trimtab.stages.sets import RowSet, SideSets
from trimtab.study.credits import credit_for, inputs_in, place_of


class DataFile(Result):
    name: str
    on_the_hub: bool
    rows: int | None
    """How many of its rows the study took. It is None where they cannot be told from another file's."""
    bytes: int | None
    """The size of a file whose rows were not counted."""
    source: str | None
    licence: str | None


def _tables(run: StudyRun) -> Iterator[pl.DataFrame]:
    """Every table that the study made from a data set."""
    for asset in run.graph.assets.values():
        artifact = run.verified(asset) if asset.source else None
        if isinstance(artifact, RowSet):
            yield artifact.rows
        elif isinstance(artifact, SideSets):
            yield from map(artifact.table, artifact.names)


def _rows_by_name(run: StudyRun) -> dict[str, int]:
    places = [table.select("source", pl.col("row").cast(pl.Int64)) for table in _tables(run)]
    if not places:
        return {}
    return dict(pl.concat(places).group_by("source").agg(pl.col("row").n_unique()).iter_rows())


def _bytes_of(source: Source) -> int | None:
    with suppress(BadInput):  # A retest takes its rows from the store, so its files may be gone.
        return sum(file.stat().st_size for file in files_of(source.path)) if source.path else None
    return None


def data_files(run: StudyRun) -> list[DataFile]:
    """The data sets that were read. A setting's default file is left out if no section of the study uses it."""
    rows = _rows_by_name(run)
    keys_read = tuple(f"{key}." for asset in run.graph.assets.values() for key in asset.reads or ())
    sources = {
        place_of(source): source
        for key, source in inputs_in(run.study)
        if isinstance(source, Source) and (source.name in rows or f"{key}.".startswith(keys_read))
    }
    files_by_name = Counter(source.name for source in sources.values())
    found = []
    for place, source in sources.items():
        count = rows.get(source.name) if files_by_name[source.name] == 1 else None
        credit = credit_for(place, run.study.credits)
        file = DataFile(
            name=source.name,
            on_the_hub=source.hub is not None,
            rows=count,
            bytes=None if count else _bytes_of(source),
            source=credit.source,
            licence=credit.licence,
        )
        found.append(file)
    return found
