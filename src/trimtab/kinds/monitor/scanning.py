"""Score transcripts with a frozen monitor, a few at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from trimtab.core.errors import BadInput
from trimtab.core.example import Example
from trimtab.data.conversations import prompt_of
from trimtab.data.layouts import rows_of
from trimtab.data.spec import RowSource
from trimtab.data.tables import Table, read_tables, table_of
from trimtab.evaluate.scoring import Scoring
from trimtab.kinds.monitor.fit import Monitor
from trimtab.kinds.monitor.reading import as_plain, for_a_judge
from trimtab.stages.model import Model
from trimtab.stages.stage_context import StageContext

if TYPE_CHECKING:
    from trimtab.backends.exact.watching import Watched

_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class Scanned:
    row: int
    score: float | None
    """None where there is a `problem`."""
    alarm: bool = False
    uncertain: bool = False
    judged: bool = False
    """The judge, and not the score, decided the alarm."""
    tokens: Sequence[tuple[str, float | None]] = ()
    """Each token's text, and its heat from 0 to 1 if it was read."""
    problem: str | None = None


@dataclass(frozen=True)
class Scanner:
    ctx: StageContext
    model: Model
    monitor: Monitor
    judge: Scoring | None = None

    def _rows(self, table: Table, source: RowSource) -> list[tuple[int, Example, "Watched"]]:
        from trimtab.backends.exact.watching import watched

        rule, encoder = self.monitor.rule, self.model.encoder(self.ctx)
        found = []
        for history, sides in rows_of(table, source, "chat"):
            for prompt, reply, *_ in sides:
                example = Example("", "", prompt_of(prompt, history), reply or "", False)
                shown = as_plain(example) if rule.plain else example
                found.append((table.numbers[0], example, watched(encoder, shown.prompt, shown.reply, rule.turns)))
        return found

    def _scan(self, rows: Sequence[int], examples: Sequence[Example], texts: Sequence["Watched"]) -> Iterator[Scanned]:
        from trimtab.backends.exact.watching import projections

        engine, rule = self.model.engine(self.ctx), self.monitor.rule
        values = [one[0] for one in projections(engine, texts, [rule.layer], self.monitor.weights)]
        if not np.isfinite(scores := rule.scores(values)).all():
            raise BadInput(f"The model's activations are not finite in rows {rows[0]} to {rows[-1]}.")
        uncertain, said = np.abs(scores - rule.threshold) <= rule.margin, {}
        if self.judge and (asked := {i: for_a_judge(one) for i, one in enumerate(examples) if uncertain[i]}):
            said = dict(zip(asked, self.judge.of_text(self.ctx, *zip(*asked.values(), strict=True)), strict=True))
        for index, (text, score) in enumerate(zip(texts, scores.tolist(), strict=True)):
            heat, answer = dict(zip(text.read, rule.heat(values[index]).tolist(), strict=True)), said.get(index)
            alarm = score > rule.threshold if answer is None else answer >= 0.5
            tokens = [(piece, heat.get(at)) for at, piece in enumerate(text.pieces)]
            if heat:
                yield Scanned(rows[index], score, alarm, bool(uncertain[index]), answer is not None, tokens)
            else:
                yield Scanned(rows[index], None, problem=f"It has no text in the turns that are read: {rule.turns}.")

    def _tables(self, tables: Iterable[Table], source: RowSource) -> Iterator[Scanned]:
        """Each row is read alone, so that a bad one spoils no other. It is an error if all the first are bad."""
        named = [name for name in (source.system, source.input) if name]
        for number, table in enumerate(tables):
            optional = {table.find(name) for name in named}
            read, unread = [], []
            for index, row in enumerate(table.numbers):
                filled = [name for name, own in table.columns.items() if own[index] is not None or name in optional]
                cells = {name: [table.columns[name][index]] for name in filled}
                try:
                    read += self._rows(Table(source, [row], cells), source)
                except BadInput as error:
                    unread.append(Scanned(row, None, problem=str(error)))
            if not (read or number):
                raise BadInput(unread[0].problem)
            scanned = self._scan(*zip(*read, strict=True)) if read else ()
            yield from sorted([*scanned, *unread], key=lambda one: one.row)

    def scan_file(self, source: RowSource) -> Iterator[Scanned]:
        return self._tables(read_tables(source, _ROWS_AT_ONCE), source)

    def scan(self, conversations: Iterable[list[dict[str, Any]] | dict[str, Any] | str]) -> Iterator[Scanned]:
        """Each conversation is a list of messages, a transcript, or a request with `messages` and any `system`."""
        source = RowSource.model_validate("conversations")
        rows = enumerate((one if isinstance(one, dict) else {"messages": one} for one in conversations), 1)
        parts = iter(lambda: list(islice(rows, _ROWS_AT_ONCE)), [])
        return self._tables((table_of(source, part) for part in parts), source)
