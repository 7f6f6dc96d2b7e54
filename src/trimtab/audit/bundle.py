"""One zip file with a lineage's artifacts, which can be verified with no model and no home.

A zip's own checksums leave parts of its headers out. So its comment, the last 64 bytes, is the SHA-256 of all before.
"""

import hashlib
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fsspec.implementations.zip import ZipFileSystem

from trimtab.audit.findings import findings
from trimtab.audit.history import History
from trimtab.audit.lineage import Lineage
from trimtab.audit.ownership import of_other_studies
from trimtab.core.artifact import RECORD, Reference
from trimtab.core.errors import Damaged
from trimtab.core.files import Record, drafted, sealed
from trimtab.core.storage import Storage

_MANIFEST = "bundle.json"
_SEAL = 64


def _seal_of(path: Path) -> tuple[bytes, bytes]:
    """What the last bytes should be, and what they are."""
    sha, left = hashlib.sha256(), path.stat().st_size - _SEAL
    with path.open("rb") as file:
        while left > 0:
            sha.update(part := file.read(min(left, 2**22)))
            left -= len(part)
        return sha.hexdigest().encode(), file.read()


def write_bundle(path: Path, history: History, lineage: Lineage, roots: Sequence[Reference]) -> None:
    """Caches are left out. Of another study's artifacts, only the records go in, which hold hashes and no rows."""
    withheld = of_other_studies(lineage, roots, history)
    manifest = {
        "study": history.study,
        "results": [root.model_dump() for root in roots],
        "withheld": sorted(one.place for one in withheld if not one.cache),
    }
    with drafted(path) as draft:
        with zipfile.ZipFile(draft, "w") as archive:
            archive.comment = bytes(_SEAL)
            archive.writestr(_MANIFEST, sealed(manifest))
            for one, record in lineage.records.items():
                files = [] if one.cache else [RECORD] if one in withheld else [RECORD, *record["files"]]
                for name in (f"{one.place}/{file}" for file in files):
                    with lineage.storage.open(name) as source, archive.open(name, "w", force_zip64=True) as copy:
                        shutil.copyfileobj(source, copy)
        with draft.open("r+b") as file:
            file.seek(-_SEAL, 2)
            file.write(_seal_of(draft)[0])


@contextmanager
def opened(path: Path) -> Iterator[Storage]:
    """Nothing is extracted. An archive that cannot be read is Damaged."""
    with path.open("rb") as file:
        try:
            archive = ZipFileSystem(file, skip_instance_cache=True)
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.zip.infolist()):
                raise zipfile.BadZipFile("it has compressed members")
            yield Storage(archive, "")
        except (
            zipfile.BadZipFile,
            EOFError,
            KeyError,
            NotImplementedError,
            OSError,
            RuntimeError,
            ValueError,
        ) as error:
            raise Damaged(f"{path.name} is damaged, or is not a bundle: {error}.") from error


def audit_bundle(path: Path) -> Record:
    expected, seal = _seal_of(path)
    faults = [f"{path.name} does not match its seal."] * (expected != seal)
    try:
        with opened(path) as storage:
            if (manifest := storage.read(_MANIFEST)) is None:
                raise Damaged(f"{path.name} is not a bundle: it has no {_MANIFEST}.")
            roots = [Reference(**root) for root in manifest["results"]]
            own = {one.place for one in Lineage.of(storage, roots, hashing=False).direct_inputs(roots)}
            lineage = Lineage.of(storage, roots, withheld=set(manifest.get("withheld", ())) - own)
            lineage.faults += faults
            return findings(manifest["study"], lineage, roots)
    except Damaged as damage:
        return findings(path.name, Lineage(Storage.at(path), faults=[*faults, str(damage)]), [])
