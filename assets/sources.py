"""The files and models that a study names, for the ledger and the sensor."""

from collections.abc import Iterator

from pydantic import BaseModel

from trimtab.core.hashing import digest, file_digest
from trimtab.data.spec import Source
from trimtab.study.loading import StudyFile


def _sources(value: object, key: str) -> Iterator[tuple[str, Source]]:
    if isinstance(value, Source) and value.name:
        yield key, value
    elif isinstance(value, BaseModel | dict | tuple):
        for name, part in enumerate(value) if isinstance(value, tuple) else dict(value).items():
            yield from _sources(part, f"{key}.{name}".removeprefix("."))


def data_names(file: StudyFile) -> dict[str, list[str]]:
    """By its key in the study, each data set's hub id, or its path and the hash of its bytes."""
    return {
        key: [str(path.resolve()), *([file_digest(path)] if path.is_file() else [])]
        if (path := source.path)
        else [source.name]
        for key, source in _sources(file.study, "")
    }


def files_digest(file: StudyFile, names: dict[str, list[str]]) -> str:
    return digest([file.settings, names])
