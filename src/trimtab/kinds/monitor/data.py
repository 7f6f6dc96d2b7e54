"""The data that a monitor needs besides the contrast set: ordinary chat, other rows to fit on, and sets to test on."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from trimtab.core.example import Example
from trimtab.data.examples import examples_of, take
from trimtab.data.rows import read_chat, read_contrast
from trimtab.data.spec import NO_TRAIN, TRAIN_ONLY, ContrastSource, RowSource, Shares
from trimtab.data.splitting import aligned
from trimtab.kinds.monitor.spec import Monitoring
from trimtab.stages.sets import SHIFTED, RowSet, SideSets, SideTable, row_set
from trimtab.stages.stage_context import StageContext

MENTIONS = "mentions"
_ORDINARY_SHARES = Shares(train=0.2, select=0.4, heldout=0.4)


def read_ordinary(ctx: StageContext, sources: Sequence[RowSource], contrast_set: RowSet | None) -> RowSet:
    """Read the ordinary chat. A prompt that the contrast set has too keeps the split that it has there."""
    rows = read_chat(sources, _ORDINARY_SHARES)
    if contrast_set:
        rows = replace(rows, frame=aligned(rows.frame, contrast_set.rows))
    return row_set(ctx, rows)


def read_fit_set(ctx: StageContext, source: ContrastSource) -> RowSet:
    """Read the rows of `monitor.fit`, all of which are training rows."""
    return row_set(ctx, read_contrast(source, TRAIN_ONLY))


def side_tables(spec: Monitoring) -> dict[str, SideTable]:
    """The tables of `monitor.shifted` and `monitor.mentions`, by their names among the study's side sets."""
    readers = {SHIFTED + name: partial(read_contrast, source, Shares()) for name, source in spec.shifted.items()}
    if spec.mentions:
        readers[MENTIONS] = partial(read_chat, [spec.mentions], NO_TRAIN)
    return {name: SideTable(read, must_be_unseen=True, needs_an_interval=True) for name, read in readers.items()}


def side_examples(side_sets: SideSets) -> dict[str, list[Example]]:
    """The side sets that a monitor is tested on, by their names in the report. Other sections' shifted sets count."""
    examples = {}
    for name in side_sets.names:
        if name == MENTIONS or name.startswith(SHIFTED):
            every_row = take(side_sets.table(name), None, balance=False)
            examples[name.replace(".", ": ")] = examples_of(every_row)
    return examples
