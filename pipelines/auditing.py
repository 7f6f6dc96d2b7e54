"""Find what an audit starts from, and carry it out."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trimtab.audit import bundle
from trimtab.audit.approval import Approval, audit_approval
from trimtab.audit.findings import findings
from trimtab.audit.history import NIGHTS, History, artifact_of, dependents, stored
from trimtab.audit.lineage import Lineage
from trimtab.audit.readme import Cover
from trimtab.audit.ssh import AllowedSigners, SigningKey
from trimtab.core.artifact import RECORD, Reference
from trimtab.core.errors import BadInput, Damaged
from trimtab.core.files import Record
from trimtab.core.hashing import file_digest
from trimtab.core.progress import Listener
from trimtab.core.storage import Storage
from trimtab.evaluate.stored_report import PAGE
from trimtab.model.locating import locate
from trimtab.model.spec import ModelSpec
from trimtab.report.writing import Report
from trimtab.resources.adapter_registry import AdapterRegistry
from trimtab.resources.home import Home
from trimtab.resources.pages import altered_pages, up_to_date
from trimtab.resources.registry import ModelRegistry, parts_of
from trimtab.resources.results import entries_of_version

_REPORT_FILES = (".html", ".json", ".csv")


@dataclass(frozen=True)
class Subject:
    study: str
    roots: list[Reference]
    """The one that is replayed comes first."""
    directions: list[str] = field(default_factory=list)
    """The MLflow versions whose files are verified too."""
    version: str | None = None
    """The one MLflow version that the audit was asked about, if it was."""


def _of_study(home: Home, target: str) -> Subject:
    """All that the study has ever stored."""
    history = home.history(study := home.name_of(target))
    if not (roots := stored(home.ledger, study)):
        raise BadInput(f"{study} has no result to audit. Run the study first.")
    home.heldout_log.entries()  # Reading them verifies their seals.
    home.heldout_log.verdicts()
    latest = [artifact_of(history.latest)] if history.latest else []
    chosen = {uri for one in history.results() if one["artifact"]["stage"] == "report" for uri in one["directions"]}
    return Subject(study, list(dict.fromkeys(latest + roots)), sorted(chosen))


def _of_version(home: Home, target: str) -> Subject:
    uri, entries = entries_of_version(home, target)
    return Subject(parts_of(uri)[0], list(map(artifact_of, entries)), [uri], version=uri)


def _of_page(home: Home, entry: Record) -> Subject:
    """A copy of a report with its nights stands for that report and for the study's nights."""
    study, report = entry["study"], artifact_of(entry)
    results = home.history(study).results()
    directions = [uri for result in results if artifact_of(result) == report for uri in result["directions"]]
    nights = map(artifact_of, home.ledger.entries(f"{NIGHTS}/{study}"))
    return Subject(study, [report, *nights], directions)


def _of_report(home: Home, path: Path) -> Subject:
    """A report is known by its bytes, wherever it has been copied to."""
    sha = file_digest(path)
    for entry in home.ledger.entries("results"):
        record = home.store.storage.read(f"{artifact_of(entry).place}/{RECORD}")
        if record and sha in record["files"].values():
            return Subject(entry["study"], [artifact_of(entry)], entry["directions"])
    for entry in home.ledger.entries("pages"):
        if sha in entry["files"].values():
            return _of_page(home, entry)
    raise Damaged(f"{path} matches no report in {home.root}. It has been changed, or was made elsewhere.")


def _replaced_versions(registry: ModelRegistry, history: History, lineage: Lineage, uris: Sequence[str]) -> list[str]:
    """The versions that hold another direction than was registered, as after their model was deleted in MLflow."""
    if lineage.faults:  # The stored directions cannot be read, or the versions are missing.
        return []
    faults = []
    for entry in history.results():
        registered = artifact_of(entry)
        if registered in lineage.records and set(uris).intersection(entry["directions"]):
            stored = lineage.facts(registered).get("directions", ())
            for uri, direction in zip(entry["directions"], stored, strict=False):
                if uri in uris and registry.tags_of(uri).get("hash") != direction["hash"]:
                    faults.append(f"{uri} in MLflow is another direction than the one in {registered.place}.")
    return faults


def verify(
    home: Home, subject: Subject, approval: Approval | None = None, signers: AllowedSigners | None = None
) -> tuple[Record, Lineage]:
    lineage, registry = Lineage.of(home.store.storage, subject.roots), AdapterRegistry(home)
    lineage.faults += registry.faults(subject.study, subject.directions, {root.key for root in subject.roots})
    lineage.faults += registry.adapter_faults(subject.study, {one.content for one in lineage.records})
    reports = {one: record for one, record in lineage.records.items() if one.stage == "report"}
    try:
        lineage.faults += _replaced_versions(registry, home.history(subject.study), lineage, subject.directions)
        lineage.faults += altered_pages(home, subject.study, reports)
    except Damaged as damage:
        lineage.faults.append(str(damage))
    approved = None
    if approval:
        approved = audit_approval(approval, subject.study, lineage, bundle.first_report(subject.roots), signers)
    elif signers:
        lineage.faults.append("This is not an approved result, and --signers requires a signed approval.")
    return findings(subject.study, lineage, subject.roots, approved), lineage


