"""Cache a split's residual stream, at every layer, in shards."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np
from jaxtyping import Float
from safetensors.numpy import save_file

from trimtab.core.artifact import Artifact
from trimtab.core.edit import ORIGINAL, Edit, Site
from trimtab.core.example import Example
from trimtab.core.hashing import Hashed
from trimtab.core.result import Result
from trimtab.methods.extractors import Contrast
from trimtab.model.spec import Pool, Reading
from trimtab.model.tokens import Encoder, Tokens
from trimtab.stages.arrays import Arrays
from trimtab.stages.defaults import reading_for
from trimtab.stages.model import Model
from trimtab.stages.overlapping import overlapped
from trimtab.stages.sets import Split
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_SHARD_BYTES = 2**26
_SHARD_EXAMPLES, _SHARD_SPANS = 128, 2048

Sided = tuple[Example, str | None]
"""An example, and where it is read at its answer, the other side's reply."""


class ShardResult(Result):
    not_finite: list[int]
    """For each layer, the number of examples with a NaN or an infinity."""
    tokens_read: dict[str, int]


class ActivationsResult(Result):
    examples: int
    layers: int
    pool: Pool
    positions: list[str]
    not_finite: list[int]
    tokens_read: list[tuple[str, int]]
    """The texts that were read most often, with their counts."""
    rendered: str
    """The first example, as the model saw it."""
    shards: list[str]


class Shard(Arrays):
    """Holds `layer.N` (examples by positions by width), `norms` and `labels`."""

    result: ShardResult
    file = "activations.safetensors"


@dataclass(frozen=True)
class Capture:
    """Which activations are read, and from which form of the model."""

    reading: Reading
    layers: tuple[int, ...] = ()
    """With none, every layer."""
    edit: Edit = ORIGINAL
    """Its `reply` scope is every token but the first."""
    untrained: bool = False
    site: Site = "residual"


def column(shards: Sequence[Shard], name: str, axis: int = 0) -> np.ndarray:
    return np.concatenate([shard[name] for shard in shards], axis)


class Activations(Artifact):
    """A split's activations. Its shards are artifacts of their own, so a rerun resumes at the first that is missing."""

    result: ActivationsResult
    shards: tuple[Shard, ...] = ()

    @property
    def positions(self) -> list[str]:
        return self.result.positions

    @property
    def reading(self) -> Reading:
        return Reading(pool=self.result.pool, tokens=len(self.positions))

    def at(self, layer: int, position: str) -> Float[np.ndarray, "examples width"]:
        """Reads one layer only."""
        return column(self.shards, f"layer.{layer}")[:, self.positions.index(position)]

    def contrast(self, layer: int, position: str) -> Contrast:
        return Contrast(self.at(layer, position), column(self.shards, "labels"))

    def residual_norms(self) -> Float[np.ndarray, " layers"]:
        return np.median(column(self.shards, "norms", axis=1), axis=1)


def tokens_read(encoder: Encoder, example: Example, other: str | None, reading: Reading) -> tuple[Tokens, list[range]]:
    from trimtab.backends.exact.capture import spans

    if reading.pool == "span" and example.span:
        sequence, span = encoder.spanned(example.reply, example.span)
        return sequence, [span]
    # A space or line break that ends a cell is a token of its own, and not the last word that is meant.
    reply = (example.reply.rstrip() if reading.pool == "last" else "") or example.reply
    sequence = encoder.encode(example.prompt, reply)
    return sequence, spans(sequence, reading, encoder.encode(example.prompt, other) if other else None)


@stage(Shard, role="prepare", cache=True)
def activation_shard(
    ctx: StageContext, folder: Path, model: Model, examples: Hashed[Sided], how: Capture
) -> ShardResult:
    from trimtab.backends.exact.capture import capture

    engine = model.engine(ctx, untrained=how.untrained)
    encoded = [tokens_read(engine.encoder, example, other, how.reading) for example, other in examples.items]
    sequences = [sequence for sequence, _ in encoded]
    if how.edit.steps:
        sequences = [replace(sequence, scope_start=1) for sequence in sequences]
    read = [spans for _, spans in encoded]
    captured = ctx.in_main_thread(lambda: capture(engine, sequences, read, how.layers, how.edit, how.site))

    layers = {f"layer.{at}": pooled for at, pooled in zip(how.layers or count(), captured.pooled, strict=False)}
    labels = np.array([example.label for example, _ in examples.items])
    save_file({**layers, "norms": captured.norms, "labels": labels}, folder / Shard.file)

    is_finite = np.isfinite(captured.pooled).all(axis=(2, 3))
    read_ids = [sequence.ids[spans[0].start : spans[-1].stop] for sequence, spans in encoded]
    read_texts = Counter(engine.encoder.decode(ids, special=True) for ids in read_ids)
    return ShardResult(not_finite=(~is_finite).sum(axis=1).tolist(), tokens_read=read_texts)


def sided(examples: Sequence[Example], reading: Reading) -> list[Sided]:
    first = {(example.id, example.label): example.reply for example in reversed(examples)}
    return [(e, first.get((e.id, not e.label)) if reading.pool == "answer" else None) for e in examples]


def shards_of(
    ctx: StageContext, model: Model, examples: Sequence[Example], how: Capture, part: slice = slice(None)
) -> list[Shard]:
    """The shards of these examples. `part` picks some of them, for one of a cluster's workers."""
    every = sided(examples, how.reading)
    layers = len(how.layers) or model.depth + 1
    bytes_per_example = 4 * layers * len(how.reading.positions) * model.width
    most = _SHARD_SPANS if how.reading.pool == "span" else _SHARD_EXAMPLES
    fitting = min(most, _SHARD_BYTES // bytes_per_example)
    size = max(2, fitting // 2 * 2)  # Even, so that a pair shares its prompt's pass.
    calls = [(model, Hashed(every[start : start + size]), how) for start in range(0, len(every), size)[part]]
    return overlapped(ctx, activation_shard, calls, "Caching activations")


@stage(Activations, role="prepare")
def activations(
    ctx: StageContext, folder: Path, model: Model, split: Split, reading: Reading, shards: list[Shard]
) -> ActivationsResult:
    first = split.examples[0]
    read: Counter[str] = Counter()
    for shard in shards:
        read.update(shard.result.tokens_read)
    assert reading.pool != "auto"
    return ActivationsResult(
        examples=len(split.examples),
        layers=len(shards[0].result.not_finite),
        pool=reading.pool,
        positions=reading.positions,
        not_finite=np.sum([shard.result.not_finite for shard in shards], axis=0).tolist(),
        tokens_read=read.most_common(5),
        rendered=model.encoder(ctx).render(first.prompt, first.reply),
        shards=[shard.identity for shard in shards],
    )


def capture_for(read: Reading, split: Split, site: Site) -> Capture:
    """How a study's `read` applies to a split."""
    return Capture(reading_for(read, split.result), site=site)


def cache_activations(ctx: StageContext, model: Model, split: Split, how: Capture) -> Activations:
    shards = shards_of(ctx, model, split.examples, how)
    cached = activations(ctx, model, split, how.reading, shards)
    cached.shards = tuple(shards)
    return cached


def cache_some_activations(ctx: StageContext, model: Model, split: Split, how: Capture, part: slice) -> None:
    shards_of(ctx, model, split.examples, how, part)
