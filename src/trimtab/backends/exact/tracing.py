"""Import nnsight without changing the program that imports trimtab.

By default nnsight adds a `save` method to every Python object, which breaks anyio and gives a false default to any
dataclass field of that name. trimtab never calls that method, so it takes the method away again, unless the program has
asked for it: by importing nnsight first, or by setting `APP.PYMOUNT` in its own nnsight configuration.
"""

import os
import sys
from pathlib import Path
from typing import Any

import yaml


def _configured_to_add_save() -> bool:
    """Whether the user's own file says so. nnsight's merged settings cannot tell that from its default."""
    usual = Path(os.environ.get("XDG_CONFIG_HOME", "~/.config"), "nnsight", "config.yaml")
    path = Path(os.environ.get("NNSIGHT_CONFIG") or usual).expanduser()
    try:
        settings = yaml.safe_load(path.read_bytes()) or {}
    except OSError:
        return False
    return bool(settings.get("APP", {}).get("PYMOUNT"))


def _import_nnsight() -> Any:
    wanted = "nnsight" in sys.modules or hasattr(object, "save") or _configured_to_add_save()
    import nnsight

    if hasattr(object, "save") and not wanted:
        # Importing it under another configuration would hide the user's, which nnsight may later write over.
        from nnsight._c import unmount

        unmount("save")
    return nnsight


NNsight = _import_nnsight().NNsight
