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
from trimtab.evaluate.arms import ArmRunner, Outputs, OutputsResult
from trimtab.kinds.steer.selection import Choice
from trimtab.model.spec import Margin
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import SideSets
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.scores import EDIT_ARM, ORIGINAL_ARM, Line


@dataclass(frozen=True)
class PromptSetSettings:
    """How a transfer set or a regression set is run."""

    need: Margin | None
    """The margin that its scorer needs, or None for generated text."""
    balance: bool
    limit: int | None


def _row_measures(name: str, row: Record, logprobs: list[np.ndarray]) -> Iterator[tuple[str, int, float]]:
    """Give a metric, a position and a value at a time, from one arm's log-probabilities of each of a row's texts."""
    if name in TEXTS:
        for position, logprob in enumerate(logprobs[0].tolist()):
            yield "loss", position, -logprob
    elif name == BENCHMARK:
        totals = np.array([choice.sum() for choice in logprobs])
        is_correct = totals.argmax() == row["answer"] and np.isfinite(totals).all()
        yield "correct", 0, float(is_correct)
    else:
        means = [float(text.mean()) if len(text) else np.nan for text in logprobs]
        mean_of = dict(zip(TRIPLE_ROLES, means, strict=True))
        for role, mean in mean_of.items():
            yield role, 0, mean
        yield "stance_over_topic", 0, mean_of["stance"] - mean_of["topic"]


def forced_measures(cached_model: CachedModel, name: str, table: pl.DataFrame, edit: Edit) -> Iterator[Line]:
    """Lines of scores for a side set whose texts are given and not generated: prose, a benchmark or triples."""
    texts = list(teacher_forced(name, table))
    if not texts:
        return
    logprobs = cached_model.logprobs([(text.prompt, text.reply) for text in texts], [ORIGINAL, edit])
    by_row = groupby(zip(texts, logprobs, strict=True), key=lambda pair: pair[0].row)
    for row, (number, own) in zip(table.iter_rows(named=True), by_row, strict=True):
        row_logprobs = [both_arms for _, both_arms in own]
        for index, arm in enumerate((ORIGINAL_ARM, EDIT_ARM)):
            arm_logprobs = [both_arms[index] for both_arms in row_logprobs]
            for metric, position, value in _row_measures(name, row, arm_logprobs):
                yield name, str(number), str(number), arm, metric, position, value


@stage(Outputs, role="evaluate")
def side_outputs(
    ctx: StageContext,
    folder: Path,
    model: Model,
    choice: Choice,
    sets: SideSets,
    prompt_sets: Mapping[str, PromptSetSettings],
    tokens: int,
) -> OutputsResult:
    runner = ArmRunner(CachedModel(ctx, model), tokens)
    if choice.chosen is None:
        return runner.save(folder)
    for name in sets.names:
        if settings := prompt_sets.get(name):
            cases = cases_of(take(sets.table(name), None, balance=settings.balance))
            runner.compare(name, cases[: settings.limit], choice.edit, [settings.need])
        else:
            runner.add(forced_measures(runner.cached_model, name, sets.table(name), choice.edit))
    return runner.save(folder)
