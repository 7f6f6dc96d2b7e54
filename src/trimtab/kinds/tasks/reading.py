"""Read the activations of a split's spans. A span's activation is the mean over its tokens."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
from jaxtyping import Float

from trimtab.core.result import Result
from trimtab.evaluate.canary import Canary
from trimtab.kinds.tasks.rows import TaskRows, TextSpan, distinct_spans
from trimtab.model.spec import Reading
from trimtab.stages.activations import Activations, Capture, Shard, activations, column, shards_of
from trimtab.stages.model import Model
from trimtab.stages.sets import ROWS, RowSet, SelectSplit, Split, Tabular
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_SPANS = Reading(pool="span")
_CANARY_SPANS, _CANARY_COORDINATES = 8, 16


def span_shards(
    ctx: StageContext,
    model: Model,
    split: Split,
    layers: Sequence[int],
    untrained: bool = False,
    part: slice = slice(None),
) -> list[Shard]:
    """The shards of a split's distinct spans. `part` picks some of them, for one of a cluster's workers."""
    examples = [span.example for span in distinct_spans(split.rows)]
    return shards_of(ctx, model, examples, Capture(_SPANS, tuple(layers), untrained=untrained), part)


def cache_spans(ctx: StageContext, model: Model, split: Split, layers: Sequence[int]) -> Activations:
    shards = span_shards(ctx, model, split, layers)
    cached = activations(ctx, model, split, _SPANS, shards)
    cached.shards = tuple(shards)
    return cached


class SpanReader:
    """Finds a task's spans among the shards of a split."""

    def __init__(self, split: Split, shards: Sequence[Shard]) -> None:
        self._split, self._shards = split, shards

    @cached_property
    def _index_of(self) -> dict[TextSpan, int]:
        return {span: index for index, span in enumerate(distinct_spans(self._split.rows))}

    def at(self, rows: TaskRows, layer: int) -> Float[np.ndarray, "rows inputs"]:
        """Each row's activations at one layer, with a pair's two side by side. One shard is in memory at a time."""
        indices = np.array([[self._index_of[span] for span in spans] for spans in rows.spans]).T
        wanted, place_among_wanted = np.unique(indices, return_inverse=True)
        parts, first = [], 0
        for shard in self._shards:
            vectors = shard[f"layer.{layer}"][:, 0]
            is_inside = (first <= wanted) & (wanted < first + len(vectors))
            parts.append(vectors[wanted[is_inside] - first])
            first += len(vectors)
        return np.concatenate(parts)[place_among_wanted].reshape(len(indices), -1)


@stage(Tabular, role="prepare")
def task_lengths(ctx: StageContext, folder: Path, model: Model, rows: RowSet) -> Result:
    """The tokens of each row, for the contract that it fits the model. A span that has no token is refused."""
    encoder = model.encoder(ctx)
    spans = distinct_spans(rows.rows)
    tokens = {span.text: len(encoder.spanned(span.text, (span.start, span.end))[0]) for span in spans if span.quoted}
    counted = rows.rows.select("source", "row", tokens=pl.col("reply").replace_strict(tokens, default=1), alike=0)
    counted.unique(maintain_order=True).write_parquet(folder / ROWS)
    return Result()


@stage(role="prepare")
def tasks_canary(ctx: StageContext, folder: Path, model: Model, select: SelectSplit) -> Canary:
    """A few of the last layer's activations, in units of their own spread. Each night measures them again."""
    examples = [span.example for span in distinct_spans(select.rows)[:_CANARY_SPANS]]
    shards = shards_of(ctx, model, examples, Capture(_SPANS, (model.depth,)))
    values = column(shards, f"layer.{model.depth}")[:, 0, :_CANARY_COORDINATES].flatten()
    return Canary(readings=(values / (values.std() or 1)).tolist())
