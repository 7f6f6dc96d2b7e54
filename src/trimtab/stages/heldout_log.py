"""The held-out log: every try on a row, across all studies of a home, and the verdicts that the tries were given.

A try is one choice with one draw of its controls. It is logged before the rows are read, and its verdict afterwards in
an entry of its own, so no entry is ever changed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from trimtab.core.artifact import Draw, Evaluation
from trimtab.core.files import Record
from trimtab.core.hashing import digest
from trimtab.core.ledger import Ledger
from trimtab.data.rows import subject_of
from trimtab.stages.draws import are_one_draw

_FOLDER, _VERDICTS = "looks", "look_verdicts"


def _rows(texts: Iterable[str]) -> list[str]:
    """Rows go by their text, so that renaming a file, or editing its other rows, does not clear the log."""
    return sorted({digest(subject_of(text))[:16] for text in texts})


def _name(choice: str, rows: Sequence[str], draw: Draw) -> str:
    name = f"{choice}-{digest(rows)[:16]}"
    return f"{name}-{digest(draw)[:16]}" if draw else name


def _as_tries(entries: Iterable[Record]) -> list[Record]:
    """Join the entries that have one choice and one draw. `rows` becomes the number of their rows."""
    by_choice: dict[str, list[Record]] = defaultdict(list)
    tries = []
    for entry in sorted(entries, key=lambda entry: entry["time"]):
        of_the_choice = by_choice[entry["choice"]]
        same = next((one for one in of_the_choice if are_one_draw(one["draw"], entry["draw"])), None)
        if same is None:
            same = entry | {"draw": {}, "rows": set(), "verdicts": []}
            of_the_choice.append(same)
            tries.append(same)
        same["draw"] |= entry["draw"]
        same["rows"] |= entry["rows"]
        same["verdicts"] += [verdict for verdict in entry["verdicts"] if verdict not in same["verdicts"]]
    return [one | {"rows": len(one["rows"])} for one in tries]


@dataclass(frozen=True)
class HeldoutLog:
    ledger: Ledger

    def record(self, study: str, evaluation: Evaluation) -> None:
        """Add an evaluation. The same choice with the same draw on the same rows is kept once."""
        tested, rows = evaluation.tested, _rows(evaluation.texts)
        entry = {
            "choice": evaluation.choice,
            "what": tested.what,
            "study": study,
            "layer": tested.layer,
            "strength": tested.strength,
            "draw": dict(evaluation.draw),
            "rows": rows,
        }
        self.ledger.add(f"{_FOLDER}/{_name(evaluation.choice, rows, evaluation.draw)}", entry)

    def record_verdict(self, evaluation: Evaluation, outcome: str, rules: str) -> None:
        """Add a verdict that an evaluation led to. Under other limits or rules, one try can get several."""
        look = _name(evaluation.choice, _rows(evaluation.texts), evaluation.draw)
        entry = {"look": look, "verdict": outcome, "rules": rules}
        self.ledger.add(f"{_VERDICTS}/{look}-{digest(entry)[:16]}", entry)

    def entries(self) -> list[Record]:
        return self.ledger.entries(_FOLDER)

    def verdicts(self) -> dict[str, list[Record]]:
        """Each entry's verdicts, oldest first, by the entry's name."""
        found: dict[str, list[Record]] = {}
        for entry in self.ledger.entries(_VERDICTS):
            found.setdefault(entry["look"], []).append({"verdict": entry["verdict"], "rules": entry["rules"]})
        return found

    def choices_on(self, texts: Iterable[str], recall: Callable[[str], list[Record]] = lambda _: []) -> list[Record]:
        """The tries on any of these texts, oldest first, each with its verdicts and the number of rows in common.

        The first releases logged only the choice. For such a choice, `recall` gives what is known of its tries from
        elsewhere: the `time`, `study`, `draw` and `verdicts` of each.
        """
        rows, verdicts = set(_rows(texts)), self.verdicts()
        found = []
        for entry in self.entries():
            if shared := rows.intersection(entry["rows"]):
                draw = entry.get("draw", {})
                own_verdicts = verdicts.get(_name(entry["choice"], entry["rows"], draw), [])
                known = entry | {"rows": shared, "draw": draw, "verdicts": own_verdicts}
                recalled = [] if "draw" in entry else recall(entry["choice"])
                found += [known, *(known | more for more in recalled)]
        return _as_tries(found)
