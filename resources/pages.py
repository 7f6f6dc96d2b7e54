"""The copy of a report that people open.

A stored report never changes, since it is evidence. Its copy has the same files at one fixed path, and is written again
whenever a night has something to add. So a path or link that was handed out earlier shows a failed night, and a night
does not store another report. The ledger keeps the hashes of each version of the copy, for audits.
"""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from trimtab import __version__
from trimtab.audit.history import History, artifact_of
from trimtab.core.artifact import Reference
from trimtab.core.errors import Damaged
from trimtab.core.files import Record, drafted
from trimtab.core.hashing import digest, file_digest
from trimtab.evaluate.stored_report import PAGE
from trimtab.report.rendering import write_pages
from trimtab.report.writing import Report
from trimtab.resources.home import Home
from trimtab.study.plugins import load_plugins

_FOLDER = "up_to_date"


@dataclass(frozen=True)
class Pages:
    folder: Path

    @classmethod
    def of(cls, home: Home, report: Reference) -> "Pages":
        return cls(home.store.root / _FOLDER / report.key)

    @property
    def page(self) -> Path:
        return self.folder / PAGE

    @property
    def files(self) -> list[Path]:
        return sorted(self.folder.glob("[!.]*"))

    @property
    def hashes(self) -> dict[str, str]:
        return {path.name: file_digest(path) for path in self.files}


def _approved_elsewhere(home: Home, history: History, report: Report) -> Record | None:
    """The latest night of the study's approved result, if that failed and is another result than this report's."""
    try:
        approved = home.store.open(Report, artifact_of(history.approved)) if history.approved else report
        night = history.latest_night(approved) if approved.baseline != report.baseline else None
    except Damaged:
        night = history.last_night
    return night if night and not night["passed"] else None


def _copy(source: Path, target: Path) -> None:
    """People open these files and may save them, so none may be a link to the stored evidence."""
    with drafted(target) as draft:
        shutil.copyfile(source, draft)


def _nights_shown(home: Home, history: History, report: Report) -> Record:
    """What the nights add to a report's content. It is empty before the first night."""
    nights = history.nights(report)
    approved_night = _approved_elsewhere(home, history, report)
    return {"nights": nights, "approved_night": approved_night} if nights or approved_night else {}


def _is_current(pages: Pages, history: History, report: Report, added: Record) -> bool:
    if not added:
        return pages.hashes == {path.name: report.files[path.name] for path in report.pages}
    state, hashes = digest([__version__, added]), pages.hashes
    return any((entry["state"], entry["files"]) == (state, hashes) for entry in history.pages())


def up_to_date(home: Home, report: Report) -> Pages:
    """A report's copy, with every night so far. Nothing is written if it is current already."""
    history, pages = home.history(report.result.study), Pages.of(home, report.reference)
    if _is_current(pages, history, report, _nights_shown(home, history, report)):
        return pages
    with home.lock("pages"):
        added = _nights_shown(home, history, report)  # Another night may have ended during the wait for the lock.
        load_plugins()
        written = write_pages(pages.folder, report.content | added) if added else []
        for path in report.pages:
            if path.name not in written:
                _copy(path, pages.folder / path.name)
        if added:
            own = {path.name: file_digest(pages.folder / path.name) for path in report.pages}
            history.add_pages(report, digest([__version__, added]), own)
    return pages


def altered_pages(home: Home, study: str, reports: Mapping[Reference, Record]) -> Iterator[str]:
    """The faults in these reports' copies. `reports` gives each one's record."""
    versions = home.history(study).pages()
    for report, record in reports.items():
        known = [record["files"], *(entry["files"] for entry in versions if artifact_of(entry) == report)]
        for name, sha in Pages.of(home, report).hashes.items():
            if name in record["files"] and all(files.get(name) != sha for files in known):
                yield f"{_FOLDER}/{report.key}/{name} has changed. It is a copy, so delete it."
