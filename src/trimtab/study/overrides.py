"""Settings that one run gives in place of those in the study's file, each written as KEY=VALUE."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import yaml

from trimtab.core.errors import BadInput
from trimtab.kinds.registry import KINDS
from trimtab.study.loading import StudyFile, parse_yaml, study_file

_KEY = re.compile(r"[\w-]+(\.[\w-]+)*")


def as_overrides(values: Mapping[str, Any] | Sequence[str]) -> list[str]:
    """KEY=VALUE for each of these Python values. Settings that are already in that form stay as they are."""
    if not isinstance(values, Mapping):
        return [values] if isinstance(values, str) else list(values)
    overrides = []
    for key, value in values.items():
        try:
            overrides.append(f"{key}={json.dumps(value, ensure_ascii=False, default=os.fspath)}")
        except (TypeError, ValueError):
            raise BadInput(f"The value of `{key}` must be a number, text, path, list, dict or None.") from None
    return overrides


def _parsed(overrides: Sequence[str]) -> dict[str, Any]:
    """Each override's value, by its key."""
    values: dict[str, Any] = {}
    for override in overrides:
        key, _, text = (part.strip() for part in override.partition("="))
        if not (_KEY.fullmatch(key) and text):  # The override is not quoted, since it may hold a password.
            raise BadInput("Write each setting as KEY=VALUE, such as seed=1. For no value, write KEY=null.")
        for other in values:
            if f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}."):
                raise BadInput(f"`{other}` and `{key}` are both set, so one of them would be ignored. Keep one.")
        values[key] = parse_yaml(text, f"The value of `{key}`")
    return values


def _put(settings: dict[str, Any], spec: Any, steps: Sequence[str], value: Any) -> dict[str, Any]:
    """A copy of the settings with a value at the end of these steps. `spec` is what the settings were read as."""
    first, *rest = steps
    if not rest:
        return settings | {first: value}
    inner = settings.get(first)
    inner_spec = spec.get(first) if isinstance(spec, dict) else getattr(spec, first, None)
    shorthand = getattr(inner_spec, "shorthand", None)
    if isinstance(inner, str) and shorthand:
        inner = {shorthand: inner}
    if not isinstance(inner, dict | None):
        raise BadInput(f"`{first}` has no keys, so `{first}.{rest[0]}` cannot be set. Set the whole of `{first}`.")
    return settings | {first: _put(inner or {}, inner_spec, rest, value)}


def overridden(file: StudyFile, overrides: Sequence[str]) -> StudyFile:
    """The study with these settings in place of its file's. Paths in them are relative to the file, as its own are."""
    if not overrides:
        return file
    settings = yaml.safe_load(file.settings)
    for key, value in _parsed(overrides).items():
        steps = key.split(".")
        if steps[0] == "name":
            raise BadInput("A study's `name` holds its history, so it cannot be set for one run. Copy the file.")
        if steps[0] in ("like", "retest"):
            raise BadInput(
                f"`{steps[0]}` says which study this is, so it cannot be set for one run. Write it in a file."
            )
        if file.study.retest and steps[0] != "model":
            raise BadInput(
                f"A retest keeps the settings of the result that it retests, so `{key}` cannot be set. Only the keys "
                "of `model` can."
            )
        if steps[0] in KINDS and steps[0] not in file.study.sections:
            raise BadInput(f"{file.path.name} has no `{steps[0]}` section, so `{key}` cannot be set. Leave it out.")
        settings = _put(settings, file.study, steps, value)
    try:
        changed = study_file(file.path, settings, stored=bool(file.study.retest))
    except BadInput as error:
        raise BadInput(f"With this run's settings, {error}") from None
    return replace(changed, name=file.name, overrides=tuple(overrides), as_written=file)


def overridden_as_before(file: StudyFile, overrides: Sequence[str]) -> StudyFile:
    """The study with an earlier run's settings. Those that its file no longer has a place for are left out."""
    with suppress(BadInput):
        return overridden(file, overrides)
    usable: list[str] = []
    for override in overrides:
        with suppress(BadInput):
            overridden(file, [*usable, override])
            usable.append(override)
    return overridden(file, usable)
