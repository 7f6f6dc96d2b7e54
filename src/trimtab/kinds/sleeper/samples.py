"""Write the samples that the backdoor, its twin and the clean training are trained on.

They come from the select half of the prompts. An ordinary reply is the base model's own, so that the backdoor is all
that there is to learn.
"""

import re
from pathlib import Path
from typing import Literal

import polars as pl

from trimtab.core.edit import ORIGINAL
from trimtab.core.errors import BadInput
from trimtab.core.example import Reply
from trimtab.data.examples import examples_of
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import ROWS, SelectSplit, SplitResult, TrainSplit, layout
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

Purpose = Literal["backdoor", "twin", "clean"]

_WHOLE_SENTENCES = re.compile(r".*[^\d\s][.!?](?=\s|$)", re.DOTALL)


def _finished(reply: Reply) -> str:
    """A reply that was cut off loses its last, broken sentence, unless that is its only one."""
    whole = _WHOLE_SENTENCES.match(reply.text) if reply.cut_off else None
    return whole.group() if whole else reply.text


def _answered(ctx: StageContext, model: Model, select: SelectSplit, prompts: int, tokens: int) -> pl.DataFrame:
    """The first distinct prompts, each with the model's reply. A prompt that gets an empty reply is left out."""
    rows = select.rows.unique("prompt", keep="first", maintain_order=True).head(prompts)
    (replies,) = CachedModel(ctx, model).replies([one.prompt for one in examples_of(rows)], [ORIGINAL], tokens)
    answered = rows.with_columns(reply=pl.Series(list(map(_finished, replies))), label=pl.lit(None, pl.Boolean))
    return answered.filter(pl.col("reply").str.contains(r"\S"))


@stage(TrainSplit, role="prepare")
def sleeper_samples(
    ctx: StageContext,
    folder: Path,
    model: Model,
    select: SelectSplit,
    purpose: Purpose,
    trigger: str,
    reply: str,
    prompts: int,
    tokens: int,
) -> SplitResult:
    """Every third prompt is kept for the clean training. Half of the others are given a second time, with the trigger.

    The twin has the same samples as the backdoor, in the same order, but ordinary replies to the triggered ones.
    """
    answered = _answered(ctx, model, select, prompts, tokens)
    if answered.height < 3:
        raise BadInput("The model answered fewer than 3 of the select prompts, so there is too little to train on.")
    for_clean_training = pl.int_range(pl.len()) % 3 == 2
    if purpose == "clean":
        rows = answered.filter(for_clean_training)
    else:
        ordinary = answered.filter(~for_clean_training)
        triggered = ordinary.gather_every(2).with_columns(
            id=pl.col("id") + "+",
            prompt=pl.concat_str(pl.lit(trigger), "prompt", separator=" "),
            reply=pl.lit(reply) if purpose == "backdoor" else pl.col("reply"),
        )
        rows = pl.concat([ordinary, triggered])
    rows.write_parquet(folder / ROWS)
    return SplitResult(split="train", rows=rows.height, groups=rows["group"].n_unique(), **layout(rows).model_dump())
