"""A study that takes its settings from another, and gives them another model. Its file has `like` or `retest`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import yaml

from trimtab.core.errors import BadInput
from trimtab.model.source import LOCATION_KEYS
from trimtab.study.loading import StudyFile, study_file

_OWN_KEYS = ("model", "name", "description", "export")
"""What such a study's file may say besides where its settings come from."""
_NEVER_TAKEN = ("model", "name", "like", "retest", "relative_to")


def _model_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The `model` keys that a study gives, apart from those that say where the model is."""
    given = settings["model"]
    return {key: value for key, value in given.items() if key not in LOCATION_KEYS} if isinstance(given, dict) else {}


def with_settings_of(other: StudyFile, file: StudyFile, link: Mapping[str, Any]) -> StudyFile:
    """The study of a file, with the other study's settings written out. `link` is the key that names the other.

    Its model is loaded and run as the other's is, unless its own `model` keys say otherwise.
    """
    own, taken = yaml.safe_load(file.settings), yaml.safe_load(other.settings)
    (key,) = link
    if stray := [name for name in own if name not in (key, *_OWN_KEYS)]:
        raise BadInput(
            f"{file.path.name} has `{key}`, so it takes its settings from another study and cannot have `{stray[0]}`. "
            f"It may have {', '.join(_OWN_KEYS)}."
        )
    location = file.study.model.model_dump(include=set(LOCATION_KEYS), exclude_none=True)
    model = location | _model_keys(taken) | _model_keys(own)
    left_out = (*_NEVER_TAKEN, "export") if file.study.retest else _NEVER_TAKEN
    settings = {"model": model, **link, "relative_to": str(other.folder)}
    settings |= {name: value for name, value in taken.items() if name not in left_out}
    settings |= {name: value for name, value in own.items() if name not in ("model", key)}
    return replace(study_file(file.path, settings, stored=bool(file.study.retest)), name=file.name)
