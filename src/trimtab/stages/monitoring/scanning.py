"""Score transcripts with a frozen monitor, a few at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from trimtab.core.errors import BadInput
from trimtab.core.example import Example
from trimtab.data.examples import examples_of
from trimtab.data.rows import lines_of
from trimtab.data.spec import RowSource
from trimtab.data.tables import Table, read_tables
from trimtab.stages.bench import Bench
from trimtab.stages.model import Model
from trimtab.stages.monitoring.fitting import Monitor
from trimtab.stages.monitoring.reading import as_plain, for_a_judge
from trimtab.stages.plan import Scoring

_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class Scanned:
    row: int
    score: float | None
    """None where there was nothing to read."""
    alarm: bool
    uncertain: bool
    judged: bool
    """The judge, and not the score, decided the alarm."""
    tokens: Sequence[tuple[str, float | None]]
    """Each token's text, and its heat from 0 to 1 if it was read."""


@dataclass(frozen=True)
class Scanner:
    bench: Bench
    model: Model
    monitor: Monitor
    judge: Scoring | None = None

    def _scan(self, rows: Sequence[int], examples: Sequence[Example]) -> Iterator[Scanned]:
        from trimtab.engine.watching import projections, watched

        engine, rule = self.model.engine(self.bench), self.monitor.rule
        shown = map(as_plain, examples) if rule.plain else examples
        texts = [watched(engine.encoder, one.prompt, one.reply, rule.turns) for one in shown]
        values = [one[0] for one in projections(engine, texts, [rule.layer], self.monitor.weights)]
        if not np.isfinite(scores := rule.scores(values)).all():
            raise BadInput(f"The model's activations are not finite in rows {rows[0]} to {rows[-1]}.")
        uncertain, said = np.abs(scores - rule.threshold) <= rule.margin, {}
        if self.judge and (asked := {i: for_a_judge(one) for i, one in enumerate(examples) if uncertain[i]}):
            said = dict(zip(asked, self.judge.of_text(self.bench, *zip(*asked.values(), strict=True)), strict=True))
        for index, (text, score) in enumerate(zip(texts, scores.tolist(), strict=True)):
            heat, answer = dict(zip(text.read, rule.heat(values[index]).tolist(), strict=True)), said.get(index)
            alarm = score > rule.threshold if answer is None else answer >= 0.5
            tokens = [(piece, heat.get(at)) for at, piece in enumerate(text.pieces)]
            yield Scanned(
                rows[index], score if heat else None, alarm, bool(uncertain[index]), answer is not None, tokens
            )

    def _tables(self, tables: Iterable[Table], source: RowSource) -> Iterator[Scanned]:
        for table in tables:
            frame = lines_of(table, source, "chat").frame
            yield from self._scan(frame["row"].to_list(), examples_of(frame))

    def scan_file(self, source: RowSource) -> Iterator[Scanned]:
        return self._tables(read_tables(source, _ROWS_AT_ONCE), source)

    def scan(self, conversations: Iterable[list[dict[str, Any]]]) -> Iterator[Scanned]:
        """Each conversation is a list of messages with a `role` and a `content`."""
        source, numbered = RowSource.model_validate("conversations"), enumerate(conversations, 1)
        parts = iter(lambda: dict(islice(numbered, _ROWS_AT_ONCE)), {})
        return self._tables((Table(source, list(part), {"messages": list(part.values())}) for part in parts), source)
