"""Remember the hashes of a model's files, so that gigabytes of weights are read once and not in every run.

As git does, it takes a file to be unchanged while its inode, its size and both of its time stamps are. Any write moves
the change time, which a program cannot set back.
"""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trimtab.core.files import read_record, write_record
from trimtab.core.hashing import digest, file_digest

_SMALLEST_BYTES = 2**24
"""A smaller file is hashed in a few hundredths of a second."""

_SETTLED_NANOSECONDS = 3 * 10**9
"""Some file systems keep time to two seconds, so a newer file could be written again under the same time stamps."""


def _signature(status: os.stat_result) -> list[int]:
    return [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


@dataclass(frozen=True)
class RememberedHashes:
    folder: Path
    """It holds one small record for each path. Deleting it only makes the next run read the files again."""

    def of(self, path: Path) -> str:
        """The SHA-256 of a file."""
        status = path.stat()
        if status.st_size < _SMALLEST_BYTES or os.name == "nt":  # Windows has a creation time for a change time.
            return file_digest(path)
        place = self.folder / f"{digest(str(path.resolve()))[:32]}.json"
        with suppress(OSError, ValueError, KeyError):  # A record that is missing or damaged is made again.
            remembered = read_record(place)
            if remembered["signature"] == _signature(status):
                return remembered["sha256"]

        has_settled = time.time_ns() - max(status.st_mtime_ns, status.st_ctime_ns) > _SETTLED_NANOSECONDS
        sha256 = file_digest(path)
        if has_settled and _signature(path.stat()) == _signature(status):
            with suppress(OSError):  # A home that cannot be written to can still be read.
                write_record(place, {"signature": _signature(status), "sha256": sha256})
        return sha256
