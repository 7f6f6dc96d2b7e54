"""Who is working, with which code and on what hardware."""

import getpass
import os
import platform
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trimtab import __version__
from trimtab.core.hashing import digest, file_digest

_LIBRARIES = (
    *("torch", "transformers", "tokenizers", "nnsight", "numpy", "scipy", "scikit-learn"),
    *("polars", "datasets", "dagster", "great-expectations", "mlflow"),
)


def user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return str(os.getuid())


def _code() -> str:
    """The same for a checkout and for a wheel built from it."""
    specs = map(find_spec, ("trimtab", "trimtab.assets", "trimtab.data_contracts", "trimtab.pipelines", __package__))
    folders = [Path(spec.origin).parent for spec in specs if spec and spec.origin]
    files = {path for folder in folders for path in folder.rglob("*.py") if "studies" not in path.parts[-2:]}
    return digest(sorted(map(file_digest, files)))


@cache
def origin() -> dict[str, Any]:
    cards = sorted(Path("/proc/driver/nvidia/gpus").glob("*/information"))
    return {
        "user": user(),
        "trimtab": __version__,
        "code": _code(),
        "libraries": {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
        "hardware": {
            "host": platform.node(),
            "platform": platform.platform(),
            "cpus": os.cpu_count(),
            "gpus": [card.read_text().splitlines()[0].removeprefix("Model:").strip() for card in cards],
        },
    }
