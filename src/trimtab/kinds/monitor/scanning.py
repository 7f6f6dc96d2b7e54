"""Score transcripts with a frozen monitor, a few at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from trimtab.core.background import map_one_ahead
from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.errors import BadInput
from trimtab.core.example import Example, as_plain
from trimtab.data.conversations import prompt_of
from trimtab.data.layouts import rows_of
from trimtab.data.spec import RowSource
from trimtab.data.tables import Table, read_tables, table_of
from trimtab.evaluate.scoring import Scoring
from trimtab.kinds.monitor.cascade import judged_alarms
from trimtab.kinds.monitor.evidence import MonitorEvidence
from trimtab.kinds.monitor.exporting import ExportedMonitor
from trimtab.kinds.monitor.fit import Monitor
from trimtab.model.tokens import Encoder
from trimtab.stages.model import Model
from trimtab.stages.stage_context import StageContext

if TYPE_CHECKING:
    from trimtab.backends.exact.watching import Watched

_ROWS_AT_ONCE = 64
_TOKENS_OF_A_SHORT_TABLE = 16 * _ROWS_AT_ONCE
_CHARACTERS_PER_TOKEN = 4
_PASSES_AT_ONCE = 8
"""The more rows are sorted by length together, the less of each pass is padding."""

Conversation = list[dict[str, Any]] | dict[str, Any] | str
"""A list of messages, a request with `messages` and any `system`, or a transcript."""


@dataclass(frozen=True)
class Scanned:
    """What a monitor makes of one transcript."""

    row: int
    score: float | None
    """None where there is a `problem`."""
    alarm: bool = False
    uncertain: bool = False
    """Whether the score is near the threshold."""
    judged: bool = False
    """Whether the judge, and not the score, decided the alarm."""
    tokens: Sequence[tuple[str, float | None]] = ()
    """Each token's text, and its heat from 0 to 1 if it was read."""
    problem: str | None = None
    """Why the transcript could not be scored."""


class _Transcript(NamedTuple):
    row: int
    example: Example
    encoded: "Watched"


class _Tokenized(NamedTuple):
    """Some rows, ready for the model."""

    transcripts: list[_Transcript]
    unreadable: list[Scanned]


def _single_rows(table: Table, source: RowSource) -> Iterator[Table]:
    """Each row as a table of its own. Empty cells are left out, so that the rows of one file may differ in form."""
    may_be_empty = {table.find(name) for name in (source.system, source.input) if name}
    for index, row in enumerate(table.numbers):
        cells = {name: column[index] for name, column in table.columns.items()}
        kept = {name: [cell] for name, cell in cells.items() if cell is not None or name in may_be_empty}
        yield Table(source, [row], kept)


def _tables_of(conversations: Iterable[Conversation], source: RowSource) -> Iterator[Table]:
    requests = (one if isinstance(one, dict) else {"messages": one} for one in conversations)
    numbered = enumerate(requests, 1)
    while rows := list(islice(numbered, _ROWS_AT_ONCE)):
        yield table_of(source, rows)


