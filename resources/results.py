"""Find the result that a user names, and what it holds."""

from pathlib import Path

import polars as pl

from trimtab.audit.history import artifact_of
from trimtab.core.artifact import Artifact
from trimtab.core.edit import Direction
from trimtab.core.errors import BadInput, Damaged
from trimtab.core.files import Record
from trimtab.core.store import Store
from trimtab.export.native import Steering
from trimtab.kinds.monitor.fit import Monitor
from trimtab.kinds.monitor.scanning import Scanner
from trimtab.kinds.steer.exporting import steering_of
from trimtab.kinds.steer.selection import Choice
from trimtab.model.spec import ModelSpec
from trimtab.report.writing import LEADS, SECTIONS, Report
from trimtab.resources.approvals import version_of
from trimtab.resources.home import Home
from trimtab.resources.naming import Names, read_study
from trimtab.resources.registry import APPROVED, parts_of
from trimtab.stages.directions import Directions
from trimtab.stages.model import Model, checkpoint
from trimtab.stages.plan import Scoring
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


def report_of(home: Home, target: str, section: str | None = "steer") -> Report:
    """A study's latest report, or the latest that evaluated an MLflow version in a section, or with None in any."""
    if target.startswith("models:/"):
        uri, entries = entries_of_version(home, target)
        reports = (home.store.open(Report, one) for one in map(artifact_of, entries) if one.stage == "report")
        found = [
            one
            for one in reports
            if uri in ([one.facts.get(section, {}).get("direction")] if section else one.directions)
        ]
    else:
        latest = home.history(home.name_of(target)).latest
        found = [home.store.open(Report, artifact_of(latest))] if latest else []
    if not found:
        raise BadInput(
            f"{target} has not been evaluated{' as an edit' * bool(section)}. Run a study that chooses it first."
        )
    return found[0]


def choice_of(home: Home, report: Report) -> Choice:
    if not report.edit:
        raise BadInput(f"{report.facts['study']} has no edit. Its verdict is {report.facts['verdict']}.")
    return report.asset(home.store, Choice, "choice")


def _model_location(store: Store, report: Report) -> str:
    """A hub id or a folder. If the report's folder is gone, the study's file says where its model is now."""
    about = report.content["about"]
    location = Path(about["model"])
    if location.is_absolute() and not location.is_dir() and (holder := Names(store).holder(about["name"])):
        return read_study(about["name"], holder).study.model.id
    return about["model"]


def model_of(ctx: StageContext, report: Report) -> Model:
    """The very model that a report was made with."""
    model = report.asset(ctx.store, Model, "model")
    spec = ModelSpec(
        id=_model_location(ctx.store, report),
        revision=report.content["about"]["revision"],
        trust_remote_code=model.facts["trust_remote_code"],
    )
    if ctx.locate(spec).fingerprint != model.fingerprint:
        raise BadInput(f"The files of {spec.id} are not those that the study was evaluated on. Run the study again.")
    return model


def directions_of(home: Home, report: Report, target: str) -> tuple[Direction, list[Direction]]:
    """The direction that a target stands for, and those that it was chosen from."""
    wanted = version_of(home, target) if target.startswith("models:/") else next(iter(report.directions), None)
    parts = report.content["parts"]
    for section in (name for name in SECTIONS if wanted and report.facts.get(name, {}).get("direction") == wanted):
        if section == "steer":
            return choice_of(home, report).direction, list(
                report.asset(home.store, Directions, "directions").by_name.values()
            )
        held = report.asset(home.store, Directions, LEADS.get(section, "probes")).by_name
        name = parts["probes"]["chosen"]["direction"] if section == "probe" else parts[SECTIONS[section]]["lead"]
        return held[name], list(held.values())
    raise BadInput(f"{report.facts['study']} has no direction. Its verdict is {report.facts['verdict']}.")


def scanner_of(ctx: StageContext, report: Report, fine_tune: str | None = None, *, judge: bool = False) -> Scanner:
    if "monitor" not in report.facts:
        raise BadInput(f"{report.facts['study']} has no monitor. Give it a `monitor` section, and run it.")
    study = Names(ctx.store).as_evaluated(report).study
    base = report.asset(ctx.store, Model, "model")
    model = checkpoint(ctx, base, study.model, fine_tune) if fine_tune else model_of(ctx, report)
    if judge and not (study.monitor and study.monitor.cascade):
        raise BadInput(f"{report.facts['study']} has no judge. Give it `monitor.cascade`, and run it.")
    scoring = Scoring.of(ctx, study.monitor.cascade) if judge and study.monitor and study.monitor.cascade else None
    return Scanner(ctx, model, report.asset(ctx.store, Monitor, "monitor"), scoring)


def load(target: str | Path) -> Steering:
    """An evaluated edit, from `models:/STUDY@ALIAS`, `models:/STUDY/VERSION`, a study or an exported file."""
    if (path := Path(target).expanduser()).suffix == ".safetensors":
        if not path.is_file():
            raise BadInput(f"There is no file {path}.")
        return Steering.read(path)
    report = report_of(home := Home.from_environment(), str(target))
    return steering_of(report, choice_of(home, report))


def load_direction(target: str | Path) -> Direction:
    """The direction of a study's latest result, or of an MLflow version that was evaluated."""
    home = Home.from_environment()
    return directions_of(home, report_of(home, str(target), None), str(target))[0]


def load_monitor(target: str | Path, model: str | None = None, *, judge: bool = False) -> Scanner:
    """A study's frozen monitor, on its own model or on a fine-tune of it. With `judge`, its cascade decides too."""
    home = Home.from_environment()
    return scanner_of(StageContext(home.store), report_of(home, str(target), None), model, judge=judge)


def scores(target: str | Path) -> pl.DataFrame:
    """A result's scores, with the columns section, set, example, group, arm, metric, position and value."""
    report, tables = report_of(home := Home.from_environment(), str(target), None), []
    for section in report.content["sections"]:
        if (
            SCORES_FILE
            in (
                asset := report.asset(home.store, Artifact, "scores" if section == "steer" else SECTIONS[section])
            ).files
        ):
            tables.append(
                pl.read_parquet(asset.folder / SCORES_FILE, glob=False).select(
                    pl.lit(section).alias("section"), pl.all()
                )
            )
    if not tables:
        raise BadInput(
            f"The result of {report.facts['study']} holds no scores by example. Its figures are in report.json."
        )
    return pl.concat(tables)
