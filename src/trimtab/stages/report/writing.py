"""Gather a study's facts, and write them out."""

import base64
import csv
import hashlib
import shutil
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from trimtab.core.artifact import FACTS, Artifact
from trimtab.core.files import read_record, write_record
from trimtab.core.hashing import Hashed
from trimtab.stages import figures
from trimtab.stages.activations import Activations
from trimtab.stages.bench import Bench, Facts, stage
from trimtab.stages.controls import Placebos
from trimtab.stages.directions import Directions
from trimtab.stages.exams import Outputs
from trimtab.stages.model import Model
from trimtab.stages.robustness import DOSE, Stability
from trimtab.stages.scoring import Scores
from trimtab.stages.selection import Choice, Sweep
from trimtab.stages.verdict import Verdict
from trimtab.stats.scores import EDIT_ARM, ORIGINAL_ARM

_MOST_REPLIES_SHOWN = 2000


class Report(Artifact):
    @property
    def page(self) -> Path:
        return self.folder / "report.html"

    @property
    def pages(self) -> list[Path]:
        return [self.folder / name for name in self.files if name != FACTS]

    @cached_property
    def content(self) -> Facts:
        return read_record(self.folder / "report.json")

    @property
    def result(self) -> Facts:
        """What `trimtab run --json` prints, less what belongs to one call."""
        return {**self.facts, "report": str(self.page)}


def spreadsheet_text(cell: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running a cell as a formula."""
    risky = isinstance(cell, str) and (cell.lstrip()[:1] in ("=", "+", "-", "@") or cell[:1] in ("\t", "\r"))
    return f"'{cell}" if risky else cell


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


def _headline(evidence: Facts, chosen: Facts | None, uri: str | None) -> Facts:
    effect, chosen = evidence.get("effect") or {}, chosen or {}
    return {
        "layer": chosen.get("layer"),
        "strength": chosen.get("signed_strength"),
        "baseline": effect.get("before"),
        "edited": effect.get("after"),
        "effect": effect.get("change"),
        "kl": evidence.get("damage", {}).get("kl"),
        "placebo_p": evidence.get("placebo_p"),
        "direction": uri,
    }


def _render(content: Facts) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    from trimtab.stages.report import charts

    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "charts": charts,
        "number": figures.number,
        "level": figures.level,
        "interval": figures.interval,
    }
    # The page's policy lets this one script run, and no other.
    script = environment.get_template("report.js").render()
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = environment.get_template("report.html")
    return page.render(content, script=script, script_hash=script_hash, most_replies=_MOST_REPLIES_SHOWN)


def _write(folder: Path, content: Facts) -> None:
    write_record(folder / "report.json", content)
    (folder / "report.html").write_text(_render(content), encoding="utf-8")


@stage(Artifact, version=1, cache=True)
def trade_off_chart(bench: Bench, folder: Path, sweep: Sweep, choice: Choice) -> Facts:
    from trimtab.stages.report import charts

    return {"uri": charts.trade_off(sweep.facts, choice.facts)}


@stage(Report, version=1)
def report(
    bench: Bench,
    folder: Path,
    model: Model,
    activations: Activations,
    directions: Directions,
    sweep: Sweep,
    choice: Choice,
    placebos: Placebos,
    stability: Stability,
    heldout: Outputs,
    scores: Scores,
    verdict: Verdict,
    study: Facts,
    checks: dict[str, Artifact],
    looks: Sequence[Facts],
    assets: dict[str, Artifact],
) -> Facts:
    """`study` is what the report says about the study itself: its name, settings, data and command.

    `checks` are by `asset.check`. `assets` are all that it was made from, by name, for audits and later evaluations.
    """
    chosen, evidence = choice.chosen, verdict.facts
    result = {
        "study": study["name"],
        "verdict": verdict.outcome,
        "data": study["data"],
        "steer": _headline(evidence, chosen, study["direction"]),
    }
    trade_off_chart(bench, sweep, choice)  # Dagster shows it, so audits cover it.
    fitted = {direction["name"]: direction for direction in directions.facts["directions"]}
    content = {
        **result,
        "about": study,
        "evidence": evidence,
        "not_measured": list(_unmeasured(evidence, study)) if chosen else [],
        "heldout": heldout.facts,
        "heldout_log": looks,
        "checks": [
            {"asset": name.partition(".")[0], **finding}
            for name, validation in checks.items()
            for finding in validation.facts["findings"]
        ],
        "nights": [],
        "model": model.facts,
        "activations": activations.facts,
        "direction": chosen and fitted[chosen["direction"]] | stability.facts,
        "dropped_directions": directions.facts["dropped"],
        "sweep": sweep.facts,
        "choice": choice.facts,
        "placebo_search": placebos.facts["search"],
        "replies": _side_by_side(scores.replies),
    }
    _write(folder, content)
    with (folder / "replies.csv").open("w", encoding="utf-8-sig", newline="") as file:
        lines = (map(spreadsheet_text, row) for row in scores.replies.iter_rows())
        csv.writer(file).writerows([scores.replies.columns, *lines])
    return result


@stage(Report, version=1)
def report_with_history(bench: Bench, folder: Path, report: Report, nights: Hashed[Facts]) -> Facts:
    shutil.copy(report.folder / "replies.csv", folder)
    _write(folder, report.content | {"nights": list(nights.items)})
    return report.facts


def with_history(bench: Bench, report: Report, nights: Sequence[Facts]) -> Report:
    return report_with_history(bench, report, Hashed(nights)) if nights else report
