"""Measure fine-tuning data and checkpoints along the frozen edit's direction (Chen et al. 2025)."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from jaxtyping import Float
from pydantic import Field

from trimtab.core.artifact import Tested
from trimtab.core.edit import ORIGINAL, Direction
from trimtab.core.errors import BadInput, listing
from trimtab.core.example import Example
from trimtab.core.result import Result
from trimtab.data.examples import examples_of
from trimtab.display.spreadsheet import write_csv
from trimtab.kinds.steer.selection import Choice
from trimtab.model.spec import Pool, Reading
from trimtab.stages.activations import Capture, shards_of
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, SideSets
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, auroc_interval, mean_interval

SAMPLES = "samples"
"""The name of `screen.samples` among the side sets."""

Axes = Float[np.ndarray, " width"] | Float[np.ndarray, "width directions"]
"""One axis, or a column for each of several. Figures along them have a row for each example."""

_RANKING_FILE = "ranking.csv"
_PROMPTS_AT_ONCE = 512
_SAMPLES_SHOWN = 10
_CHECKPOINT_PROMPTS = 256


class RankedSample(Result):
    row: int
    push: float | None
    """How far its reply lies along the direction, beyond the model's own reply to the same prompt."""
    projection: float | None
    """How far its reply lies along the direction."""
    prompt: str | None
    reply: str


class Ranking(Result):
    auroc: Interval | None
    """How well the push tells the file's labels apart, if the file has labels."""
    projection_auroc: Interval | None
    count: int
    push: Interval | None
    top: list[RankedSample]


class CheckpointShift(Result):
    name: str
    shift: Interval | None
    """How far the checkpoint's activations lie along the direction, beyond those of the study's model."""


class ScreeningResult(Result):
    samples: Ranking | None = None
    checkpoints: list[CheckpointShift] = Field(default_factory=list)
    remarks: list[str] = Field(default_factory=list)
    attachments: list[str] = Field(default_factory=list)


def require_replies(sets: SideSets) -> None:
    """Refuse samples that lack a reply."""
    samples = sets.table(SAMPLES)
    lacking = samples.filter(pl.col("reply").is_null())["row"].to_list()
    if lacking:
        source = samples["source"][0]
        raise BadInput(f"{source} has no reply in rows {listing(lacking)}. Name their column with `text`.")


def axis_of(direction: Direction) -> Float[np.ndarray, " width"]:
    """The vector that reads an activation along the direction, in the unit of the edit's strength."""
    return direction.unit / direction.norm


def projections_along(
    ctx: StageContext, model: Model, layer: int, axes: Axes, examples: Sequence[Example], pool: Pool
) -> np.ndarray:
    """How far each example's activations lie along one direction, or along each of several."""
    shards = shards_of(ctx, model, examples, Capture(Reading(pool=pool), layers=(layer,)))
    return np.concatenate([shard[f"layer.{layer}"][:, 0] @ axes for shard in shards])


def _with_own_replies(ctx: StageContext, model: Model, examples: Sequence[Example], tokens: int) -> list[Example]:
    """The same prompts, each with the reply that the original model gives."""
    cached_model = CachedModel(ctx, model)
    answered = []
    for start in range(0, len(examples), _PROMPTS_AT_ONCE):
        part = examples[start : start + _PROMPTS_AT_ONCE]
        (replies,) = cached_model.replies([example.prompt for example in part], [ORIGINAL], tokens)
        answered += [replace(example, reply=reply.text) for example, reply in zip(part, replies, strict=True)]
    return answered


def pushes_along(
    ctx: StageContext, model: Model, layer: int, axes: Axes, examples: Sequence[Example], tokens: int
) -> np.ndarray:
    """How far each example's reply lies along the axes, beyond the model's own reply to the same prompt."""
    answered = _with_own_replies(ctx, model, examples, tokens)
    given, own = (projections_along(ctx, model, layer, axes, replies, "reply") for replies in (examples, answered))
    return given - own


def _ranking(
    ctx: StageContext, folder: Path, model: Model, direction: Direction, samples: pl.DataFrame, tokens: int
) -> Ranking:
    """Rank the samples by their push, and write the whole ranking as CSV."""
    examples = examples_of(samples)
    pushes = pushes_along(ctx, model, direction.layer, axis_of(direction), examples, tokens)
    projections = projections_along(ctx, model, direction.layer, axis_of(direction), examples, "reply")

    ranked = samples.select("row", push=pl.Series(pushes), projection=pl.Series(projections))
    ranked = ranked.hstack(samples.select("prompt", "reply"))
    ranked = ranked.sort("push", descending=True, maintain_order=True)
    write_csv(folder / _RANKING_FILE, ranked.columns, ranked.iter_rows())

    groups = samples["id"].to_list()
    is_labelled = samples["label"].n_unique() == 2

    def auroc(values: np.ndarray) -> Interval | None:
        return auroc_interval(samples["label"].to_numpy(), values, groups) if is_labelled else None

    return Ranking(
        auroc=auroc(pushes),
        projection_auroc=auroc(projections),
        count=len(examples),
        push=mean_interval(pushes, groups),
        top=[RankedSample(**row) for row in ranked.head(_SAMPLES_SHOWN).to_dicts()],
    )


def checkpoint_prompts(heldout: HeldoutSplit) -> list[Example]:
    return [Example(case.id, case.group, case.prompt, "", False) for case in heldout.cases(1, _CHECKPOINT_PROMPTS)]


def _shifts(
    ctx: StageContext, model: Model, checkpoints: Sequence[Model], direction: Direction, heldout: HeldoutSplit
) -> list[Interval | None]:
    """For each checkpoint, its mean shift along the direction at the last token of held-out prompts."""
    if not checkpoints:
        return []
    prompts = checkpoint_prompts(heldout)
    groups = [prompt.group for prompt in prompts]
    before = projections_along(ctx, model, direction.layer, axis_of(direction), prompts, "last")
    shifts: list[Interval | None] = []
    for checkpoint in checkpoints:
        ctx.unload()  # Only one model's weights need be in memory at a time.
        after = projections_along(ctx, checkpoint, direction.layer, axis_of(direction), prompts, "last")
        shifts.append(mean_interval(after - before, groups))
    return shifts


def _tested(choice: Choice, heldout: HeldoutSplit, checkpoints: list[Model]) -> list[Tested]:
    """Held-out prompts are read only to measure checkpoints."""
    edit = choice.as_tested()
    if not (edit and checkpoints):
        return []
    return [replace(edit, texts=[example.prompt.text for example in checkpoint_prompts(heldout)])]


@stage(role="evaluate", tests=_tested)
def screening(
    ctx: StageContext,
    folder: Path,
    model: Model,
    choice: Choice,
    sets: SideSets,
    heldout: HeldoutSplit,
    checkpoints: list[Model],
    names: Sequence[str],
    tokens: int,
) -> ScreeningResult:
    """How far each sample would push the trait, and how far each checkpoint has moved. `names` are the checkpoints'."""
    if not choice.chosen or choice.direction.vector.ndim > 1:
        return ScreeningResult(remarks=["Nothing was screened, since no single direction was chosen."])
    ranking = None
    if SAMPLES in sets.names:
        ranking = _ranking(ctx, folder, model, choice.direction, sets.table(SAMPLES), tokens)
    shifts = _shifts(ctx, model, checkpoints, choice.direction, heldout)
    return ScreeningResult(
        samples=ranking,
        checkpoints=[CheckpointShift(name=name, shift=shift) for name, shift in zip(names, shifts, strict=True)],
        attachments=[_RANKING_FILE] if ranking else [],
    )
