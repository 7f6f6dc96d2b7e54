import hashlib
import os

import pytest

from trimtab.model import remembered_hashes
from trimtab.model.remembered_hashes import RememberedHashes


@pytest.fixture
def reads(monkeypatch):
    """The files that have been read. Files of any size are remembered."""
    paths, read = [], remembered_hashes.file_digest
    monkeypatch.setattr(remembered_hashes, "file_digest", lambda path: paths.append(path) or read(path))
    monkeypatch.setattr(remembered_hashes, "_SMALLEST_BYTES", 0)
    return paths


def test_a_file_is_read_once_until_it_is_written_even_with_its_time_set_back(tmp_path, reads, monkeypatch):
    monkeypatch.setattr(remembered_hashes, "_SETTLED_NANOSECONDS", -(10**9))
    (weights := tmp_path / "weights").write_bytes(b"one")
    hashes, before = RememberedHashes(tmp_path / "hashes"), weights.stat()
    assert hashes.of(weights) == hashes.of(weights) == hashlib.sha256(b"one").hexdigest()
    assert len(reads) == 1
    while weights.stat().st_ctime_ns == before.st_ctime_ns:  # The clock of a file system moves in steps.
        weights.write_bytes(b"two")
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hashes.of(weights) == hashlib.sha256(b"two").hexdigest()
    (record,) = hashes.folder.iterdir()
    record.write_text("{")
    assert hashes.of(weights) == hashlib.sha256(b"two").hexdigest()


def test_a_file_that_was_only_just_written_is_not_remembered(tmp_path, reads):
    (weights := tmp_path / "weights").write_bytes(b"one")
    hashes = RememberedHashes(tmp_path / "hashes")
    assert hashes.of(weights) == hashes.of(weights)
    assert len(reads) == 2
