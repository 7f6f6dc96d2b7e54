"""The assets that write an evaluated edit in other formats."""

from typing import Any

import dagster as dg

from trimtab.assets.factory import WORKSHOP, placement, working
from trimtab.assets.graph import assets_of
from trimtab.audit.history import artifact_of
from trimtab.core.artifact import Artifact
from trimtab.export import Export
from trimtab.resources.results import choice_of, model_of, report_of
from trimtab.resources.workshop import Workshop
from trimtab.stages.report.writing import Report
from trimtab.stages.steering import exporting

EXPORT = "export"


def _export(workshop: Workshop, report: Report, wanted: Export) -> tuple[Artifact, Artifact]:
    bench, choice = workshop.bench, choice_of(workshop.home, report)
    model, sign = model_of(bench, report), 1 if report.content["about"]["goal"] == "increase" else -1
    bench.admit()
    licences = exporting.licences_of(wanted, model.source(bench))
    files = exporting.export_files(bench, model, report, choice, wanted, licences)
    proof = exporting.export(bench, model, choice, assets_of(bench.store, report)["select_split"], files, sign)
    history = workshop.home.history(report.facts["study"])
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
        required_resource_keys={WORKSHOP},
        **placement(gpu=True),
    )
    def write(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
        with working(f"{EXPORT}_{name}", context) as workshop:
            report, before = report_of(workshop.home, target or study), workshop.bench.meter.forward_tokens
            if not (target or report.edit):
                return dg.MaterializeResult(metadata={"skipped": "The study has no edit.", "forward_tokens": 0})
            files, proof = _export(workshop, report, wanted)
        result: dict[str, Any] = {"study": study, "verdict": report.facts["verdict"], **proof.facts}
        return dg.MaterializeResult(
            data_version=dg.DataVersion(proof.key),
            metadata={
                "files": dg.MetadataValue.path(files.folder),
                "result": result | {"artifact": files.reference.model_dump()},
                "forward_tokens": workshop.bench.meter.forward_tokens - before,
            },
        )

    return write
