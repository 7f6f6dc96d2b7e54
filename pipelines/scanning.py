"""Scan a file of transcripts, into a table of scores and a heat map."""

import heapq
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from trimtab.core.errors import BadInput
from trimtab.core.files import Record
from trimtab.core.progress import Listener
from trimtab.data.spec import RowSource
from trimtab.data.tables import read_tables
from trimtab.display.spreadsheet import write_csv
from trimtab.kinds.monitor.kind import MONITOR
from trimtab.kinds.monitor.scanning import Scanned, Scanner
from trimtab.pipelines.exporting import require_unused
from trimtab.report.rendering import render_with
from trimtab.resources.home import Home
from trimtab.resources.monitors import is_exported, scanner_of, scanner_of_file
from trimtab.resources.results import refuse_an_adapter, report_of
from trimtab.resources.run_resources import RunResources

_SCORES, _HEAT_MAP = "scores.csv", "scan.html"
_COLUMNS = ("row", "score", "alarm", "uncertain", "judged", "problem")
_TRANSCRIPTS_SHOWN = 50
_MOST_TOKENS_SHOWN = 4000
_ROWS_COUNTED_AT_ONCE = 64
_OMISSION = ("[…]", None)


@dataclass
class _Tally:
    """All that is kept of a scan as its transcripts stream past: the counts, and the highest scores."""

    counts: Counter[str] = field(default_factory=Counter)
    _heap: list[tuple[float, int, Scanned]] = field(default_factory=list)

    def add(self, scanned: Scanned) -> None:
        self.counts.update(
            transcripts=1,
            alarms=int(scanned.alarm),
            uncertain=int(scanned.uncertain),
            judged=int(scanned.judged),
            unread=int(scanned.score is None),
        )
        if scanned.score is None:
            return
        earlier_first = -self.counts["transcripts"]
        heapq.heappush(self._heap, (scanned.score, earlier_first, scanned))
        if len(self._heap) > _TRANSCRIPTS_SHOWN:
            heapq.heappop(self._heap)

    @property
    def highest(self) -> list[Scanned]:
        return [scanned for _, _, scanned in sorted(self._heap, reverse=True)]


def _with_progress(transcripts: Iterable[Scanned], source: RowSource, listener: Listener) -> Iterator[Scanned]:
    """The same transcripts. The file is first read through once, since the time left depends on its length."""
    listener("Counting the transcripts", 0, 0)
    last_row = max(table.numbers[-1] for table in read_tables(source, _ROWS_COUNTED_AT_ONCE))
    listener("Scoring the transcripts with the monitor", 0, 0)
    for scanned in transcripts:
        listener("Reading conversations", scanned.row, last_row)
        yield scanned


def _csv_lines(transcripts: Iterable[Scanned], tally: _Tally) -> Iterator[list[Any]]:
    """Each transcript's line in the table. On the way, it is added to the tally."""
    for scanned in transcripts:
        tally.add(scanned)
        yield [getattr(scanned, column) for column in _COLUMNS]


def _excerpt(scanned: Scanned) -> Scanned:
    """Cut a long transcript down to the part around its hottest token."""
    if len(scanned.tokens) <= _MOST_TOKENS_SHOWN:
        return scanned
    heats = [heat or 0 for _, heat in scanned.tokens]
    start = max(0, heats.index(max(heats)) - _MOST_TOKENS_SHOWN // 2)
    stop = start + _MOST_TOKENS_SHOWN
    tokens = list(scanned.tokens[start:stop])
    if start > 0:
        tokens.insert(0, _OMISSION)
    if stop < len(scanned.tokens):
        tokens.append(_OMISSION)
    return replace(scanned, tokens=tokens)


def _heat_map(tally: _Tally, about: Record) -> str:
    template = files("trimtab.kinds.monitor").joinpath(_HEAT_MAP).read_text(encoding="utf-8")
    highest = [_excerpt(scanned) for scanned in tally.highest]
    return render_with(MONITOR, template, {**about, **tally.counts, "highest": highest})


@contextmanager
def _scanner(target: str, model: str | None, judge: bool) -> Iterator[Scanner]:
    """The monitor that a target names. An exported file needs no home, so none is made for it."""
    if is_exported(target):
        yield scanner_of_file(target, model, judge=judge)
        return
    home = Home.from_environment()
    refuse_an_adapter(home, target)
    report = report_of(home, target)
    with RunResources.open(home, "scan") as resources:
        yield scanner_of(resources.ctx, report, model, judge=judge)


def scan(
    target: str, source: RowSource, to: Path, model: str | None, judge: bool, listener: Listener | None = None
) -> Record:
    """Score a file with the monitor `target`, and write the new folder `to`.

    The result is what `trimtab scan --json` prints. The folder appears only once it is complete.
    """
    to = to.expanduser().absolute()
    require_unused(to)
    tally = _Tally()
    with _scanner(target, model, judge) as scanner:
        assert scanner.evidence
        about = scanner.evidence.model_dump(include={"study", "verdict", "rules", "false_alarms"})
        try:
            to.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=to.parent, prefix=".trimtab") as scratch:
                draft = Path(scratch, "new")
                draft.mkdir()
                transcripts = scanner.scan_file(source)
                if listener:
                    transcripts = _with_progress(transcripts, source, listener)
                write_csv(draft / _SCORES, _COLUMNS, _csv_lines(transcripts, tally))
                page = _heat_map(tally, {**about, "file": source.name, "rule": asdict(scanner.monitor.rule)})
                (draft / _HEAT_MAP).write_text(page, encoding="utf-8")
                draft.rename(to)
        except OSError as error:
            raise BadInput(f"{to} could not be written: {error.strerror}.") from error
    return {**about, **tally.counts, "scores": str(to / _SCORES), "heat_map": str(to / _HEAT_MAP)}
