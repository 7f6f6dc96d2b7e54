"""Gather what the held-out log says about the rows that a study was evaluated on."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from trimtab.assets.study_run import StudyRun
from trimtab.audit.history import RESULTS, artifact_of
from trimtab.core.artifact import Artifact, Evaluation
from trimtab.core.errors import Damaged
from trimtab.core.files import Record
from trimtab.evaluate.stored_report import Section
from trimtab.report.writing import HeldoutUse, Report
from trimtab.resources.home import Home


def _hashes_of_the_choice(home: Home, report: Report, section: Section) -> list[str]:
    """The hashes that the first releases may have logged a section's choice by."""
    if section.watched:
        return [section.watched.identity]
    if section.direction:
        fit = report.asset(home.store, Artifact, section.direction.asset)
        return [fit.identity, *fit.files.values()]
    return []


def _tries_in(home: Home, report: Report) -> Iterator[tuple[str, Record]]:
    for section in report.sections.values():
        one_try = {
            "time": report.record["created"],
            "study": report.result.study,
            "draw": {"seed": report.content["about"]["seed"]},
            "verdicts": [{"verdict": section.outcome, "rules": report.rules}],
        }
        for identity in _hashes_of_the_choice(home, report, section):
            yield identity[:32], one_try


def _tries_of_earlier_releases(home: Home) -> dict[str, list[Record]]:
    """By choice, the seeds and verdicts that the first releases did not log, as far as their reports still tell."""
    found: dict[str, list[Record]] = {}
    for reference in map(artifact_of, home.ledger.entries(RESULTS)):
        if reference.stage != "report":
            continue
        with suppress(Damaged):  # An audit tells of that. The try then stands with no verdict.
            report = home.store.open(Report, reference)
            if report.result.rules is None:
                for choice, one_try in _tries_in(home, report):
                    found.setdefault(choice, []).append(one_try)
    return found


def _sort_of(entry: Record, own: list[Evaluation]) -> str:
    """The sort of thing that an entry of the held-out log is about, such as "edit".

    The first releases did not record that. Such an entry counts with the first of the study's own evaluations that,
    like the entry, has a strength or has none.
    """
    same_choice = [one for one in own if one.choice == entry["choice"]]
    if same_choice or "what" in entry:
        return same_choice[0].tested.what if same_choice else entry["what"]
    alike = (one for one in own if (one.tested.strength is None) == (entry["strength"] is None))
    return next((one.tested.what for one in alike), "choice")


def heldout_use(run: StudyRun) -> HeldoutUse:
    own = run.ctx.evaluations
    texts = {text for evaluation in own for text in evaluation.texts}
    earlier = cache(lambda: _tries_of_earlier_releases(run.resources.home))
    logged = run.ctx.heldout_log.choices_on(texts, recall=lambda choice: earlier().get(choice, []))
    entries = [entry | {"what": _sort_of(entry, own)} for entry in logged]
    counts = Counter(entry["what"] for entry in entries)
    sorts = {evaluation.tested.what for evaluation in own}
    if run.graph.retest:  # A retest is no stronger than the choice that it starts from, which may be one of many.
        sorts.update(run.verified(run.graph.retest.original).result.tested)
    return HeldoutUse(entries, {what: counts[what] for what in sorted(sorts)})
