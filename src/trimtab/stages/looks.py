"""The held-out log: every distinct edit that has been evaluated on a row, across all studies of a home."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trimtab.core.example import Case
from trimtab.core.hashing import digest
from trimtab.core.ledger import Ledger
from trimtab.data.rows import subject_of
from trimtab.stages.selection import Choice


def _rows(cases: Sequence[Case]) -> set[str]:
    """By prompt, so that renaming a file, or editing its other rows, does not clear the log."""
    return {digest(subject_of(case.prompt.text))[:16] for case in cases}


@dataclass(frozen=True)
class HeldoutLog:
    ledger: Ledger

    def record(self, study: str, choice: Choice, cases: Sequence[Case]) -> None:
        if chosen := choice.chosen:
            look, rows = chosen["edit"][:32], sorted(_rows(cases))
            what = {"layer": chosen["layer"], "strength": chosen["signed_strength"]}
            self.ledger.add(f"looks/{look}-{digest(rows)[:16]}", {"choice": look, "study": study, **what, "rows": rows})

    def looks(self, cases: Sequence[Case]) -> list[dict[str, Any]]:
        """The distinct choices that were evaluated on any of these cases, each as it was first seen."""
        rows = _rows(cases)
        found: dict[str, dict[str, Any]] = {}
        for entry in self.ledger.entries("looks"):
            if shared := rows.intersection(entry["rows"]):
                found.setdefault(entry["choice"], entry | {"rows": set()})["rows"] |= shared
        return [entry | {"rows": len(entry["rows"])} for entry in found.values()]
