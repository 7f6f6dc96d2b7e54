"""Measure fine-tuning data and checkpoints along the frozen edit's direction (Chen et al. 2025)."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from trimtab.core.artifact import Artifact
from trimtab.core.edit import ORIGINAL
from trimtab.core.errors import BadInput, listing
from trimtab.core.example import Example
from trimtab.core.files import Record
from trimtab.data.examples import examples_of
from trimtab.display.spreadsheet import write_csv
from trimtab.kinds.steer.selection import Choice
from trimtab.model.spec import Pool, Reading
from trimtab.stages.activations import Capture, shards_of
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import SAMPLES, HeldoutSplit, SideSets
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import auroc_interval, mean_interval

_RANKING = "ranking.csv"
_PROMPTS_AT_ONCE, _SHOWN, _PROMPTS = 512, 10, 256


def _along(cached_model: CachedModel, choice: Choice, examples: Sequence[Example], pool: Pool) -> np.ndarray:
    """In the unit of the edit's strength."""
    direction = choice.direction
    shards = shards_of(cached_model.ctx, cached_model.model, examples, Capture(Reading(pool=pool), (direction.layer,)))
    return np.concatenate([one[f"layer.{direction.layer}"][:, 0] @ direction.unit for one in shards]) / direction.norm


def require_replies(samples: pl.DataFrame) -> None:
    if lacking := samples.filter(pl.col("reply").is_null())["row"].to_list():
        source = samples["source"][0]
        raise BadInput(f"{source} has no reply in rows {listing(lacking)}. Name their column with `text`.")


def _ranking(cached_model: CachedModel, folder: Path, choice: Choice, table: pl.DataFrame, tokens: int) -> Record:
    """A sample pushes by how far its reply lies beyond the one that the model gives already."""
    examples = examples_of(table)
    parts = (examples[at : at + _PROMPTS_AT_ONCE] for at in range(0, len(examples), _PROMPTS_AT_ONCE))
    own = [
        reply for part in parts for reply in cached_model.replies([one.prompt for one in part], [ORIGINAL], tokens)[0]
    ]
    answered = [replace(example, reply=reply.text) for example, reply in zip(examples, own, strict=True)]
    given, usual = (_along(cached_model, choice, side, "reply") for side in (examples, answered))
    ranked = table.select("row", push=pl.Series(given - usual), projection=pl.Series(given))
    ranked = ranked.hstack(table.select("prompt", "reply")).sort("push", descending=True, maintain_order=True)
    write_csv(folder / _RANKING, ranked.columns, ranked.iter_rows())
    groups, labels = table["id"].to_list(), table["label"]
    scored = {
        name: auroc_interval(labels.to_numpy(), values, groups) if labels.n_unique() == 2 else None
        for name, values in (("auroc", given - usual), ("projection_auroc", given))
    }
    return scored | {
        "count": len(examples),
        "push": mean_interval(given - usual, groups),
        "top": ranked.head(_SHOWN).to_dicts(),
    }


def _shift(
    ctx: StageContext, checkpoint: Model, choice: Choice, prompts: Sequence[Example], before: np.ndarray
) -> Record:
    ctx.unload()
    shifts = _along(CachedModel(ctx, checkpoint), choice, prompts, "last") - before
    return {"shift": mean_interval(shifts, [one.group for one in prompts])}


# TODO(redesign) @stage(Artifact, version=0)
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
) -> Record:
    if not choice.chosen or choice.direction.vector.ndim > 1:
        return {
            "samples": None,
            "checkpoints": [],
            "remarks": ["Nothing was screened, since no single direction was chosen."],
        }
    cached_model = CachedModel(ctx, model)
    samples = _ranking(cached_model, folder, choice, sets.table(SAMPLES), tokens) if SAMPLES in sets.names else None
    prompts = [Example(case.id, case.group, case.prompt, "", False) for case in heldout.cases(1, _PROMPTS)]
    before = _along(cached_model, choice, prompts, "last") if checkpoints else np.zeros(0)
    shifts = [
        {"name": name} | _shift(ctx, one, choice, prompts, before) for name, one in zip(names, checkpoints, strict=True)
    ]
    return {"samples": samples, "checkpoints": shifts, "remarks": [], "attachments": [_RANKING] * bool(samples)}
