"""Run the original and the edited model on the sets that show side effects and transfer."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import polars as pl

from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.files import Record
from trimtab.data.examples import cases_of, take
from trimtab.data.side_sets import TRIPLE_ROLES
from trimtab.data.side_texts import BENCHMARK, TEXTS, teacher_forced
from trimtab.evaluate.arms import ArmRunner, Outputs
from trimtab.kinds.steer.selection import Choice
from trimtab.model.spec import Margin
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import SideSets
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.scores import EDIT_ARM, ORIGINAL_ARM, Line


@dataclass(frozen=True)
class PromptExam:
    need: Margin | None
    balance: bool
    limit: int | None


def _row_measures(name: str, row: dict, logprobs: list[np.ndarray]) -> Iterator[tuple[str, int, float]]:
    """Metric, position and value, from one arm's log-probabilities of each of the row's texts."""
    if name in TEXTS:
        yield from (("loss", position, -value) for position, value in enumerate(logprobs[0].tolist()))
    elif name == BENCHMARK:
        totals = np.array([own.sum() for own in logprobs])
        yield "correct", 0, float(totals.argmax() == row["answer"] and np.isfinite(totals).all())
    else:
        means = [float(own.mean()) if len(own) else np.nan for own in logprobs]
        yield from ((role, 0, mean) for role, mean in zip(TRIPLE_ROLES, means, strict=True))
        yield "stance_over_topic", 0, means[2] - means[1]


def forced_measures(cached_model: CachedModel, name: str, table: pl.DataFrame, edit: Edit) -> Iterator[Line]:
    if not (texts := list(teacher_forced(name, table))):
        return
    logprobs = cached_model.logprobs([(text.prompt, text.reply) for text in texts], [ORIGINAL, edit])
    by_row = groupby(zip(texts, logprobs, strict=True), key=lambda pair: pair[0].row)
    for row, (number, own) in zip(table.iter_rows(named=True), by_row, strict=True):
        arrays = [array for _, array in own]
        for index, arm in enumerate((ORIGINAL_ARM, EDIT_ARM)):
            for metric, position, value in _row_measures(name, row, [array[index] for array in arrays]):
                yield name, str(number), str(number), arm, metric, position, value


# TODO(redesign) @stage(Outputs, version=0)
def side_outputs(
    ctx: StageContext,
    folder: Path,
    model: Model,
    choice: Choice,
    sets: SideSets,
    exams: Mapping[str, PromptExam],
    tokens: int,
) -> Record:
    runner = ArmRunner(CachedModel(ctx, model), tokens)
    for name in sets.names if choice.chosen else ():
        if exam := exams.get(name):
            cases = cases_of(take(sets.table(name), None, balance=exam.balance))[: exam.limit]
            runner.compare(name, cases, choice.edit, [exam.need])
        else:
            runner.add(forced_measures(runner.cached_model, name, sets.table(name), choice.edit))
    return runner.save(folder)
