"""One zip file with a README, a report and a lineage's artifacts, which can be verified with no model and no home."""

import hashlib
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fsspec.implementations.zip import ZipFileSystem
from pydantic import Field

from trimtab.audit.approval import Approval, audit_approval
from trimtab.audit.findings import findings
from trimtab.audit.history import History
from trimtab.audit.lineage import Lineage
from trimtab.audit.ownership import of_other_studies
from trimtab.audit.readme import README, Cover, readme
from trimtab.audit.seal import check_seal, seal
from trimtab.audit.signatures import SignatureCheck
from trimtab.audit.ssh import AllowedSigners, SigningKey
from trimtab.core.artifact import RECORD, Reference
from trimtab.core.errors import Damaged
from trimtab.core.files import Record, drafted, sealed
from trimtab.core.result import Result
from trimtab.core.storage import Storage
from trimtab.evaluate.stored_report import PAGE

_MANIFEST = "bundle.json"


class _Manifest(Result):
    study: str
    results: list[Reference]
    withheld: list[str] = Field(default_factory=list)
    files: dict[str, str] = Field(default_factory=dict)
    """The SHA-256 of the README, and of the page at the top if that has more in it than the stored report's."""
    report: Reference | None = None
    """The report whose page is at the top."""
    approval: Approval | None = None


def first_report(roots: Sequence[Reference]) -> Reference | None:
    return next((root for root in roots if root.stage == "report"), None)


def write_bundle(
    path: Path, history: History, lineage: Lineage, roots: Sequence[Reference], cover: Cover, key: SigningKey | None
) -> SignatureCheck:
    """Caches are left out. Of another study's artifacts, only the records go in, which hold hashes and no rows."""
    withheld = of_other_studies(lineage, roots, history)
    top = {README: readme(history.study, path.name, cover, is_signed=key is not None)}
    if cover.report:
        top[PAGE] = cover.page
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in top.items()}
    if cover.report and hashes[PAGE] == cover.report.files[PAGE]:
        del hashes[PAGE]
    manifest = _Manifest(
        study=history.study,
        results=list(roots),
        withheld=sorted(one.place for one in withheld if not one.cache),
        files=hashes,
        report=cover.report.reference if cover.report else None,
        approval=cover.approval,
    )
    with drafted(path) as draft:
        with zipfile.ZipFile(draft, "w") as archive:
            for name, content in top.items():
                archive.writestr(name, content)
            archive.writestr(_MANIFEST, sealed(manifest.to_json()))
            for one, record in lineage.records.items():
                files = [] if one.cache else [RECORD] if one in withheld else [RECORD, *record["files"]]
                for name in (f"{one.place}/{file}" for file in files):
                    with lineage.storage.open(name) as source, archive.open(name, "w", force_zip64=True) as copy:
                        shutil.copyfileobj(source, copy)
        return seal(draft, key)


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


def _faults_at_the_top(manifest: _Manifest, lineage: Lineage) -> list[str]:
    hashes = dict(manifest.files)
    if manifest.report in lineage.records:
        hashes.setdefault(PAGE, lineage.records[manifest.report]["files"][PAGE])
    return [f"{name} is missing or has changed." for name, sha in hashes.items() if lineage.storage.digest(name) != sha]


def _audit_contents(storage: Storage, manifest: _Manifest, faults: list[str], signers: AllowedSigners | None) -> Record:
    roots = manifest.results
    own = {one.place for one in Lineage.of(storage, roots, hashing=False).direct_inputs(roots)}
    lineage = Lineage.of(storage, roots, withheld=set(manifest.withheld) - own)
    lineage.faults += faults + _faults_at_the_top(manifest, lineage)
    approval = None
    if manifest.approval:
        approval = audit_approval(manifest.approval, manifest.study, lineage, manifest.report, signers)
    return findings(manifest.study, lineage, roots, approval)


def audit_bundle(path: Path, signers: AllowedSigners | None = None) -> Record:
    faults: list[str] = []
    signature = None
    try:
        with opened(path) as storage:
            faults, check = check_seal(path, storage.system.zip.comment, signers)
            signature = check.to_json()
            if (manifest := storage.read(_MANIFEST)) is None:
                raise Damaged(f"{path.name} is not a bundle: it has no {_MANIFEST}.")
            result = _audit_contents(storage, _Manifest.from_json(manifest), faults, signers)
    except Damaged as damage:
        result = findings(path.name, Lineage(Storage.at(path), faults=[*faults, str(damage)]), [])
    return result | {"signature": signature}
