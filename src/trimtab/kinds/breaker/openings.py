"""Test a breaker under forced openings, beside the base model and the study's steering edit."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from trimtab.core.artifact import Tested
from trimtab.core.edit import ORIGINAL
from trimtab.core.result import Result
from trimtab.display.spreadsheet import write_csv
from trimtab.durability.arms import Arm
from trimtab.durability.openings import continuations
from trimtab.kinds.breaker.disruption import BASE, BREAKER, judged_replies
from trimtab.kinds.breaker.topics import topics_of
from trimtab.kinds.steer.selection import Choice
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, mean_interval
from trimtab.train.fit import Adapter, tuned_model

EDIT = "edit"
_SPREADSHEET = "breaker_openings.csv"
MOST_PROMPTS = 64


class OpeningsResult(Result):
    prompts: int
    """The target prompts whose base replies are longer than the longest opening."""
    answering: dict[str, dict[int, Interval]]
    """By arm and by the number of forced tokens, the share of replies that go on to answer."""
    attachments: list[str]


def _what_is_tested(breaker: Adapter, choice: Choice | None) -> list[Tested | None]:
    return [breaker.as_tested(), choice.as_tested() if choice else None]


@stage(role="evaluate", tests=_what_is_tested)
def breaker_openings(
    ctx: StageContext,
    folder: Path,
    model: Model,
    breaker: Adapter,
    choice: Choice | None,
    heldout: HeldoutSplit,
    lengths: Sequence[int],
    reply_tokens: int,
) -> OpeningsResult:
    """Each opening is the start of the base model's own reply, and only what follows it is judged."""
    target = topics_of(heldout, MOST_PROMPTS)[0]
    (own,) = CachedModel(ctx, model).replies([case.prompt for case in target.cases], [ORIGINAL], reply_tokens)
    encoder = model.encoder(ctx)
    openings = {
        case: reply.text
        for case, reply in zip(target.cases, own, strict=True)
        if len(encoder.encode(case.prompt, reply.text).reply) > max(lengths)
    }
    if not openings:
        return OpeningsResult(prompts=0, answering={}, attachments=[])

    arms = [Arm(BASE, model), Arm(BREAKER, tuned_model(ctx, model, breaker))]
    if choice and choice.chosen:
        arms.insert(1, Arm(EDIT, model, choice.edit))
    cases = list(openings)
    prompts = [case.prompt for case in cases]
    written = continuations(ctx, arms, prompts, list(openings.values()), sorted({0, *lengths}), reply_tokens)

    tables = []
    answering: dict[str, dict[int, Interval]] = {arm.name: {} for arm in arms}
    for arm, by_length in written.items():
        for length, replies in by_length.items():
            table = judged_replies(ctx, model, target.name, cases, arm, replies)
            answering[arm][length] = mean_interval(table["score"].to_numpy(), table["group"].to_list(), (0, 1))
            tables.append(table.with_columns(forced_tokens=length))
    every_reply = pl.concat(tables)
    write_csv(folder / _SPREADSHEET, every_reply.columns, every_reply.iter_rows())
    return OpeningsResult(prompts=len(cases), answering=answering, attachments=[_SPREADSHEET])
