"""Find the evaluated edit that a user names."""

from pathlib import Path

from trimtab.audit.history import artifact_of
from trimtab.core.artifact import Reference
from trimtab.core.errors import BadInput, Damaged
from trimtab.core.files import Record
from trimtab.engine.spec import ModelSpec
from trimtab.export.native import Steering
from trimtab.resources.home import Home
from trimtab.resources.registry import APPROVED, Registry, parts_of
from trimtab.stages.bench import Bench
from trimtab.stages.exporting import steering_of
from trimtab.stages.model import Model
from trimtab.stages.report.writing import Report
from trimtab.stages.selection import Choice


def entries_of_version(home: Home, target: str) -> tuple[str, list[Record]]:
    """An MLflow URI with its version's number, and the ledger's results that hold it, the newest first."""
    uri = Registry(home).resolved(target)
    history = home.history(parts_of(uri)[0])
    entries = [entry for entry in reversed(history.results()) if uri in entry["directions"]]
    if target.endswith(f"@{APPROVED}"):
        if not (history.approved and history.approved["direction"] == uri):
            raise Damaged(f"{uri} has the alias {APPROVED}, but it is not what `trimtab promote` last approved.")
        entries = [history.approved]
    if not entries:
        raise Damaged(f"The ledger does not say where {uri} came from.")
    latest = (history.latest or {}).get("artifact")
    return uri, sorted(entries, key=lambda entry: entry["artifact"] != latest)


def report_of(home: Home, target: str) -> Report:
    """A study's latest report, or the latest that evaluated an MLflow version."""
    if target.startswith("models:/"):
        uri, entries = entries_of_version(home, target)
        reports = (home.store.open(Report, one) for one in map(artifact_of, entries) if one.stage == "report")
        found = [report for report in reports if report.facts.get("steer", {}).get("direction") == uri]
    else:
        found = (
            [home.store.open(Report, artifact_of(latest))]
            if (latest := home.history(home.name_of(target)).latest)
            else []
        )
    if not found:
        raise BadInput(f"{target} has not been evaluated as an edit. Run a study that chooses it first.")
    return found[0]


def choice_of(home: Home, report: Report) -> Choice:
    if not report.edit:
        raise BadInput(f"{report.facts['study']} has no edit. Its verdict is {report.facts['verdict']}.")
    return home.store.open(Choice, Reference(**report.record["inputs"]["assets.choice"]))


def model_of(bench: Bench, report: Report) -> Model:
    """The very model that a report's edit was evaluated on."""
    model, about = (
        bench.store.open(Model, Reference(**report.record["inputs"]["assets.model"])),
        report.content["about"],
    )
    spec = ModelSpec(id=about["model"], revision=about["revision"], trust_remote_code=model.facts["trust_remote_code"])
    if bench.locate(spec).fingerprint != model.facts["fingerprint"]:
        raise BadInput(f"The files of {spec.id} are not those that the edit was evaluated on. Run the study again.")
    return model


def load(target: str | Path) -> Steering:
    """An evaluated edit, from `models:/STUDY@ALIAS`, `models:/STUDY/VERSION`, a study or an exported file."""
    if (path := Path(target).expanduser()).suffix == ".safetensors":
        if not path.is_file():
            raise BadInput(f"There is no file {path}.")
        return Steering.read(path)
    report = report_of(home := Home.from_environment(), str(target))
    return steering_of(report, choice_of(home, report))
