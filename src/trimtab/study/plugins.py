"""Import a team's own extractors and scorers. A study file cannot ask for that, since it may come from anyone."""

import os
import sys
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from trimtab.core.errors import BadInput
from trimtab.core.hashing import digest


@cache
def _import(name: str) -> None:
    try:
        if name.endswith(".py"):
            spec = spec_from_file_location(f"plugin_{digest(name)[:8]}", Path(name).expanduser().resolve())
            assert spec and spec.loader
            sys.modules[spec.name] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules[spec.name])
        else:
            import_module(name)
    except Exception as error:
        raise BadInput(f"The plug-in {name} could not be imported: {type(error).__name__}: {error}") from error


@cache
def _installed() -> list[str]:
    return [point.module for point in entry_points(group="trimtab.plugins")]


def load_plugins() -> None:
    for name in [*_installed(), *filter(None, os.environ.get("TRIMTAB_PLUGINS", "").split(os.pathsep))]:
        _import(name)
