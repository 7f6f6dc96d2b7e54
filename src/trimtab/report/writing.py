"""Gather a study's facts, and write them out."""

import base64
import hashlib
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl
import yaml

from trimtab.core.artifact import FACTS, Artifact, Reference
from trimtab.core.files import read_record, write_record, write_whole
from trimtab.core.store import A, Store
from trimtab.display import figures
from trimtab.display.spreadsheet import write_csv
from trimtab.kinds.steer.robustness import DOSE
from trimtab.kinds.steer.selection import Choice, Sweep
from trimtab.stages.stage_context import Facts, StageContext, stage
from trimtab.stats.scores import EDIT_ARM, ORIGINAL_ARM
from trimtab.stats.verdict import weakest_outcome
from trimtab.study.loading import StudyFile, study_file

SECTIONS = {
    "steer": "verdict",
    "monitor": "monitor_verdict",
    "probe": "probe_verdict",
    "erase": "erase_verdict",
    "lens": "lens_verdict",
    "features": "feature_verdict",
    "neurons": "neuron_verdict",
    "neuron_set": "neuron_set_verdict",
    "injection": "injection_verdict",
}
"""The asset that holds each section's verdict."""
LEADS = {"monitor": "monitor", "features": "features", "neurons": "neuron_sweep", "neuron_set": "neuron_set"}
"""By section, the asset that holds the direction which its verdict names as its `lead`."""
_PARTS = (
    *(name for name in SECTIONS.values() if name != "verdict"),
    *("choice_readout", "probes", "probe_readout", "probe_transfer", "ccs", "structure_scores", "leftover", "monitor"),
    *("persona_kit", "persona_contrast", "screening", "features", "neuron_sweep", "neuron_set", "injection_choice"),
)
"""The assets whose facts the templates get. The files that those name as `attachments` go beside the report."""
_MOST_REPLIES_SHOWN = 2000

PAGE, _CONTENT = "report.html", "report.json"


class Report(Artifact):
    @property
    def page(self) -> Path:
        return self.folder / PAGE

    @property
    def pages(self) -> list[Path]:
        return [self.folder / name for name in self.files if name != FACTS]

    @cached_property
    def content(self) -> Facts:
        return read_record(self.folder / _CONTENT)

    @property
    def directions(self) -> list[str]:
        """The MLflow URI of each section's direction, the edit's first."""
        return [uri for section in SECTIONS if (uri := self.facts.get(section, {}).get("direction"))]

    @property
    def edit(self) -> str | None:
        """The frozen edit's hash."""
        return (self.content.get("choice", {}).get("chosen") or {}).get("edit")

    @property
    def watched(self) -> str | None:
        """The hash of what nights evaluate again: the edit, or with none the monitor."""
        return self.edit or self.record["inputs"].get("assets.monitor", {}).get("content")

    @property
    def study_file(self) -> StudyFile:
        """As it was when the report was made, with its model's revision pinned."""
        return self.study_file_at(Path(self.content["about"]["path"]))

    def study_file_at(self, path: Path) -> StudyFile:
        """The same, with its relative paths starting from another place."""
        about = self.content["about"]
        file = study_file(path, yaml.safe_load(about["file"]), stored=True)
        pinned = file.study.model.model_copy(update={"revision": about["revision"]})
        return replace(file, name=about["name"], study=file.study.model_copy(update={"model": pinned}))

    def asset(self, store: Store, kind: type[A], name: str) -> A:
        return store.open(kind, Reference(**self.record["inputs"][f"assets.{name}"]))

    @property
    def result(self) -> Facts:
        """What `trimtab run --json` prints, less what belongs to one call."""
        return {**self.facts, "report": str(self.page)}


def _side_by_side(replies: pl.DataFrame) -> list[Facts]:
    before, after = (replies.filter(pl.col("arm") == arm, pl.col("set") != DOSE) for arm in (ORIGINAL_ARM, EDIT_ARM))
    after = after.select("set", "example", "reply", "flaw", "score")
    return before.drop("arm").join(after, on=["set", "example"], suffix="_after", maintain_order="left").to_dicts()


def _unmeasured(evidence: Facts, study: Facts) -> Iterator[Facts]:
    damage, sets = evidence["damage"], [measure["set"].partition(".")[0] for measure in evidence["measures"]]
    for measured, what, key in (
        (study["judged"], "The behaviour, as a language-model judge reads it", "steer.judge"),
        (evidence["agreement"], "Whether the scorer agrees with labelled replies", "evaluate.labelled_replies"),
        (any(arm["kind"] == "ask" for arm in evidence["arms"]), "Whether simply asking does as well", "steer.ask"),
        (damage["benchmark"], "Accuracy on a benchmark", "evaluate.benchmark"),
        ("regression" in sets, "Side effects on other behaviours, such as refusal", "evaluate.regressions"),
        ("prose" in damage["perplexity"], "Perplexity on ordinary text", "evaluate.prose"),
        ("on_topic" in damage["perplexity"], "Perplexity on text about the topic", "evaluate.on_topic"),
        ("transfer" in sets, "Transfer to other sets of prompts", "evaluate.transfer"),
        ("reworded" in sets, "Transfer to reworded prompts", "evaluate.rewordings"),
        (evidence["triples"], "Whether the edit moves the behaviour or only its topic", "evaluate.triples"),
    ):
        if not measured:
            yield {"what": what, "key": key}


