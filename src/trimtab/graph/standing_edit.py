"""An edit from another study, which the model has while a retest evaluates it."""

from pathlib import Path

from pydantic import Field

from trimtab.core.artifact import Artifact
from trimtab.core.edit import EDIT_FILE, ORIGINAL, Edit
from trimtab.core.errors import BadInput, Damaged
from trimtab.core.result import Result
from trimtab.core.spec import Spec, Words
from trimtab.evaluate.stored_report import StoredReport
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

STANDING_EDIT = "standing_edit"


class EditOfResult(Spec):
    """The frozen edit of a study's result. `trimtab retest --edit` fills this in."""

    study: Words
    """The study that evaluated the edit."""
    report: str = Field(pattern=r"^[0-9a-f]{32}$")
    """Its result, by the name of the folder that its report lies in."""
    asset: Words
    """The asset of that result which holds the edit."""


class StandingEditResult(Result):
    study: str
    identity: str
    """The edit's hash."""


class StandingEdit(Artifact):
    result: StandingEditResult

    @property
    def edit(self) -> Edit:
        return Edit.load(self.folder / EDIT_FILE)


def edit_of(standing: StandingEdit | None) -> Edit:
    """The edit that a model has, which changes nothing if there is no standing edit."""
    return standing.edit if standing else ORIGINAL


@stage(StandingEdit, role="report")
def standing_edit(ctx: StageContext, folder: Path, holder: Artifact, study: str) -> StandingEditResult:
    """Copy the edit from the artifact that holds it, so that the lineage leads back to where it was chosen."""
    edit = Edit.load(holder.folder / EDIT_FILE)
    edit.save(folder / EDIT_FILE)
    return StandingEditResult(study=study, identity=edit.identity)


def read_standing_edit(ctx: StageContext, named: EditOfResult, model: Model) -> StandingEdit:
    """Find the edit that a retest names, and refuse it if it does not fit the model."""
    report = ctx.store.find(StoredReport, f"report/{named.report}")
    if report is None:
        raise Damaged(f"The report {named.report} of {named.study} is missing or damaged. Run that study again.")
    holder = report.asset(ctx.store, Artifact, named.asset) if named.asset in report.assets else None
    if holder is None or EDIT_FILE not in holder.files:
        raise BadInput(f"That result of {named.study} has no edit in an asset called {named.asset}.")
    if not report.asset(ctx.store, Model, "model").is_shaped_like(model):
        raise BadInput(f"The edit of {named.study} was made for a model of another depth or width than this one.")
    return standing_edit(ctx, holder, named.study)
