"""Load a study's evaluated edit."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.errors import BadInput
from trimtab.export.native import Steering
from trimtab.kinds.circle.kind import CIRCLE
from trimtab.kinds.circle.turn import TURN, Turn
from trimtab.kinds.heal.kind import HEAL, HEALED_ADAPTER, HEALED_EDIT
from trimtab.kinds.steer.exporting import steering_of
from trimtab.kinds.steer.selection import Choice
from trimtab.report.writing import Report
from trimtab.resources.approvals import version_of
from trimtab.resources.home import Home
from trimtab.resources.results import model_of, report_of
from trimtab.stages.model import Model
from trimtab.stages.stage_context import StageContext
from trimtab.train.fit import Adapter, tuned_model


def edit_report(home: Home, target: str) -> Report:
    """A study's latest report, or the latest that evaluated an MLflow version as an edit."""
    try:
        return report_of(home, target, "steer")
    except BadInput:
        with suppress(BadInput):
            return report_of(home, target, CIRCLE.key)
        raise


def _has_a_turn(report: Report) -> bool:
    return CIRCLE.key in report.sections and TURN in report.assets


def section_of_the_edit(report: Report) -> str:
    """The key of the section that made the report's edit."""
    return CIRCLE.key if _has_a_turn(report) else "steer"


def has_edit(report: Report) -> bool:
    """Whether the report has a `steer` section in which an edit was chosen, or a circle with a turn."""
    return _has_a_turn(report) or ("steer" in report.sections and report.sections["steer"].watched is not None)


def asset_of_the_edit(report: Report) -> str:
    """The name of the asset that holds the report's frozen edit."""
    if _has_a_turn(report):
        return TURN
    return HEALED_EDIT if HEAL.key in report.sections else "choice"


def choice_of(home: Home, report: Report) -> Choice | Turn:
    """The report's frozen edit. A report that has none is refused."""
    if not has_edit(report):
        raise BadInput(f"{report.result.study} has no edit. Its verdict is {report.result.outcome}.")
    if _has_a_turn(report):
        return report.asset(home.store, Turn, TURN)
    return report.asset(home.store, Choice, asset_of_the_edit(report))


def model_to_edit(ctx: StageContext, report: Report) -> Model:
    """The model that the report's edit belongs on. In a study that heals its ablation, it has the healing adapter."""
    model = model_of(ctx, report)
    if HEAL.key not in report.sections:
        return model
    return tuned_model(ctx, model, report.asset(ctx.store, Adapter, HEALED_ADAPTER))


class EditedModel(NamedTuple):
    """A model as a result has changed it: by an edit, by an adapter, or by both."""

    report: Report
    version: str
    """The address of the result in MLflow."""
    model: Model
    edit: Edit


def edited_model(ctx: StageContext, home: Home, target: str) -> EditedModel:
    """What a target stands for. A study that has trained an adapter stands for that, as it does when it is promoted."""
    report = report_of(home, target)
    names_a_version = target.startswith("models:/")
    version = version_of(home, target) if names_a_version else next(iter(report.versions), target)
    trained = next((key for key, uri in report.adapters.items() if uri == version), None)
    if trained and HEAL.key not in report.sections:
        adapter = report.asset(ctx.store, Adapter, str(report.sections[trained].adapter_asset))
        return EditedModel(report, version, tuned_model(ctx, model_of(ctx, report), adapter), ORIGINAL)
    if not trained:
        report = edit_report(home, target)
        version = report.direction_of(section_of_the_edit(report)) or version
    edit = choice_of(home, report).edit
    return EditedModel(report, version, model_to_edit(ctx, report), edit)


def load(target: str | Path) -> Steering:
    """An evaluated edit, from `models:/STUDY@ALIAS`, `models:/STUDY/VERSION`, a study or an exported file."""
    path = Path(target).expanduser()
    if path.suffix == ".safetensors":
        if not path.is_file():
            raise BadInput(f"There is no file {path}.")
        return Steering.read(path)
    home = Home.from_environment()
    report = edit_report(home, str(target))
    return steering_of(report, choice_of(home, report), section_of_the_edit(report))
