"""Write the study that is another study, or a retest of its result, on a model that the user names."""

import re
from pathlib import Path

from trimtab.core.errors import BadInput
from trimtab.core.files import Record, write_whole
from trimtab.core.hashing import digest
from trimtab.model import adapter_files
from trimtab.model.locating import locate
from trimtab.model.spec import ModelLocation, ModelSpec
from trimtab.resources.home import Home
from trimtab.study.loading import StudyFile, study_file

_FOLDER = "studies"
_LONGEST_PART_OF_A_NAME = 24


def location_of(model: str | Path, in_place_of: ModelSpec) -> ModelLocation:
    """Where a model is. An adapter whose own base model is a path that is not here goes on the study's base model."""
    if not str(model).strip():
        raise BadInput("Give `--model` a folder or a hub id.")
    location = ModelLocation(id=str(model))
    folder = Path(location.id)
    if not adapter_files.is_adapter(folder) or adapter_files.holds_weights(folder):
        return location
    if adapter_files.named_base(adapter_files.checked_settings(location.id, folder), folder):
        return location
    base = locate(in_place_of, weights=False)
    return ModelLocation(id=base.spec.id, adapter=location.id, revision=base.revision)


def _part_of_a_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")


def study_on(home: Home, location: ModelLocation, study: str, word: str, link: Record) -> StudyFile:
    """The file of a study called STUDY_WORD_MODEL, which has only the model and `link`. It is not written yet.

    One study and one model always get the same file, and so share one name and one history.
    """
    model = location.adapter or location.id
    label = _part_of_a_name(Path(model).name)[-_LONGEST_PART_OF_A_NAME:]
    name = f"{study[:_LONGEST_PART_OF_A_NAME]}_{word}_{label}"
    path = home.root.resolve() / _FOLDER / digest([study, model])[:12] / f"{name}.yaml"
    return study_file(path, {"model": location.model_dump(exclude_none=True), **link})


def written(file: StudyFile) -> Path:
    write_whole(file.path, file.settings.encode())
    return file.path
