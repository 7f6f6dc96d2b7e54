"""The report, and its run in MLflow."""

import shlex
from pathlib import Path
from typing import Any, NamedTuple

import dagster as dg

from trimtab import __version__
from trimtab.assets.choosing import chosen_uri
from trimtab.assets.data import data_summary
from trimtab.assets.evaluating import heldout_prompts, rules_of
from trimtab.assets.fitting import registered, sources_of
from trimtab.assets.graph import Run, step
from trimtab.assets.persona import settled
from trimtab.core.artifact import Artifact
from trimtab.core.hashing import digest
from trimtab.kinds.steer.robustness import Stability
from trimtab.kinds.steer.selection import EDIT_FILE, Choice
from trimtab.kinds.steer.verdict import Verdict
from trimtab.methods.scorers.judge import Judge
from trimtab.report import writing
from trimtab.report.writing import LEADS, SECTIONS, Report
from trimtab.resources.pages import up_to_date
from trimtab.resources.run_resources import RunResources
from trimtab.stages.sets import HeldoutSplit, subjects
from trimtab.stages.stage_context import Facts
from trimtab.study.schema import Study
from trimtab.study.sources import files_digest


def _about_steering(study: Study) -> Facts:
    steer = study.steering
    return {
        **steer.model_dump(include={"edit", "goal", "scope"}),
        "judged": steer.judge is not None or isinstance(steer.behaviour, Judge),
        "kl_limit": rules_of(study).kl_limit,
        "reply_tokens": steer.sizes.reply_tokens,
        "benchmark": study.evaluate.benchmark and study.evaluate.benchmark.name,
        "rewordings": study.evaluate.rewordings,
    }


def _about(run: Run) -> Facts:
    study, uris = run.study, {}
    if study.steer:
        uris["steer"] = chosen_uri(run, run.verified("choice"))
    if probes := run.verified("probes"):
        uris["probe"] = registered(run, "probes", probes).get(probes.chosen["direction"])
    for section, asset in LEADS.items():
        if found := run.verified(asset):
            uris[section] = registered(run, asset, found).get(run.verified(SECTIONS[section]).facts.get("lead"))
    pages = {"Dagster": f"{run.resources.home.dagster_ui}/asset-groups/{run.file.name}"}
    first = next(filter(None, uris.values()), None)
    return (_about_steering(settled(run)) if study.steer else {}) | {
        "name": run.file.name,
        "description": study.description,
        "model": study.model.id,
        "revision": run.ctx.locate(study.model).revision,
        "data": data_summary(run.verified("contrast_set"), run.verified("prompt_set")),
        "directions": uris,
        "links": pages | ({"MLflow": run.resources.registry.page_of(first)} if first else {}),
        "seed": study.seed,
        "trimtab": __version__,
        "command": shlex.join(["trimtab", "run", run.file.reference]),
        "file": run.file.settings,
        "path": str(run.file.path),
    }


@step()
def report(
    run: Run,
    heldout_split: HeldoutSplit,
    verdict: Verdict | None,
    stability: Stability | None,
    canary: Artifact | None,
    leftover: Artifact | None,
    choice_readout: Artifact | None,
    probe_verdict: Artifact | None,
    probe_readout: Artifact | None,
    probe_transfer: Artifact | None,
    ccs: Artifact | None,
    structure_scores: Artifact | None,
    erase_verdict: Artifact | None,
    lens_verdict: Artifact | None,
    monitor_verdict: Artifact | None,
    monitor_canary: Artifact | None,
    screening: Artifact | None,
    feature_verdict: Artifact | None,
    neuron_verdict: Artifact | None,
    neuron_set_verdict: Artifact | None,
    injection_verdict: Artifact | None,
) -> Report:
    """One HTML file with the verdict first, the same facts as JSON, and every reply as CSV."""
    assets = {name: run.verified(name) for name in run.upstream("report")[:-1]}
    texts = heldout_prompts(run.study, heldout_split) if verdict else []
    texts += subjects(assets["ordinary_heldout"].rows) if monitor_verdict else ()
    looks = run.resources.home.heldout_log.looks(
        [*texts, *(subjects(heldout_split.rows) if {*run.study.sections} - {"steer", "lens"} else ())]
    )
    return writing.report(run.ctx, _about(run), run.validations(), looks, assets, run.consulted())


class Published(NamedTuple):
    """Where people find a report."""

    page: Path
    mlflow_run: str

    @property
    def address(self) -> str:
        return f"{self.mlflow_run}/artifacts/{self.page.name}"

    @property
    def links(self) -> dict[str, Any]:
        return {
            "report": dg.MetadataValue.path(self.page),
            "open_report": dg.MetadataValue.url(self.address),
            "mlflow": dg.MetadataValue.url(self.mlflow_run),
        }


def publish(resources: RunResources, report: Report) -> Published:
    """Bring a report's copies up to date with its nights: the one on disk, and the one in its MLflow run."""
    pages, result, inputs = up_to_date(resources.home, report), report.facts, report.record["inputs"]
    files = [pages.folder / path.name for path in report.pages]
    if report.edit:
        files.append(report.asset(resources.home.store, Choice, "choice").folder / EDIT_FILE)
    values = result.get("steer", {}) | {name: result[name] for name in SECTIONS if name in result and name != "steer"}
    values |= {"verdict": result["verdict"], "data_fingerprint": result["data"]["fingerprint"]}
    if night := report.watched and resources.home.history(result["study"]).latest_night(report.watched):
        values["latest_night"] = "passed" if night["passed"] else "failed"
    verdicts = [inputs[f"assets.{name}"]["content"] for name in SECTIONS.values() if f"assets.{name}" in inputs]
    evaluation = digest(verdicts)[:32]
    address = resources.registry.log(result["study"], "report", evaluation, page=report.key, files=files, values=values)
    return Published(pages.page, address)


@report.publish
def log_evaluation(run: Run, report: Report) -> dict[str, Any]:
    history = run.resources.home.history(run.file.name)
    history.add_result(report, report.directions, sources_of(run))
    history.set_latest(report, files_digest(run.file, run.data_names))
    published = publish(run.resources, report)
    result = report.facts | {"report": str(published.page)}
    return {"verdict": result["verdict"], **published.links, "result": result}
