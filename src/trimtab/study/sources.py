"""The files and models that a study names, for the ledger and the sensor."""

from pathlib import Path

from trimtab.core.errors import BadInput
from trimtab.core.hashing import digest, file_digest
from trimtab.data.shards import files_of
from trimtab.data.spec import Source
from trimtab.study.credits import inputs_in, place_of
from trimtab.study.loading import StudyFile


def _names(path: Path) -> list[str]:
    """A path, and the hash of the file there. For a pattern or a shard, the path and hash of each of its files."""
    try:
        files = files_of(path)
    except BadInput:  # Reading the data will say what is wrong.
        files = []
    names = [str(path.resolve())]
    for file in sorted(files, key=lambda file: file != path):
        if file != path:
            names.append(str(file.resolve()))
        names.append(file_digest(file))
    return names


def data_names(file: StudyFile) -> dict[str, list[str]]:
    """By its key in the study, each data set's hub id, or a data set's or suite's path and the hashes of its files.

    A retest has none, since it takes its rows from the store.
    """
    if file.study.retest:
        return {}
    places = {key: place_of(one) if isinstance(one, Source) else one.path for key, one in inputs_in(file.study)}
    return {key: _names(place) if isinstance(place, Path) else [place] for key, place in places.items()}


def files_digest(file: StudyFile, names: dict[str, list[str]]) -> str:
    """The hash of a study's file and data, which the sensor watches. `names` are the study's `data_names`.

    A run's overrides are left out, so they never look like a change to the files.
    """
    if file.as_written:
        return digest([file.as_written.settings, data_names(file.as_written)])
    return digest([file.settings, names])
