"""Scan a file of transcripts, into a table of scores and a heat map."""

import heapq
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trimtab.core.errors import BadInput
from trimtab.core.files import Record
from trimtab.core.progress import Listener
from trimtab.data.spec import RowSource
from trimtab.display.spreadsheet import write_csv
from trimtab.kinds.monitor.scanning import Scanned
from trimtab.pipelines.exporting import refuse_unless_free
from trimtab.report.rendering import render_with
from trimtab.resources.home import Home
from trimtab.resources.monitors import scanner_of
from trimtab.resources.results import report_of
from trimtab.resources.run_resources import RunResources

_SHOWN, _MOST_TOKENS_SHOWN = 50, 4000
_COLUMNS = ("row", "score", "alarm", "uncertain", "judged", "problem")


def _excerpt(scanned: Scanned) -> Record:
    """Of a long transcript, the part around its hottest token."""
    hottest = max(range(len(scanned.tokens)), key=lambda at: scanned.tokens[at][1] or 0)
    start = max(0, hottest - _MOST_TOKENS_SHOWN // 2) * (len(scanned.tokens) > _MOST_TOKENS_SHOWN)
    before, after = ([("[…]", None)] * cut for cut in (start > 0, start + _MOST_TOKENS_SHOWN < len(scanned.tokens)))
    return vars(scanned) | {"tokens": [*before, *scanned.tokens[start : start + _MOST_TOKENS_SHOWN], *after]}


def scan(
    home: Home,
    target: str,
    source: RowSource,
    to: Path,
    model: str | None,
    judge: bool,
    watcher: Listener | None = None,
) -> Record:
    refuse_unless_free(to := to.expanduser().absolute())
    report, counts = report_of(home, target), Counter[str]()
    highest: list[tuple[float, int, Scanned]] = []

    def lines() -> Iterator[list[Any]]:
        for number, one in enumerate(scanner.scan_file(source)):
            counts.update(transcripts=1, alarms=int(one.alarm), uncertain=int(one.uncertain), judged=int(one.judged))
            counts.update(unread=int(one.score is None))
            if one.score is not None:
                (heapq.heappush if len(highest) < _SHOWN else heapq.heappushpop)(highest, (one.score, -number, one))
            if watcher and number % 64 == 0:
                watcher(f"scan: row {one.row:,}", 0, 1)
            yield [getattr(one, column) for column in _COLUMNS]

    with RunResources.open(home, "scan") as resources:
        scanner = scanner_of(resources.ctx, report, model, judge=judge)
        result = {"study": report.result.study, "verdict": report.content["sections"]["monitor"]["verdict"]}
        result["false_alarms"] = scanner.monitor.facts["false_alarms"]
        try:
            to.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=to.parent, prefix=".trimtab") as scratch:
                (draft := Path(scratch, "new")).mkdir()
                write_csv(draft / "scores.csv", _COLUMNS, lines())
                shown = {"file": source.name, "rule": asdict(scanner.monitor.rule), **result, **counts}
                shown["highest"] = [_excerpt(one) for *_, one in sorted(highest, reverse=True)]
                (draft / "scan.html").write_text(render("scan.html", shown), encoding="utf-8")
                draft.rename(to)
        except OSError as error:
            raise BadInput(f"{to} could not be written: {error.strerror}.") from error
    return result | counts | {"scores": str(to / "scores.csv"), "heat_map": str(to / "scan.html")}
