"""The stage that gathers a study's results into its report."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import yaml

from trimtab.core.artifact import Artifact
from trimtab.core.files import Record, read_record
from trimtab.data_contracts.validation import Validation
from trimtab.evaluate.stored_report import CONTENT, DataSummary, Section, StoredReport, StudyResult, Try
from trimtab.kinds.earlier_releases import OCCASIONAL_CRITERIA, upgraded_content, upgraded_settings
from trimtab.report.rendering import write_pages
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.rules import RULES, on_the_criteria_of
from trimtab.stats.verdict import Verdict, weakest_outcome
from trimtab.study.loading import StudyFile, study_file


class Report(StoredReport):
    @cached_property
    def content(self) -> Record:
        return upgraded_content(read_record(self.folder / CONTENT), self.record["inputs"])

    @property
    def study_file(self) -> StudyFile:
        """The study as it was when the report was made, with its model's revision pinned."""
        return self.study_file_at(Path(self.content["about"]["path"]))

    def study_file_at(self, path: Path) -> StudyFile:
        """The same study, with its relative paths starting from another place."""
        about = self.content["about"]
        settings = upgraded_settings(yaml.safe_load(about["file"]), self.content)
        file = study_file(path, settings, stored=True)
        pinned = file.study.model
        names_the_base = pinned.adapter or "adapter" not in about  # The recorded revision is the base model's.
        if names_the_base:
            pinned = pinned.model_copy(update={"revision": about["revision"]})
        return replace(file, name=about["name"], study=file.study.model_copy(update={"model": pinned}))

    def under_its_rules(self, accepted: Verdict, today: Verdict) -> Verdict:
        """A new evaluation of one of this report's verdicts, without the criteria that later releases have added."""
        return today if self.rules == RULES else on_the_criteria_of(accepted, today, OCCASIONAL_CRITERIA)


@dataclass(frozen=True)
class HeldoutUse:
    """What the held-out log says about the rows that a study was evaluated on."""

    entries: Sequence[Record]
    tries: Mapping[str, int]
    """For each sort of thing that the study tested, the number of tries on its rows."""

    @property
    def tried(self) -> list[Try]:
        return [
            Try(what=entry["what"], draw=entry["draw"], verdicts=[one["verdict"] for one in entry["verdicts"]])
            for entry in self.entries
            if entry["what"] in self.tries
        ]


def _headline(verdict: Artifact, key: str, about: Record) -> Record:
    """A section's figures, and the MLflow URI of its direction or its adapter."""
    uris = {"direction": about["directions"], "version": about["adapters"]}
    return (verdict.facts["headline"] or {}) | {name: by_key[key] for name, by_key in uris.items() if key in by_key}


def _copy_attachments(artifact: Artifact, folder: Path) -> None:
    for name in getattr(artifact.result, "attachments", ()):
        shutil.copyfile(artifact.folder / name, folder / name)


@stage(Report, role="report")
def report(
    ctx: StageContext,
    folder: Path,
    about: Record,
    sections: list[tuple[str, Section]],
    assets: dict[str, Artifact],
    shown: Sequence[str],
    pages: list[Artifact],
    checks: dict[str, Validation],
    consulted: list[Artifact],
    heldout_use: HeldoutUse,
    apart_from_fits: Sequence[str],
    presentation: Sequence[str],
) -> StudyResult:
    """Write the page, its JSON and its attachments.

    `about` is what the report says of the study itself: its name, settings, data and command. `assets` are all that the
    study has, and `shown` names those whose results the templates get. `checks` are by `asset.check`.

    Three arguments are here only to be in the report's record. `consulted` is what the preconditions rest on.
    `apart_from_fits` names the assets whose rows an audit must find in no fit. `presentation` hashes the templates.
    """
    headlines = {key: _headline(assets[section.verdict_asset], key, about) for key, section in sections}
    outcome = weakest_outcome([section.outcome for _, section in sections])
    result = StudyResult(
        study=about["name"],
        outcome=outcome,
        rules=RULES,
        data=DataSummary(**about["data"]),
        tries=dict(heldout_use.tries),
        tried=heldout_use.tried,
        **headlines,
    )
    findings = [
        {"asset": name.partition(".")[0], **finding.to_json()}
        for name, validation in checks.items()
        for finding in validation.result.findings
    ]
    content = result.to_json() | {
        "about": about,
        "sections": {key: section.to_json() for key, section in sections},
        "parts": {name: assets[name].facts for name in shown},
        "heldout_log": heldout_use.entries,
        "checks": findings,
        "nights": [],
        "model": assets["model"].facts,
        "activations": assets["activations"].facts if "activations" in assets else None,
    }
    for page in pages:
        content |= {key: value for key, value in page.facts.items() if key != "attachments"}
    for artifact in [*pages, *(assets[name] for name in shown)]:
        _copy_attachments(artifact, folder)
    write_pages(folder, content)
    return result
