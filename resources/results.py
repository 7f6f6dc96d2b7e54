"""Find the result that a user names, and what it holds."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import polars as pl

from trimtab.audit.changes import as_run_for
from trimtab.audit.history import artifact_of
from trimtab.core.artifact import Artifact
from trimtab.core.edit import Direction
from trimtab.core.errors import BadInput, Damaged, Problem
from trimtab.core.files import Record
from trimtab.core.store import Store
from trimtab.model.spec import ModelLocation, ModelSpec
from trimtab.report.writing import Report
from trimtab.resources.approvals import version_of
from trimtab.resources.home import Home
from trimtab.resources.naming import Names
from trimtab.resources.registry import APPROVED, ModelRegistry, parts_of
from trimtab.stages.directions import Directions
from trimtab.stages.model import Model
from trimtab.stages.stage_context import StageContext
from trimtab.stats.scores import SCORES_FILE


def entries_of_version(home: Home, target: str) -> tuple[str, list[Record]]:
    """An MLflow URI with its version's number, and the ledger's results that hold it, the newest first."""
    uri = version_of(home, target)
    history = home.history(parts_of(uri)[0])
    entries = [entry for entry in reversed(history.results()) if uri in entry["directions"]]
    if target.endswith(f"@{APPROVED}"):
        entries = history.promotions()[-1:]
    if not entries:
        raise Damaged(f"The ledger does not say where {uri} came from.")
    latest = (history.latest or {}).get("artifact")
    return uri, sorted(entries, key=lambda entry: entry["artifact"] != latest)


def _is_an_adapter(home: Home, target: str) -> bool:
    return "files" in ModelRegistry(home).tags_of(version_of(home, target))


def refuse_an_adapter(home: Home, target: str) -> None:
    """A version that is an adapter does not stand for the edit or monitor that its study has on the base model."""
    if target.startswith("models:/") and _is_an_adapter(home, target):
        raise BadInput(f"{target} is a trained adapter. `trimtab.find_adapter` gives its folder, which peft loads.")


def report_of(home: Home, target: str, section: str | None = None) -> Report:
    """A study's latest report, or the latest that evaluated an MLflow version, in one `section` or else in any."""
    if target.startswith("models:/"):
        uri, entries = entries_of_version(home, target)
        reports = (home.store.open(Report, one) for one in map(artifact_of, entries) if one.stage == "report")
        found = (one for one in reports if uri in ([one.direction_of(section)] if section else one.versions))
        report = next(found, None)
        if report is None and section:
            refuse_an_adapter(home, target)
    else:
        latest = home.history(home.name_of(target)).latest
        report = home.store.open(Report, artifact_of(latest)) if latest else None
    if report is None:
        where = f" in a `{section}` section" if section else ""
        raise BadInput(f"{target} has not been evaluated{where}. Run a study that chooses it first.")
    return report


def retests_of(home: Home, original: Report, *, only_latest: bool = True) -> Iterator[Report]:
    """The latest result of each study that retests this one, and unless `only_latest`, the results before it."""
    for study in home.studies():
        history = home.history(study)
        entries = [history.latest, *([] if only_latest else reversed(history.results()))]
        for reference in (artifact_of(entry) for entry in entries if entry):
            with suppress(Problem):  # A result may be damaged.
                if reference.stage != "report":
                    continue
                report = home.store.open(Report, reference)
                if report.is_a_retest and home.names.original_of(report).baseline == original.baseline:
                    yield report


def _model_location(store: Store, report: Report) -> Record:
    """The keys that find a report's model. If a folder is gone, the study's file says where the model is now."""
    about = report.content["about"]
    location = {"id": about["model"], "adapter": None, "revision": about["revision"]}
    if "adapter" in about:  # The study may name the adapter alone, with a revision of its own.
        location = dict(report.study_file.study.model.part(ModelLocation))
    paths = [Path(name) for name in (about["model"], about.get("adapter")) if name]
    has_moved = any(path.is_absolute() and not path.is_dir() for path in paths)
    if has_moved and (holder := Names(store).holder(about["name"])):
        today = as_run_for(report, Names(store).read(about["name"], holder)).study.model
        return location | {"id": today.id, "adapter": today.adapter}
    return location


def model_of(ctx: StageContext, report: Report) -> Model:
    """The very model that a report was made with."""
    model = report.asset(ctx.store, Model, "model")
    spec = ModelSpec(**_model_location(ctx.store, report), trust_remote_code=model.settings.trust_remote_code)
    source = ctx.locate(spec)
    if source.fingerprint != model.fingerprint:
        raise BadInput(
            f"The files of {source.name} are not those that the study was evaluated on. Run the study again."
        )
    return model


def directions_of(home: Home, report: Report, target: str) -> tuple[Direction, list[Direction]]:
    """The direction that a target stands for, and those that it was chosen from."""
    wanted = version_of(home, target) if target.startswith("models:/") else next(iter(report.directions), None)
    for key, section in report.sections.items():
        if section.direction and report.direction_of(key) == wanted:
            place = section.direction
            chosen = report.asset(home.store, Directions, place.asset).by_name[place.name]
            return chosen, list(report.asset(home.store, Directions, place.among).by_name.values())
    raise BadInput(f"{report.result.study} has no direction. Its verdict is {report.result.outcome}.")


def load_direction(target: str | Path) -> Direction:
    """The direction of a study's latest result, or of an MLflow version that was evaluated."""
    home = Home.from_environment()
    return directions_of(home, report_of(home, str(target)), str(target))[0]


def find_adapter(target: str | Path) -> Path:
    """The verified folder of the adapter that a study has trained, or that an MLflow version holds."""
    home = Home.from_environment()
    report = report_of(home, str(target))
    if str(target).startswith("models:/") and not _is_an_adapter(home, str(target)):
        raise BadInput(f"{target} is a direction, and not an adapter.")
    for section in report.sections.values():
        if section.adapter_asset:
            return report.asset(home.store, Artifact, section.adapter_asset).folder
    raise BadInput(f"{report.result.study} has no adapter. Its verdict is {report.result.outcome}.")


def scores(target: str | Path) -> pl.DataFrame:
    """A result's scores, with the columns section, set, example, group, arm, metric, position and value."""
    home = Home.from_environment()
    report = report_of(home, str(target))
    tables = []
    for key, section in report.sections.items():
        artifact = report.asset(home.store, Artifact, section.scores_asset)
        if SCORES_FILE in artifact.files:
            table = pl.read_parquet(artifact.folder / SCORES_FILE, glob=False)
            tables.append(table.select(pl.lit(key).alias("section"), pl.all()))
    if not tables:
        raise BadInput(
            f"The result of {report.result.study} holds no scores by example. Its figures are in report.json."
        )
    return pl.concat(tables)
