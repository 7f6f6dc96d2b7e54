"""Put a study, or the retest of its result, on a model that the user names with `--model`."""

import re
from collections.abc import Sequence
from pathlib import Path

from trimtab.core.errors import BadInput
from trimtab.core.files import Record, write_whole
from trimtab.core.hashing import digest
from trimtab.model import adapter_files
from trimtab.model.locating import locate
from trimtab.model.source import LOCATION_KEYS
from trimtab.model.spec import ModelLocation, ModelSpec
from trimtab.resources.home import Home
from trimtab.study.loading import StudyFile, study_file
from trimtab.study.overrides import as_overrides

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


def refuse_another_model(overrides: Sequence[str]) -> None:
    """Refuse a setting that would move the model away from where `--model` puts it."""
    keys = {override.partition("=")[0].strip() for override in overrides}
    if both := sorted(keys & {"model", *(f"model.{key}" for key in LOCATION_KEYS)}):
        raise BadInput(f"`--model` and the setting `{both[0]}` both say where the model is. Keep one.")


def with_model(home: Home, study: str | Path, model: str | None, overrides: Sequence[str]) -> list[str]:
    """A run's settings, after those that put this model in the place of the study's own, if one is given."""
    if model is None:
        return list(overrides)
    refuse_another_model(overrides)
    own = home.names.load(study).study.model
    location = location_of(model, own)
    changed = {f"model.{key}": value for key, value in location if value != getattr(own, key)}
    return [*as_overrides(changed), *overrides]


def _part_of_a_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")


def study_on(home: Home, location: ModelLocation, study: str, word: str, link: Record, label: str = "") -> StudyFile:
    """The file of a study called STUDY_WORD_MODEL, which has only the model and `link`. It is not written yet.

    One study and one model always get the same file, and so share one name and one history. A `label`
    takes the model's place in the name, and has a file of its own.
    """
    model = location.adapter or location.id
    ending = _part_of_a_name(label or Path(model).name)[-_LONGEST_PART_OF_A_NAME:]
    name = f"{study[:_LONGEST_PART_OF_A_NAME]}_{word}_{ending}"
    path = home.root.resolve() / _FOLDER / digest([study, label or model])[:12] / f"{name}.yaml"
    return study_file(path, {"model": location.model_dump(exclude_none=True), **link})


def written(file: StudyFile) -> Path:
    write_whole(file.path, file.settings.encode())
    return file.path