def _in_groups(tables: Iterable[Table], pass_tokens: int) -> Iterator[list[Table]]:
    """Consecutive tables that fill one pass of the model if their rows are short, and a few if they are long."""
    most_tables = max(1, pass_tokens // _TOKENS_OF_A_SHORT_TABLE)
    most_characters = _PASSES_AT_ONCE * pass_tokens * _CHARACTERS_PER_TOKEN
    group: list[Table] = []
    characters = 0
    try:
        for table in tables:
            group.append(table)
            characters += len(str(table.columns))
            if len(group) == most_tables or characters >= most_characters:
                yield group
                group, characters = [], 0
    except Exception:
        if group:  # The rows before a fault in the file are still scored.
            yield group
        raise
    if group:
        yield group


@dataclass(frozen=True)
class Scanner:
    """A frozen monitor on a model. With a `judge`, that decides the uncertain cases."""

    ctx: StageContext
    model: Model
    monitor: Monitor | ExportedMonitor
    judge: Scoring | None = None
    edit: Edit = ORIGINAL
    """The edit that the model has while it reads, if the monitor was tested under one."""
    evidence: MonitorEvidence | None = None
    """The monitor's verdict and figures. It is None only for a monitor that has not been tested yet."""

    def scan(self, conversations: Iterable[Conversation]) -> Iterator[Scanned]:
        """Score conversations. Each is a list of messages, a transcript, or a request with `messages`."""
        source = RowSource.model_validate("conversations")
        return self._scan_tables(_tables_of(conversations, source), source)

    def scan_file(self, source: RowSource) -> Iterator[Scanned]:
        """Score the transcripts of a file, which is read as a stream."""
        return self._scan_tables(read_tables(source, _ROWS_AT_ONCE), source)

    def _scan_tables(self, tables: Iterator[Table], source: RowSource) -> Iterator[Scanned]:
        """The next rows are tokenized while the model works. A first table of only bad rows is an error."""
        first = next(tables, None)
        if first is None:
            return
        encoder = self.model.encoder(self.ctx)
        self._require_a_transcript(first, source, encoder)
        groups = _in_groups(chain([first], tables), self.model.engine(self.ctx).limits.batch_tokens)
        for transcripts, unreadable in map_one_ahead(partial(self._tokenized, source=source, encoder=encoder), groups):
            scanned = self._score(transcripts) if transcripts else ()
            yield from sorted([*scanned, *unreadable], key=lambda one: one.row)

    def _require_a_transcript(self, table: Table, source: RowSource, encoder: Encoder) -> None:
        """Refuse a table of only bad rows, before any weights are loaded."""
        problems = []
        for single in _single_rows(table, source):
            try:
                self._transcripts(single, source, encoder)
            except BadInput as error:
                problems.append(error)
            else:
                return
        raise problems[0]

    def _tokenized(self, tables: Sequence[Table], source: RowSource, encoder: Encoder) -> _Tokenized:
        """Each row is read alone, so that a bad row spoils no other."""
        found = _Tokenized([], [])
        for table in tables:
            for single in _single_rows(table, source):
                try:
                    found.transcripts.extend(self._transcripts(single, source, encoder))
                except BadInput as error:
                    found.unreadable.append(Scanned(single.numbers[0], None, problem=str(error)))
        return found

    def _transcripts(self, single_row: Table, source: RowSource, encoder: Encoder) -> list[_Transcript]:
        """The transcript in a row, or both transcripts if the row is a pair."""
        from trimtab.backends.exact.watching import watched

        rule = self.monitor.rule
        transcripts = []
        for history, sides in rows_of(single_row, source, "chat"):
            for prompt, reply, *_ in sides:
                example = Example("", "", prompt_of(prompt, history), reply or "", False)
                shown = as_plain(example) if rule.plain else example
                encoded = watched(encoder, shown.prompt, shown.reply, rule.turns, self.edit)
                transcripts.append(_Transcript(single_row.numbers[0], example, encoded))
        return transcripts

    def _score(self, transcripts: Sequence[_Transcript]) -> Iterator[Scanned]:
        from trimtab.backends.exact.watching import projections

        rule = self.monitor.rule
        texts = [transcript.encoded for transcript in transcripts]
        engine = self.model.engine(self.ctx)
        projected = projections(engine, texts, [rule.layer], [self.monitor.token_heads(engine.device)], self.edit)
        values = [by_layer[0] for by_layer in projected]
        scores = rule.scores(values)
        if not np.isfinite(scores).all():
            first, last = transcripts[0].row, transcripts[-1].row
            raise BadInput(f"The model's activations are not finite in rows {first} to {last}.")

        uncertain = np.flatnonzero(np.abs(scores - rule.threshold) <= rule.margin).tolist()
        by_judge: dict[int, bool] = {}
        if self.judge and uncertain:
            examples = [transcript.example for transcript in transcripts]
            by_judge = judged_alarms(self.ctx, self.judge, examples, uncertain)

        for index, (row, _, text) in enumerate(transcripts):
            if not text.read:
                yield Scanned(row, None, problem=f"It has no text in the turns that are read: {rule.turns}.")
                continue
            score = float(scores[index])
            alarm = by_judge.get(index, score > rule.threshold)
            heat_at = dict(zip(text.read, rule.heat(values[index]).tolist(), strict=True))
            tokens = [(piece, heat_at.get(position)) for position, piece in enumerate(text.pieces)]
            yield Scanned(row, score, alarm, uncertain=index in uncertain, judged=index in by_judge, tokens=tokens)
