"""The held-out log: every distinct choice that has been evaluated on a row, across all studies of a home."""

from collections.abc import Iterable
from dataclasses import dataclass

from trimtab.core.artifact import Tested
from trimtab.core.files import Record
from trimtab.core.hashing import digest
from trimtab.core.ledger import Ledger
from trimtab.data.rows import subject_of

_FOLDER = "looks"


@dataclass(frozen=True)
class Evaluation:
    """One choice, evaluated on some held-out prompts or statements."""

    tested: Tested
    texts: Iterable[str]

    @property
    def choice(self) -> str:
        """What the log knows the choice by."""
        return self.tested.identity[:32]


def _rows(texts: Iterable[str]) -> set[str]:
    """Rows go by their text, so that renaming a file, or editing its other rows, does not clear the log."""
    return {digest(subject_of(text))[:16] for text in texts}


@dataclass(frozen=True)
class HeldoutLog:
    ledger: Ledger

    def record(self, study: str, evaluation: Evaluation) -> None:
        """Add an evaluation. The same choice on the same rows is kept once."""
        tested, rows = evaluation.tested, sorted(_rows(evaluation.texts))
        entry = {
            "choice": evaluation.choice,
            "what": tested.what,
            "study": study,
            "layer": tested.layer,
            "strength": tested.strength,
            "rows": rows,
        }
        self.ledger.add(f"{_FOLDER}/{evaluation.choice}-{digest(rows)[:16]}", entry)

    def entries(self) -> list[Record]:
        return self.ledger.entries(_FOLDER)

    def choices_on(self, texts: Iterable[str]) -> list[Record]:
        """The distinct choices that were evaluated on any of these texts, each with the number of rows in common."""
        rows = _rows(texts)
        first_entries: dict[str, Record] = {}
        in_common: dict[str, set[str]] = {}
        for entry in self.entries():
            if shared := rows.intersection(entry["rows"]):
                first_entries.setdefault(entry["choice"], entry)
                in_common.setdefault(entry["choice"], set()).update(shared)
        return [entry | {"rows": len(in_common[choice])} for choice, entry in first_entries.items()]