def _replayed(home: Home, storage: Storage, result: Record, watcher: Listener | None) -> Record:
    from trimtab.pipelines.replaying import replay

    lineage = Lineage.of(storage, roots := [Reference(**root) for root in result["results"]], hashing=False)
    if not (reports := [one for one in lineage.records if one.stage == "report"]):
        raise BadInput("This direction was never evaluated, so there is no result to replay.")
    comparisons = replay(home, storage, roots[0] if roots[0] in reports else reports[0], watcher)
    failed = [f"Replay: {one['statement']}" for one in comparisons if not one["passed"]]
    return result | {"replay": comparisons, "passed": not failed, "faults": failed}


def is_a_bundle(target: str) -> bool:
    path = Path(target).expanduser()
    return path.suffix == ".zip" or (path.is_file() and path.suffix not in (".yaml", ".yml", *_REPORT_FILES))


def _audit_bundle(
    home: Home, path: Path, replay: bool, watcher: Listener | None, signers: AllowedSigners | None
) -> Record:
    """The home is used only for a replay."""
    if not path.is_file():
        raise BadInput(f"There is no bundle {path}.")
    result = bundle.audit_bundle(path, signers) | {"bundle": {"path": str(path), "sha256": file_digest(path)}}
    if replay and result["passed"]:
        with bundle.opened(path) as storage:
            return _replayed(home, storage, result, watcher)
    return result


def _subject_of(home: Home, target: str) -> Subject:
    path = Path(target).expanduser()
    if target.startswith("models:/"):
        return _of_version(home, target)
    if path.is_file() and path.suffix in _REPORT_FILES:
        return _of_report(home, path)
    return _of_study(home, target)


def _approval_of(home: Home, subject: Subject) -> Approval | None:
    """The study's standing approval, if it is of one of the results that are audited."""
    entry = home.history(subject.study).approved
    if entry is None or artifact_of(entry) not in subject.roots:
        return None
    is_of_another_version = subject.version and subject.version != entry["direction"]
    return None if is_of_another_version else Approval.from_json(entry)


def _cover_of(home: Home, subject: Subject, approval: Approval | None) -> Cover:
    reference = bundle.first_report(subject.roots)
    if reference is None:
        return Cover()
    report, history = home.store.open(Report, reference), home.history(subject.study)
    page = up_to_date(home, report).page.read_bytes()
    versions = [report.files, *(entry["files"] for entry in history.pages() if artifact_of(entry) == reference)]
    if hashlib.sha256(page).hexdigest() not in {files.get(PAGE) for files in versions}:
        raise Damaged(f"The copy of {reference.place}/{PAGE} changed during the audit. Run the command again.")
    return Cover(report, page, history.latest_night(report), approval)


def audit(
    home: Home,
    target: str,
    to: Path | None = None,
    replay: bool = False,
    watcher: Listener | None = None,
    *,
    key: SigningKey | None = None,
    signers: AllowedSigners | None = None,
) -> Record:
    """`key` signs the bundle that is written `to` a path. `signers` are those who may have signed the target."""
    if key and not to:
        raise BadInput("--sign signs a new bundle, so it needs --bundle. To check a signature, give --signers.")
    if is_a_bundle(target):
        if to:
            raise BadInput(f"{Path(target).name} is a bundle already.")
        return _audit_bundle(home, Path(target).expanduser(), replay, watcher, signers)
    if to and (to.exists() or not to.parent.is_dir() or to.suffix != ".zip"):
        raise BadInput(f"--bundle takes the path of a new .zip file in a folder that exists, not {to}.")
    try:
        subject = _subject_of(home, target)
        approval = _approval_of(home, subject)
    except Damaged as damage:
        return findings(target, Lineage(home.store.storage, faults=[str(damage)]), [])
    result, lineage = verify(home, subject, approval, signers)
    if replay and result["passed"]:
        result = _replayed(home, home.store.storage, result, watcher)
    if to and result["passed"]:
        cover = _cover_of(home, subject, approval)
        signature = bundle.write_bundle(to, home.history(subject.study), lineage, subject.roots, cover, key)
        result |= {"bundle": {"path": str(to), "sha256": file_digest(to)}, "signature": signature.to_json()}
    return result


def made_from(home: Home, source: str) -> Record:
    """`source` is a data file, a model's folder, a hub id, a revision or a fingerprint."""
    path = Path(source).expanduser().resolve()
    names = {source, str(path)}
    if path.is_file():
        names.add(file_digest(path))
    elif (path / "config.json").is_file():
        names.add(locate(ModelSpec(id=str(path))).fingerprint)
    return {"source": source, "dependents": dependents(home.ledger, names)}
