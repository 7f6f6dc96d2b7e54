"""Find the files that a data path stands for: one file, the matches of a pattern, or all the shards of a data set."""

import re
from collections import defaultdict
from pathlib import Path

from trimtab.core.errors import BadInput, listing

_SHARD = re.compile(r"(?P<split>.+)-(?P<index>\d{5})-of-(?P<count>\d{5})(?:-\w+)?(?P<suffix>\.\w+)")
"""The hub's name for a shard, such as `train-00000-of-00002.parquet`. A hash may follow the count."""
_WILDCARD = re.compile(r"[*?\[]")


def _shard_pattern(file: Path) -> Path | None:
    """The pattern that a shard shares with the others of its split, or None for a file that is no shard."""
    shard = _SHARD.fullmatch(file.name)
    return file.with_name(f"{shard['split']}-*-of-{shard['count']}*{shard['suffix']}") if shard else None


def _matches(pattern: Path) -> list[Path]:
    """Folders that exist are taken as they are written, since their names may hold brackets."""
    folder = next(parent for parent in pattern.absolute().parents if parent.is_dir())
    rest = str(pattern.absolute().relative_to(folder))
    if not _WILDCARD.search(rest):
        return []
    try:
        return [file for file in folder.glob(rest) if file.is_file() and not file.name.startswith(".")]
    except ValueError as error:
        raise BadInput(f"{pattern} is not a valid pattern: {error}.") from error


def _shards_in(folder: Path) -> list[Path]:
    shards = [file for file in folder.iterdir() if _shard_pattern(file) and not file.name.startswith(".")]
    patterns = sorted({pattern.name for pattern in map(_shard_pattern, shards) if pattern})
    if len(patterns) != 1:
        example = f"one of {listing(patterns)}" if patterns else "`*.jsonl`"
        raise BadInput(f"{folder} is a folder. Name a file in it, or a pattern such as {example}.")
    return shards


def _refuse_unless_whole(files: list[Path]) -> None:
    """Each split must have every one of its shards, once. They may be numbered from 0 or from 1."""
    indices: dict[tuple[Path, str, int], list[int]] = defaultdict(list)
    for file in files:
        if shard := _SHARD.fullmatch(file.name):
            indices[file.parent, shard["split"], int(shard["count"])].append(int(shard["index"]))
    for (folder, split, count), found in indices.items():
        name = f"{folder / split}-*-of-{count:05}"
        if repeated := sorted({index for index in found if found.count(index) > 1}):
            raise BadInput(f"{name} has several files for shard {listing(repeated)}. Keep one version of each.")
        first = 1 if count in found else 0
        if missing := sorted(set(range(first, first + count)) - set(found)):
            raise BadInput(
                f"{name} is a data set of {count} shards, and shard {listing(f'{index:05}' for index in missing)} is "
                f"missing. Fetch the rest. To use only some shards, give them names without `-of-{count:05}`."
            )


def files_of(path: Path) -> list[Path]:
    """The files to read, in order. One shard stands for all those of its split, as does a folder that has no others."""
    try:
        if path.is_dir():
            files = _shards_in(path)
        elif not path.is_file():
            files = _matches(path)
        elif pattern := _shard_pattern(path):
            files = [file for file in path.parent.iterdir() if _shard_pattern(file) == pattern]
        else:
            return [path]
    except OSError as error:
        raise BadInput(f"{path} could not be read: {error.strerror}.") from error
    if not files:
        raise BadInput(f"The data file {path} does not exist. Paths in a study are relative to its file.")
    _refuse_unless_whole(files)
    return sorted(files)


def plain_stem(path: Path) -> str:
    """A name for the data at a path, with no wildcard or shard number: `train` for `train-*.parquet`."""
    if shard := _SHARD.fullmatch(path.name):
        return _WILDCARD.split(shard["split"])[0] or "data"
    return path.stem if path.exists() else _WILDCARD.split(path.stem)[0].rstrip("-_.") or "data"