def _headline(evidence: Facts, chosen: Facts | None) -> Facts:
    effect, chosen = evidence.get("effect") or {}, chosen or {}
    return {
        "layer": chosen.get("layer"),
        "strength": chosen.get("signed_strength"),
        "baseline": effect.get("before"),
        "edited": effect.get("after"),
        "effect": effect.get("change"),
        "kl": evidence.get("damage", {}).get("kl"),
        "placebo_p": evidence.get("placebo_p"),
    }


def render(template: str, content: Facts) -> str:
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    from trimtab.kinds.monitor import charts as lever_charts
    from trimtab.kinds.probe import charts as probe_charts
    from trimtab.kinds.steer import charts

    environment = Environment(
        loader=FileSystemLoader(
            [Path(__file__).parent / "templates", *(Path(__file__).parents[1] / "kinds").iterdir()]
        ),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "charts": charts,
        "probe_charts": probe_charts,
        "lever_charts": lever_charts,
        "verdict_of": SECTIONS,
        "rate": figures.rate,
        "metrics": figures.METRICS,
        "number": figures.number,
        "level": figures.level,
        "interval": figures.interval,
    }
    # The page's policy lets this one script run, and no other.
    script = environment.get_template("report.js").render()
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = environment.get_template(template)
    return page.render(content, script=script, script_hash=script_hash, most_replies=_MOST_REPLIES_SHOWN)


def write_pages(folder: Path, content: Facts) -> list[str]:
    """Write the report as HTML and as JSON, and give the two files' names."""
    write_whole(folder / PAGE, render(PAGE, content).encode())
    write_record(folder / _CONTENT, content)
    return [PAGE, _CONTENT]


@stage(Artifact, version=1, cache=True)
def trade_off_chart(ctx: StageContext, folder: Path, sweep: Sweep, choice: Choice) -> Facts:
    from trimtab.kinds.steer import charts

    return {"uri": charts.trade_off(sweep.facts, choice.facts)}


def _steering(ctx: StageContext, assets: Mapping[str, Any], study: Facts) -> Facts:
    choice, directions, evidence = assets["choice"], assets["directions"], assets["verdict"].facts
    trade_off_chart(ctx, assets["sweep"], choice)  # Dagster shows it, so audits cover it.
    stability = assets["stability"].facts if "stability" in assets else {"cosine": None}
    return {
        "evidence": evidence,
        "not_measured": list(_unmeasured(evidence, study)) if choice.chosen else [],
        "heldout": assets["heldout_outputs"].facts,
        "direction": choice.chosen and choice.facts["directions"][0] | stability,
        "dropped_directions": directions.facts["dropped"],
        "head_accuracy": directions.facts.get("head_accuracy"),
        "gate": assets["gate"].facts["chosen"] if "gate" in assets else None,
        "sweep": {name: value for name, value in assets["sweep"].facts.items() if name != "directions"},
        "choice": choice.facts,
        "placebo_search": assets["placebos"].facts["search"],
        "replies": _side_by_side(assets["scores"].replies),
    }


@stage(Report, version=3)
def report(
    ctx: StageContext,
    folder: Path,
    study: Facts,
    checks: dict[str, Artifact],
    looks: Sequence[Facts],
    assets: dict[str, Any],
    consulted: list[Artifact],
) -> Facts:
    """`study` is what the report says about the study itself: its name, settings, data and command.

    `checks` are by `asset.check`. `assets` are all that it is made from, by name.
    """
    verdicts = {section: assets[name].facts for section, name in SECTIONS.items() if name in assets}
    result = {
        "study": study["name"],
        "verdict": weakest_outcome([facts["verdict"] for facts in verdicts.values()]),
        "data": study["data"],
    }
    for section, facts in verdicts.items():
        own = _headline(facts, assets["choice"].chosen) if section == "steer" else facts["headline"]
        result[section] = own | ({"direction": study["directions"][section]} if section in study["directions"] else {})
    content = {
        **result,
        "about": study,
        "sections": {section: {key: facts[key] for key in ("verdict", "gates")} for section, facts in verdicts.items()},
        "parts": {name: assets[name].facts for name in _PARTS if name in assets},
        "heldout_log": looks,
        "checks": [
            {"asset": name.partition(".")[0], **finding}
            for name, validation in checks.items()
            for finding in validation.facts["findings"]
        ],
        "nights": [],
        "model": assets["model"].facts,
        "activations": assets["activations"].facts if "activations" in assets else None,
    }
    if "steer" in verdicts:
        content |= _steering(ctx, assets, study)
        write_csv(folder / "replies.csv", assets["scores"].replies.columns, assets["scores"].replies.iter_rows())
    for part, facts in content["parts"].items():
        for file in facts.get("attachments", ()):
            shutil.copyfile(assets[part].folder / file, folder / file)
    write_pages(folder, content)
    return result
