"""The files and models that a study names, for the ledger and the sensor."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from trimtab.core.errors import BadInput
from trimtab.core.hashing import digest, file_digest
from trimtab.data.shards import files_of
from trimtab.data.spec import Source
from trimtab.study.loading import StudyFile


def _sources(value: object, key: str) -> Iterator[tuple[str, Source]]:
    if isinstance(value, Source) and value.name:
        yield key, value
    elif isinstance(value, BaseModel | dict | tuple):
        for name, part in enumerate(value) if isinstance(value, tuple) else dict(value).items():
            yield from _sources(part, f"{key}.{name}".removeprefix("."))


def _names(path: Path) -> list[str]:
    """A path, and the hash of the file there. For a pattern or a shard, the path and hash of each of its files."""
    try:
        files = files_of(path)
    except BadInput:  # Reading the data will say what is wrong.
        files = []
    names = [str(path.resolve())]
    for file in sorted(files, key=lambda file: file != path):
        names += [file_digest(file)] if file == path else [str(file.resolve()), file_digest(file)]
    return names


def data_names(file: StudyFile) -> dict[str, list[str]]:
    """By its key in the study, each data set's hub id, or its path and the hashes of its files."""
    return {key: _names(source.path) if source.path else [source.name] for key, source in _sources(file.study, "")}


def files_digest(file: StudyFile, names: dict[str, list[str]]) -> str:
    return digest([file.settings, names])
