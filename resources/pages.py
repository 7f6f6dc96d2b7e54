"""The copy of a report that people open.

A stored report never changes, since it is evidence. Its copy has the same files at one fixed path, and is written again
whenever a night has something to add or its links must lead to other ports. So a path or link that was handed out
earlier shows a failed night, and neither a night nor a port stores another report. The ledger keeps the hashes of each
version of the copy, for audits.
"""

import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from markupsafe import escape

from trimtab import __version__
from trimtab.audit.history import History, artifact_of
from trimtab.core.artifact import Reference
from trimtab.core.errors import Damaged
from trimtab.core.files import Record, drafted, write_record, write_whole
from trimtab.core.hashing import digest, file_digest
from trimtab.evaluate.stored_report import CONTENT, PAGE
from trimtab.report.rendering import write_pages
from trimtab.report.writing import Report
from trimtab.resources.addresses import Addresses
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


def _changes(home: Home, history: History, report: Report, addresses: Addresses) -> Record:
    """The parts of a report's content that its copy adds or replaces."""
    about = report.content["about"]
    links = addresses.links_of_report(report.result.study, next(iter(report.versions), None))
    changes = _nights_shown(home, history, report)
    return changes if links == about["links"] else changes | {"about": about | {"links": links}}


def _with_links(page: str, stored: Mapping[str, str], links: Mapping[str, str]) -> str:
    """A page with other links, each written like its link to Dagster, which the reports of all releases have."""

    def anchor(name: str) -> re.Pattern[str]:
        return re.compile(rf'(<a [^>]*href="){re.escape(escape(stored[name]))}("[^>]*>.*?){name}(.*?</a>)', re.DOTALL)

    def anchors(like: re.Match[str]) -> str:
        return " ".join(f"{like[1]}{escape(address)}{like[2]}{name}{like[3]}" for name, address in links.items())

    for name in stored.keys() - {"Dagster"}:
        page = anchor(name).sub("", page)
    return anchor("Dagster").sub(anchors, page)


def _write_changed(folder: Path, report: Report, changes: Record) -> list[str]:
    """Write the files that differ from the stored ones, and give their names."""
    if "nights" in changes:
        load_plugins()
        return write_pages(folder, report.content | changes)
    if not changes:
        return []
    # Only the links differ. The page is not drawn again, so it stays as its release and its plug-ins wrote it.
    page = _with_links(report.page.read_bytes().decode(), report.content["about"]["links"], changes["about"]["links"])
    write_whole(folder / PAGE, page.encode())
    write_record(folder / CONTENT, report.content | changes)
    return [PAGE, CONTENT]


def _is_current(pages: Pages, history: History, report: Report, changes: Record) -> bool:
    if not changes:
        return pages.hashes == {path.name: report.files[path.name] for path in report.pages}
    state, hashes = digest([__version__, changes]), pages.hashes
    return any((entry["state"], entry["files"]) == (state, hashes) for entry in history.pages())


def up_to_date(home: Home, report: Report, addresses: Addresses | None = None) -> Pages:
    """A report's copy, with every night so far and today's links. Nothing is written if it is current already."""
    addresses = addresses or home.addresses
    history, pages = home.history(report.result.study), Pages.of(home, report.reference)
    if _is_current(pages, history, report, _changes(home, history, report, addresses)):
        return pages
    with home.lock("pages"):
        changes = _changes(home, history, report, addresses)  # A night may have ended during the wait for the lock.
        written = _write_changed(pages.folder, report, changes)
        for path in report.pages:
            if path.name not in written:
                _copy(path, pages.folder / path.name)
        if changes:
            own = {path.name: file_digest(pages.folder / path.name) for path in report.pages}
            history.add_pages(report, digest([__version__, changes]), own)
    return pages


def altered_pages(home: Home, study: str, reports: Mapping[Reference, Record]) -> Iterator[str]:
    """The faults in these reports' copies. `reports` gives each one's record."""
    versions = home.history(study).pages()
    for report, record in reports.items():
        known = [record["files"], *(entry["files"] for entry in versions if artifact_of(entry) == report)]
        for name, sha in Pages.of(home, report).hashes.items():
            if name in record["files"] and all(files.get(name) != sha for files in known):
                yield f"{_FOLDER}/{report.key}/{name} has changed. It is a copy, so delete it."
