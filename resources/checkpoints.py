"""Find the checkpoints that a trainer has finished writing to a folder.

Only a checkpoint's configuration and the headers of its safetensors weights are read. Its other files, such as the
pickles optimizer.pt and training_args.bin, are never opened.
"""

import re
import time
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from trimtab.core.errors import BadInput
from trimtab.core.hashing import digest
from trimtab.model import adapter_files, model_files

_DRAFT_PREFIXES = (".", "tmp-")
"""Some trainers write a checkpoint under such a name, and rename it when it is whole."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    version: str
    """A hash of the sizes and times of the model's own files. It changes if the checkpoint is written again."""


@dataclass(frozen=True)
class FolderContents:
    ready: list[Checkpoint]
    """In the order of their steps."""
    passed_over: dict[Path, str]
    """Why each other folder is not ready."""


def in_order_of_steps(name: str) -> list[str | int]:
    """A key to sort by, under which checkpoint-500 comes before checkpoint-1000."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", name))]


def _weight_files(folder: Path) -> list[str]:
    """The weights that a folder's configuration calls for."""
    if adapter_files.is_adapter(folder):
        model_files.settings_in(folder / model_files.ADAPTER_CONFIG)
        return [adapter_files.WEIGHTS]
    if not model_files.settings_in(folder / "config.json"):
        raise BadInput(f"It has no config.json or {model_files.ADAPTER_CONFIG}.")
    return model_files.shards_named_in(folder) or ["model.safetensors"]


def _require_whole(weights: Path) -> None:
    if not weights.is_file():
        raise BadInput(f"It has no {weights.name}. Weights in any other format are never read.")
    try:
        with safe_open(weights, "numpy"):  # This compares the file's length with what its header says.
            pass
    except SafetensorError:
        raise BadInput(f"Its {weights.name} is incomplete or damaged.") from None


def _finished(folder: Path, quiet_seconds: float) -> Checkpoint:
    """The checkpoint in a folder. BadInput says why it cannot be used yet."""
    # A copy may keep the times at which its files were modified, but not those at which their status changed.
    last_change = max(path.lstat().st_ctime for path in (folder, *folder.iterdir()))
    if time.time() - last_change < quiet_seconds:
        raise BadInput(f"It changed within the last {quiet_seconds:g} seconds, so it may still be being written.")
    weights = _weight_files(folder)
    for name in weights:
        _require_whole(folder / name)
    others = model_files.standard_files([path.name for path in folder.iterdir()])
    own = {name: (folder / name).stat() for name in (*weights, *others)}
    return Checkpoint(folder, digest({name: [stat.st_size, stat.st_mtime_ns] for name, stat in own.items()}))


def checkpoints_in(folder: Path, quiet_seconds: float) -> FolderContents:
    """Look at each folder within a folder. One that is unfinished, damaged or unreadable hides no other."""
    try:
        inside = [path for path in folder.iterdir() if not path.name.startswith(_DRAFT_PREFIXES)]
    except OSError as error:
        return FolderContents([], {folder: f"It cannot be read ({error.strerror})."})
    ready: dict[Path, Checkpoint] = {}
    passed_over = {}
    for path in sorted(inside, key=lambda path: in_order_of_steps(path.name)):
        try:
            if path.is_dir():  # A link such as `latest` is the checkpoint that it points to.
                ready[path.resolve()] = _finished(path.resolve(), quiet_seconds)
        except (BadInput, OSError) as error:
            passed_over[path] = str(error)
    return FolderContents(list(ready.values()), passed_over)
