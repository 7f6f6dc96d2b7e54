"""The assets that write an evaluated edit in other formats."""

from typing import Any

import dagster as dg

from trimtab.assets.factory import RESOURCE_KEY, placement, working
from trimtab.audit.history import artifact_of
from trimtab.core.artifact import Artifact
from trimtab.export import Export
from trimtab.kinds.steer import exporting
from trimtab.report.writing import Report
from trimtab.resources.edits import choice_of, edit_report, has_edit
from trimtab.resources.results import model_of
from trimtab.resources.run_resources import RunResources
from trimtab.stages.sets import SelectSplit

EXPORT = "export"


def _export(resources: RunResources, report: Report, wanted: Export) -> tuple[Artifact, Artifact]:
    ctx, choice = resources.ctx, choice_of(resources.home, report)
    model, sign = model_of(ctx, report), 1 if report.content["about"]["goal"] == "increase" else -1
    ctx.admit()
    licences = exporting.licences_of(wanted, model.source(ctx))
    files = exporting.export_files(ctx, model, report, choice, wanted, licences)
    proof = exporting.export(ctx, model, choice, report.asset(ctx.store, SelectSplit, "select_split"), files, sign)
    history = resources.home.history(report.result.study)
    sources = next(entry["sources"] for entry in history.results() if artifact_of(entry) == report.reference)
    history.add_result(proof, report.directions[:1], sources)
    return files, proof


def export_asset(study: str, export: Export | str, target: str | None = None) -> dg.AssetsDefinition:
    """The asset of one export, which is given as in a study file or by its label.

    It takes the study's latest report, unless a `target` names another. Without one, having no edit is no error.
    """
    wanted = Export.from_label(export) if isinstance(export, str) else export
    name = wanted.label

    @dg.asset(
        key=[study, f"{EXPORT}_{name}"],
        deps=[dg.AssetKey([study, "report"])],
        group_name=study,
        description=f"The edit as {wanted.format}, loaded in a fresh process and compared with what was evaluated.",
        required_resource_keys={RESOURCE_KEY},
        **placement(gpu=True),
    )
    def write(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
        with working(f"{EXPORT}_{name}", context) as resources:
            report, before = edit_report(resources.home, target or study), resources.ctx.progress.forward_tokens
            if not (target or has_edit(report)):
                return dg.MaterializeResult(metadata={"skipped": "The study has no edit.", "forward_tokens": 0})
            files, proof = _export(resources, report, wanted)
        result: dict[str, Any] = {"study": study, "verdict": report.result.outcome, **proof.facts}
        return dg.MaterializeResult(
            data_version=dg.DataVersion(proof.key),
            metadata={
                "files": dg.MetadataValue.path(files.folder),
                "result": result | {"artifact": files.reference.model_dump()},
                "forward_tokens": resources.ctx.progress.forward_tokens - before,
            },
        )

    return write
