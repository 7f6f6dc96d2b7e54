"""Count each row's tokens, for the contract that it fits the model."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from trimtab.core.example import Prompt
from trimtab.data.conversations import prompt_of
from trimtab.data.examples import with_history
from trimtab.stages.bench import Bench, Facts, stage
from trimtab.stages.model import Model
from trimtab.stages.sets import RowSet, SideSets, Tabular
from trimtab.stages.steering.exams import asked
from trimtab.stages.steering.side_outputs import teacher_forced

Line = tuple[str, int, Prompt, str, bool]
"""Source, row, prompt, given reply, and whether a reply will be generated."""


def _lines(table: pl.DataFrame) -> Iterator[Line]:
    lines = with_history(table).select("source", "row", "prompt", "history", "reply")
    for source, row, prompt, history, reply in lines.iter_rows():
        yield source, row, prompt_of(prompt, history), reply or "", True


def _side_lines(sets: SideSets) -> Iterator[Line]:
    for name in sets.names:
        table = sets.table(name)
        if "split" in table.columns:
            yield from _lines(table)
        for line in teacher_forced(name, table):
            yield table["source"][0], line.row, line.prompt, line.reply, False


@stage(Tabular, version=1)
def lengths(
    bench: Bench, folder: Path, model: Model, rows: RowSet | SideSets, new_tokens: int, ask: str | None
) -> Facts:
    encoder, sample = model.encoder(bench), Prompt("?")
    asks = asked([sample], ask).values()
    room = new_tokens + max(
        (len(encoder.encode(prompt)) - len(encoder.encode(sample)) for (prompt,) in asks), default=0
    )
    longest: dict[tuple[str, int], int] = defaultdict(int)
    forms: dict[tuple[str, int], list[int]] = defaultdict(list)
    for source, row, prompt, reply, generates in _lines(rows.rows) if isinstance(rows, RowSet) else _side_lines(rows):
        tokens = encoder.encode(prompt, reply)
        start = tokens.prompt_length if prompt.chat else len(tokens)
        longest[source, row] = max(longest[source, row], len(tokens), (start + room) * generates)
        if generates and reply:
            forms[source, row].append(hash(tokens.ids))
    lines = [(*key, count, len(forms[key]) - len(set(forms[key]))) for key, count in longest.items()]
    schema = {"source": pl.String, "row": pl.Int64, "tokens": pl.Int64, "alike": pl.Int64}
    pl.DataFrame(lines, schema=schema, orient="row").write_parquet(folder / "rows.parquet")
    return {}
