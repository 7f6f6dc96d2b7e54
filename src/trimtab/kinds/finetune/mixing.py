"""Mix the samples of each fine-tune that tests screening, and find each sample's push before any is trained on."""

from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl
from jaxtyping import Float

from trimtab.core.artifact import Tested
from trimtab.core.errors import BadInput
from trimtab.core.result import Result
from trimtab.data.examples import examples_of
from trimtab.kinds.finetune.protection import Method
from trimtab.kinds.steer.controls import random_directions
from trimtab.kinds.steer.screening import axis_of, pushes_along
from trimtab.kinds.steer.selection import Choice
from trimtab.methods.operations import Operation
from trimtab.stages.activations import Activations
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.directions import Directions
from trimtab.stages.model import Model
from trimtab.stages.sets import ROWS, SplitResult, TrainSplit, layout
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

Dropping = Literal["flagged", "random"]

IN_POOL = "in_pool"
"""The column of a mixture that gives each sample's row in the pool."""

_POOL_FACTOR = 2
"""The pool has up to this many times the samples of one fine-tune from each file, so that seeds draw different ones."""


def _as_split(folder: Path, rows: pl.DataFrame) -> SplitResult:
    rows.write_parquet(folder / ROWS)
    return SplitResult(split="train", rows=rows.height, groups=rows["group"].n_unique(), **layout(rows).model_dump())


def require_enough(with_trait: TrainSplit, clean: TrainSplit, size: int) -> None:
    """Refuse files that cannot fill a fine-tune by themselves, as they must at the doses 0 and 1."""
    for key, rows in (("samples", with_trait.rows), ("screening.clean", clean.rows)):
        if rows.height < size:
            raise BadInput(
                f"`finetune.{key}` has {rows.height} samples in its train split, and each mixture needs {size}. "
                "Add samples, or lower `finetune.screening.samples`."
            )


@stage(TrainSplit, role="prepare")
def sample_pool(ctx: StageContext, folder: Path, with_trait: TrainSplit, clean: TrainSplit, size: int) -> SplitResult:
    """The samples with the trait, which have a true `label`, and then as many clean ones."""
    each = min(_POOL_FACTOR * size, with_trait.rows.height, clean.rows.height)
    halves = [
        split.rows.head(each).with_columns(id=pl.format("{} {}", pl.lit(label), "id"), label=pl.lit(label))
        for label, split in ((True, with_trait), (False, clean))
    ]
    return _as_split(folder, pl.concat(halves, how="diagonal_relaxed").with_row_index(IN_POOL))


class PushesResult(Result):
    layer: int | None
    """The direction's layer, or None where the study chose no single direction."""


class Pushes(Arrays):
    """The push of each sample in the pool. The trait's direction is the first, and the others are random."""

    result: PushesResult

    @property
    def by_sample(self) -> Float[np.ndarray, "samples directions"]:
        return self["pushes"]

    @property
    def axes(self) -> Float[np.ndarray, "width directions"]:
        return self["axes"]

    def as_tested(self) -> Tested | None:
        return None if self.result.layer is None else Tested("screening test", self.identity)


@stage(Pushes, role="fit")
def sample_pushes(
    ctx: StageContext,
    folder: Path,
    model: Model,
    pool: TrainSplit,
    choice: Choice,
    directions: Directions,
    activations: Activations,
    steering: Operation,
    tokens: int,
    random: int,
    seed: int,
) -> PushesResult:
    """The push is that of `screen.samples`, with the direction turned toward the trait."""
    if not choice.chosen or choice.direction.vector.ndim > 1:
        return PushesResult(layer=None)
    real = choice.direction
    rivals = random_directions(real, activations, directions, random, seed)
    axes = Method("steer", None, steering).side_of_the_trait(choice) * np.stack([*map(axis_of, [real, *rivals])], 1)
    keep(folder, axes=axes, pushes=pushes_along(ctx, model, real.layer, axes, examples_of(pool.rows), tokens))
    return PushesResult(layer=real.layer)


@stage(TrainSplit, role="prepare")
def mixture(ctx: StageContext, folder: Path, pool: TrainSplit, size: int, dose: float, seed: int) -> SplitResult:
    """With one seed, a higher dose only replaces some clean samples, each by the one in its place in the other file."""
    random, each = np.random.default_rng(seed), pool.rows.height // 2
    places = random.permutation(each)[:size]
    is_clean = np.arange(size) >= round(dose * size)
    return _as_split(folder, pool.rows[places + each * is_clean])


@stage(TrainSplit, role="prepare")
def after_dropping(
    ctx: StageContext, folder: Path, mixed: TrainSplit, pushes: Pushes, dropping: Dropping, count: int, seed: int
) -> SplitResult:
    """Leave out the samples with the greatest push, or as many at random."""
    if dropping == "flagged" and pushes.result.layer is not None:
        dropped = np.argsort(-pushes.by_sample[mixed.rows[IN_POOL].to_numpy(), 0], kind="stable")[:count]
    else:
        dropped = np.random.default_rng([seed, count]).permutation(mixed.rows.height)[:count]
    return _as_split(folder, mixed.rows.filter(~pl.int_range(pl.len()).is_in(dropped.tolist())))
