"""The held-out log: every distinct edit or probe that has been evaluated on a row, across all studies of a home."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from trimtab.core.hashing import digest
from trimtab.core.ledger import Ledger
from trimtab.data.rows import subject_of


def _rows(texts: Iterable[str]) -> set[str]:
    """By prompt or statement, so that renaming a file, or editing its other rows, does not clear the log."""
    return {digest(subject_of(text))[:16] for text in texts}


@dataclass(frozen=True)
class HeldoutLog:
    ledger: Ledger

    def record(self, study: str, choice: str, layer: int, strength: float | None, texts: Iterable[str]) -> None:
        """`choice` is the hash of an edit, or of a probe, which has no strength."""
        rows = sorted(_rows(texts))
        entry = {"choice": choice[:32], "study": study, "layer": layer, "strength": strength, "rows": rows}
        self.ledger.add(f"looks/{choice[:32]}-{digest(rows)[:16]}", entry)

    def looks(self, texts: Iterable[str]) -> list[dict[str, Any]]:
        """The distinct choices that were evaluated on any of these texts, each as it was first seen."""
        rows = _rows(texts)
        found: dict[str, dict[str, Any]] = {}
        for entry in self.ledger.entries("looks"):
            if shared := rows.intersection(entry["rows"]):
                found.setdefault(entry["choice"], entry | {"rows": set()})["rows"] |= shared
        return [entry | {"rows": len(entry["rows"])} for entry in found.values()]
