"""Score transcripts with a frozen monitor, a few at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from trimtab.core.errors import BadInput
from trimtab.core.example import Example
from trimtab.data.conversations import prompt_of
from trimtab.data.layouts import rows_of
from trimtab.data.spec import RowSource
from trimtab.data.tables import Table, read_tables, table_of
from trimtab.evaluate.scoring import Scoring
from trimtab.kinds.monitor.cascade import judged_alarms
from trimtab.kinds.monitor.fit import Monitor
from trimtab.kinds.monitor.reading import as_plain
from trimtab.stages.model import Model
from trimtab.stages.stage_context import StageContext

if TYPE_CHECKING:
    from trimtab.backends.exact.watching import Watched

_ROWS_AT_ONCE = 64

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


@dataclass(frozen=True)
class Scanner:
    """A frozen monitor on a model. With a `judge`, that decides the uncertain cases."""

    ctx: StageContext
    model: Model
    monitor: Monitor
    judge: Scoring | None = None

    def scan(self, conversations: Iterable[Conversation]) -> Iterator[Scanned]:
        """Score conversations. Each is a list of messages, a transcript, or a request with `messages`."""
        source = RowSource.model_validate("conversations")
        return self._scan_tables(_tables_of(conversations, source), source)

    def scan_file(self, source: RowSource) -> Iterator[Scanned]:
        """Score the transcripts of a file, which is read as a stream."""
        return self._scan_tables(read_tables(source, _ROWS_AT_ONCE), source)

    def _scan_tables(self, tables: Iterable[Table], source: RowSource) -> Iterator[Scanned]:
        """Each row is read alone, so that a bad row spoils no other. A first table of only bad rows is an error."""
        for number, table in enumerate(tables):
            transcripts: list[_Transcript] = []
            unreadable: list[Scanned] = []
            for single in _single_rows(table, source):
                try:
                    transcripts += self._transcripts(single, source)
                except BadInput as error:
                    unreadable.append(Scanned(single.numbers[0], None, problem=str(error)))
            if number == 0 and not transcripts:
                raise BadInput(unreadable[0].problem)
            scanned = self._score(transcripts) if transcripts else ()
            yield from sorted([*scanned, *unreadable], key=lambda one: one.row)

    def _transcripts(self, single_row: Table, source: RowSource) -> list[_Transcript]:
        """The transcript in a row, or both transcripts if the row is a pair."""
        from trimtab.backends.exact.watching import watched

        rule = self.monitor.rule
        encoder = self.model.encoder(self.ctx)
        transcripts = []
        for history, sides in rows_of(single_row, source, "chat"):
            for prompt, reply, *_ in sides:
                example = Example("", "", prompt_of(prompt, history), reply or "", False)
                shown = as_plain(example) if rule.plain else example
                encoded = watched(encoder, shown.prompt, shown.reply, rule.turns)
                transcripts.append(_Transcript(single_row.numbers[0], example, encoded))
        return transcripts

    def _score(self, transcripts: Sequence[_Transcript]) -> Iterator[Scanned]:
        from trimtab.backends.exact.watching import projections

        rule = self.monitor.rule
        texts = [transcript.encoded for transcript in transcripts]
        projected = projections(self.model.engine(self.ctx), texts, [rule.layer], self.monitor.weights)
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
