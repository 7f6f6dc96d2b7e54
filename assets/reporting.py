"""The report, and its run in MLflow."""

import shlex
from typing import Any

import dagster as dg

from trimtab import __version__
from trimtab.assets.choosing import chosen_uri
from trimtab.assets.data import data_summary
from trimtab.assets.evaluating import heldout_cases, rules_of
from trimtab.assets.fitting import sources_of
from trimtab.assets.graph import Run, step
from trimtab.assets.sources import files_digest
from trimtab.core.artifact import Artifact
from trimtab.methods.scorers.judge import Judge
from trimtab.stages.activations import Activations
from trimtab.stages.bench import Facts
from trimtab.stages.controls import Placebos
from trimtab.stages.directions import Directions
from trimtab.stages.exams import Outputs
from trimtab.stages.model import Model
from trimtab.stages.report import writing
from trimtab.stages.report.writing import Report
from trimtab.stages.robustness import Stability
from trimtab.stages.scoring import Scores
from trimtab.stages.selection import EDIT_FILE, Choice, Sweep
from trimtab.stages.sets import HeldoutSplit
from trimtab.stages.verdict import Verdict


def _about(run: Run, choice: Choice) -> Facts:
    study, steer, uri = run.study, run.study.steer, chosen_uri(run, choice)
    pages = {"Dagster": f"{run.workshop.home.dagster_ui}/asset-groups/{run.file.name}"}
    return {
        "name": run.file.name,
        "description": study.description,
        "model": study.model.id,
        "revision": run.bench.locate(study.model).revision,
        "data": data_summary(run.verified("contrast_set"), run.verified("prompt_set")),
        "direction": uri,
        "links": pages | ({"MLflow": run.workshop.registry.page_of(uri)} if uri else {}),
        **steer.model_dump(include={"edit", "goal", "scope"}),
        "extract": study.extract,
        "judged": steer.judge is not None or isinstance(steer.behaviour, Judge),
        "kl_limit": rules_of(study).kl_limit,
        "reply_tokens": steer.sizes.reply_tokens,
        "benchmark": study.evaluate.benchmark and study.evaluate.benchmark.name,
        "rewordings": study.evaluate.rewordings,
        "seed": study.seed,
        "trimtab": __version__,
        "command": shlex.join(["trimtab", "run", run.file.reference]),
        "file": run.file.settings,
        "path": str(run.file.path),
    }


@step()
def report(
    run: Run,
    model: Model,
    activations: Activations,
    directions: Directions,
    sweep: Sweep,
    choice: Choice,
    placebos: Placebos,
    stability: Stability,
    heldout_split: HeldoutSplit,
    heldout_outputs: Outputs,
    scores: Scores,
    verdict: Verdict,
    canary: Artifact,
) -> Report:
    """One HTML file with the verdict first, the same facts as JSON, and every reply as CSV."""
    assets = {name: run.verified(name) for name in run.upstream("report")[:-1]}
    looks = run.workshop.home.heldout_log.looks(heldout_cases(run.study, heldout_split))
    inputs = (model, activations, directions, sweep, choice, placebos, stability, heldout_outputs, scores, verdict)
    return writing.report(run.bench, *inputs, _about(run, choice), run.validations(), looks, assets)


def links(page: Report, run_address: str) -> dict[str, Any]:
    return {
        "report": dg.MetadataValue.path(page.page),
        "open_report": dg.MetadataValue.url(f"{run_address}/artifacts/report.html"),
        "mlflow": dg.MetadataValue.url(run_address),
    }


@report.publish
def log_evaluation(run: Run, report: Report, choice: Choice, verdict: Verdict) -> dict[str, Any]:
    history, steer = run.workshop.home.history(run.file.name), report.facts["steer"]
    history.add_result(report, [steer["direction"]] if choice.chosen else [], sources_of(run))
    history.set_latest(report, files_digest(run.file, run.data_names))
    page = writing.with_history(run.bench, report, history.nights(choice.chosen["edit"]) if choice.chosen else [])
    history.add_result(page, [], {})
    files = [*page.pages, *([choice.folder / EDIT_FILE] if choice.chosen else [])]
    values = steer | {"verdict": verdict.outcome, "data_fingerprint": report.facts["data"]["fingerprint"]}
    address = run.workshop.registry.log(run.file.name, "report", verdict.key, page, files, values)
    return {"verdict": verdict.outcome, **links(page, address), "result": page.result}
