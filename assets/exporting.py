"""The assets that write an evaluated edit in other formats."""

import dagster as dg

from trimtab.assets.factory import RESOURCE_KEY, placement, working
from trimtab.audit.history import artifact_of
from trimtab.core.artifact import Artifact
from trimtab.export import Export
from trimtab.kinds.steer.exporting import CheckedExport, ExportedFiles, checked_export, export_files, licences_of
from trimtab.report.writing import Report
from trimtab.resources.edits import choice_of, edit_report, has_edit, model_to_edit, section_of_the_edit
from trimtab.resources.home import Home
from trimtab.resources.run_resources import RunResources
from trimtab.stages.sets import SelectSplit

EXPORT = "export"

_SIGN_OF_GOAL = {"increase": 1, "decrease": -1}
"""An edit that turns a circle has no goal."""


def record_export(home: Home, report: Report, export: Artifact, directions: list[str]) -> None:
    """Enter an export in the ledger with its report's sources, so that `trimtab audit --dependents` finds it."""
    history = home.history(report.result.study)
    entry = next(entry for entry in history.results() if artifact_of(entry) == report.reference)
    history.add_result(export, directions, entry["sources"])


def _export(
    resources: RunResources, report: Report, wanted: Export
) -> tuple[Artifact[ExportedFiles], Artifact[CheckedExport]]:
    ctx = resources.ctx
    choice = choice_of(resources.home, report)
    model = model_to_edit(ctx, report)
    ctx.admit()
    licences = licences_of(wanted, model.source(ctx))
    files = export_files(ctx, model, report, choice, wanted, licences, section_of_the_edit(report))
    select = report.asset(ctx.store, SelectSplit, "select_split")
    sign = _SIGN_OF_GOAL.get(report.content["about"].get("goal"))
    checked = checked_export(ctx, model, choice, select, files, sign)
    record_export(resources.home, report, checked, report.directions[:1])
    return files, checked


def export_asset(study: str, export: Export | str, target: str | None = None) -> dg.AssetsDefinition:
    """The asset of one export, which is given as in a study file or by its label.

    The asset exports the edit of `target`, and fails if that has none. With no target, it exports the edit of the
    study's latest report, and does nothing if that has none.
    """
    wanted = Export.from_label(export) if isinstance(export, str) else export
    name = f"{EXPORT}_{wanted.label}"

    @dg.asset(
        key=[study, name],
        deps=[dg.AssetKey([study, "report"])],
        group_name=study,
        description=f"The edit as {wanted.format}, loaded in a fresh process and compared with what was evaluated.",
        required_resource_keys={RESOURCE_KEY},
        **placement(gpu=True),
    )
    def write(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
        with working(name, context) as resources:
            resources.begin_step(f"Exporting the edit as {wanted.label}, and testing the exported files")
            report = edit_report(resources.home, target or study)
            if not (target or has_edit(report)):
                return dg.MaterializeResult(metadata={"skipped": "The study has no edit.", "forward_tokens": 0})
            tokens_before = resources.ctx.progress.forward_tokens
            files, checked = _export(resources, report, wanted)
        result = {
            "study": study,
            "verdict": report.result.outcome,
            "rules": report.rules,
            **checked.result.to_json(),
            "artifact": files.reference.model_dump(),
        }
        return dg.MaterializeResult(
            data_version=dg.DataVersion(checked.key),
            metadata={
                "files": dg.MetadataValue.path(files.folder),
                "result": result,
                "forward_tokens": resources.ctx.progress.forward_tokens - tokens_before,
            },
        )

    return write
