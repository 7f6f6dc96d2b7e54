"""Which study a file is.

A study's name holds its history: its results, approvals and nightly runs. A name belongs to one file at a time. It
passes to another file only when that is the same study in a new place, so no study inherits another's history.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path

from trimtab.audit.changes import changes_since
from trimtab.audit.history import History, artifact_of
from trimtab.core.errors import BadInput, Damaged
from trimtab.core.hashing import digest
from trimtab.core.ledger import Ledger
from trimtab.core.store import Store
from trimtab.graph.original import Retest
from trimtab.report.writing import Report
from trimtab.study.inheriting import with_settings_of
from trimtab.study.loading import StudyFile, bundled_studies, load_study


def is_there(reference: str) -> bool:
    """Whether a study's path, or a bundled study's name, still leads to a file."""
    return reference in bundled_studies() or Path(reference).is_file()


@dataclass(frozen=True)
class Names:
    """The names of a store's studies, and the file that holds each."""

    store: Store

    @property
    def _ledger(self) -> Ledger:
        return Ledger(self.store.storage)

    def all(self) -> dict[str, str]:
        entries = filter(None, map(self._ledger.intact, self._ledger.names("studies")))
        return {entry["name"]: entry["study"] for entry in entries}

    def holder(self, name: str) -> str | None:
        """The path of the file that holds a name, or the name of the bundled study that does."""
        return (self._ledger.intact(f"studies/{name}") or {}).get("study")

    def read(self, name: str, reference: str) -> StudyFile:
        """A known study's file as it stands now, under the name that it has in the home."""
        if not is_there(reference):
            raise BadInput(
                f"There is no study file {reference}. If it has moved, say where with `trimtab relink {name} NEW_PATH`."
            )
        return replace(self.load(reference), name=name)

    def load(self, reference: str | Path) -> StudyFile:
        """Read a study. If it takes its settings from another study or from a result, those are filled in."""
        return self.completed(load_study(reference))

    def completed(self, file: StudyFile) -> StudyFile:
        """A study as its file has it, with the settings that its `like` or its `retest` stands for."""
        if file.study.like:
            return with_settings_of(self._study_like(file, file.study.like), file, {"like": file.study.like})
        if file.study.retest:
            report = self.original_of(self._named_report(file, file.study.retest))
            link = file.study.retest.model_dump(exclude_none=True)
            link |= {"study": report.result.study, "report": report.key}
            return with_settings_of(self.as_evaluated(report), file, {"retest": link})
        return file

    def _reference_of(self, file: StudyFile, other: str) -> str:
        """The file of a study that another study's file names."""
        beside = file.path.parent / Path(other).expanduser()
        return str(beside.parent.resolve() / beside.name) if beside.is_file() else self.all().get(other, other)

    def _study_like(self, file: StudyFile, like: str) -> StudyFile:
        reference = self._reference_of(file, like)
        other = self.read(like, reference) if like in self.all() and not is_there(reference) else load_study(reference)
        if other.study.like or other.study.retest:
            raise BadInput(
                f"{file.path.name} is `like` {like}, which has no settings of its own. Name a study that has."
            )
        return other

    def _named_report(self, file: StudyFile, retest: Retest) -> Report:
        known, reference = self.all(), self._reference_of(file, retest.study)
        name = next((name for name, holder in known.items() if holder == reference), None)
        history = History(self._ledger, retest.study if retest.study in known else name or "")
        entries = [history.latest] if history.study else []
        if entries and retest.report:
            entries = [entry for entry in history.results() if artifact_of(entry).place == f"report/{retest.report}"]
        if not (entries and entries[0]):
            which = f"no result with the report {retest.report}" if retest.report else "no result"
            raise BadInput(f"{file.path.name} retests {retest.study}, which has {which} in this home. Run it first.")
        return self.store.open(Report, artifact_of(entries[0]))

    def original_of(self, report: Report) -> Report:
        """The result that a report's edit or monitor was chosen in. Unless the report is a retest's, that is itself."""
        if not report.watched:
            study, outcome = report.result.study, report.result.outcome
            raise BadInput(f"{study} has no frozen edit or monitor to retest. Its verdict is {outcome}.")
        if not report.is_a_retest:
            return report
        file = report.study_file
        assert file.study.retest
        return self._named_report(file, file.study.retest)

    def choose(self, file: StudyFile, promised: Collection[str] = ()) -> str:
        """The name that a file has, or would get if it were run. Nothing is written.

        `promised` are the names that other files will get, though they have not been run yet.
        """
        return self._held_by(file) or self._moved_to(file, promised) or self._unused(file, promised)

    def may_take(self, name: str, file: StudyFile) -> bool:
        """Whether a file can still have a name that was chosen for it earlier."""
        chosen = self._held_by(file) or self._moved_to(file)
        return name == chosen or (self._is_free(name) and not self._held_by(file))

    def give(self, name: str, file: StudyFile) -> None:
        """Make a file the holder of a name. `file.name` is still the name that the file asks for."""
        if name not in (file.name, _suffixed(file)):
            self._ledger.set(_link_of(file), {"name": name})
        self._ledger.set(f"studies/{name}", {"name": name, "study": file.reference})

    def relink(self, name: str, file: StudyFile) -> None:
        """Give a name to a file at the user's word, in preference to any name that the file has had."""
        earlier = self._held_by(file)
        self._ledger.set(_link_of(file), {"name": name})
        self.give(name, file)
        if earlier and earlier != name and History(self._ledger, earlier).is_empty:
            self._ledger.remove(f"studies/{earlier}")

    def as_evaluated(self, report: Report) -> StudyFile:
        """A report's study. If the study has moved, its relative paths start from where its file is now."""
        about = report.content["about"]
        holder = self.holder(about["name"])
        has_moved = not Path(about["path"]).is_file() and holder and Path(holder).is_absolute()
        return report.study_file_at(Path(holder)) if holder and has_moved else report.study_file

    def _held_by(self, file: StudyFile) -> str | None:
        linked = (self._ledger.intact(_link_of(file)) or {}).get("name")
        candidates = filter(None, (linked, file.name, _suffixed(file)))
        return next((name for name in candidates if self.holder(name) == file.reference), None)

    def _moved_to(self, file: StudyFile, promised: Collection[str] = ()) -> str | None:
        """The study whose file is gone, and whose latest or approved result has this file's settings and data."""
        lost = {name: holder for name, holder in self.all().items() if name not in promised and not is_there(holder)}
        alike = [
            History(self._ledger, name)
            for name, holder in lost.items()
            if re.fullmatch(f"{file.name}(_[0-9a-f]{{6}})?", name) or Path(holder).name == file.path.name
        ]
        # A file that was relinked holds two names, and it is the approved one that must follow it.
        for history in sorted(alike, key=lambda history: not history.was_promoted):
            with suppress(Damaged):
                for entry in filter(None, (history.latest, history.approved)):
                    if not changes_since(history, self.store.open(Report, artifact_of(entry)), file):
                        return history.study
        return None

    def _unused(self, file: StudyFile, promised: Collection[str]) -> str:
        """The name that the file asks for if that is free, and otherwise that name with a suffix."""
        candidates = chain([file.name], (_suffixed(file, attempt) for attempt in count()))
        return next(name for name in candidates if name not in promised and self._is_free(name))

    def _is_free(self, name: str) -> bool:
        holder = self.holder(name)
        return holder is None or (not is_there(holder) and History(self._ledger, name).is_empty)


def _suffixed(file: StudyFile, attempt: int = 0) -> str:
    return f"{file.name}_{digest(file.reference + ' ' * attempt)[:6]}"


def _link_of(file: StudyFile) -> str:
    """The ledger's entry for a file whose name in the home cannot be told from the file itself."""
    return f"links/{digest([file.reference, file.name])[:32]}"
