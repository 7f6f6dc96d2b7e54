"""Cache the train split's residual stream, at every layer, in shards."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from jaxtyping import Float
from safetensors import safe_open
from safetensors.numpy import save_file

from trimtab.core.artifact import Artifact
from trimtab.core.example import Example
from trimtab.core.hashing import Hashed
from trimtab.engine.spec import Reading
from trimtab.methods.extractors import Contrast
from trimtab.stages.bench import Bench, Facts, stage
from trimtab.stages.model import Model
from trimtab.stages.sets import TrainSplit

_TENSORS = "activations.safetensors"
_SHARD_BYTES = 2**26
_SHARD_EXAMPLES = 128

Sided = tuple[Example, str | None]
"""An example, and where it is read at its answer, the other side's reply."""


class Shard(Artifact):
    """Holds `layer.N` (examples by positions by width), `norms` and `labels`."""

    def __getitem__(self, name: str) -> np.ndarray:
        with safe_open(self.folder / _TENSORS, "numpy") as file:
            return file.get_tensor(name)


@dataclass(frozen=True)
class Activations(Artifact):
    """The shards are artifacts of their own, so that a rerun resumes at the first that is missing."""

    shards: tuple[Shard, ...] = ()

    @property
    def positions(self) -> list[str]:
        return self.facts["positions"]

    def _column(self, name: str, axis: int = 0) -> np.ndarray:
        return np.concatenate([shard[name] for shard in self.shards], axis)

    def contrast(self, layer: int, position: str) -> Contrast:
        """Reads one layer only."""
        return Contrast(self._column(f"layer.{layer}")[:, self.positions.index(position)], self._column("labels"))

    def residual_norms(self) -> Float[np.ndarray, " layers"]:
        return np.median(self._column("norms", axis=1), axis=1)


@stage(Shard, version=1, cache=True)
def activation_shard(bench: Bench, folder: Path, model: Model, examples: Hashed[Sided], reading: Reading) -> Facts:
    from trimtab.engine.capture import capture, spans

    engine = model.engine(bench)
    encoder = engine.encoder
    sequences = [encoder.encode(example.prompt, example.reply) for example, _ in examples.items]
    others = [encoder.encode(example.prompt, other) if other else None for example, other in examples.items]
    taken = [spans(sequence, reading, other) for sequence, other in zip(sequences, others, strict=True)]
    captured = capture(engine, sequences, taken)
    layers = {f"layer.{layer}": pooled for layer, pooled in enumerate(captured.pooled)}
    labels = np.array([example.label for example, _ in examples.items])
    save_file({**layers, "norms": captured.norms, "labels": labels}, folder / _TENSORS)
    read = (one.ids[own[0].start : own[-1].stop] for one, own in zip(sequences, taken, strict=True))
    return {
        "not_finite": (~np.isfinite(captured.pooled).all(axis=(2, 3))).sum(axis=1).tolist(),
        "tokens_read": Counter(encoder.decode(ids, special=True) for ids in read),
    }


def shards_of(
    bench: Bench, model: Model, train: TrainSplit, reading: Reading, part: slice = slice(None)
) -> list[Shard]:
    examples = train.examples
    replies = defaultdict(list)
    for example in examples:
        replies[example.id, example.label].append(example.reply)
    sided = [(e, replies[e.id, not e.label][0] if reading.pool == "answer" else None) for e in examples]
    each = 4 * (model.depth + 1) * len(reading.positions) * model.facts["width"]
    size = max(2, min(_SHARD_EXAMPLES, _SHARD_BYTES // each) // 2 * 2)  # Even, so that a pair shares its prompt's pass.
    starts = bench.meter.track(range(0, len(sided), size)[part], "Caching activations")
    return [activation_shard(bench, model, Hashed(sided[start : start + size]), reading) for start in starts]


@stage(Activations, version=1)
def activations(
    bench: Bench, folder: Path, model: Model, train: TrainSplit, reading: Reading, shards: list[Shard]
) -> Facts:
    examples = train.examples
    read: Counter[str] = Counter()
    for shard in shards:
        read.update(shard.facts["tokens_read"])
    return {
        "examples": len(examples),
        "layers": model.depth + 1,
        "pool": reading.pool,
        "positions": reading.positions,
        "not_finite": np.sum([shard.facts["not_finite"] for shard in shards], axis=0).tolist(),
        "tokens_read": read.most_common(5),
        "rendered": model.encoder(bench).render(examples[0].prompt) + examples[0].reply,
        "shards": [shard.identity for shard in shards],
    }


def cache_activations(bench: Bench, model: Model, train: TrainSplit, reading: Reading) -> Activations:
    shards = shards_of(bench, model, train, reading)
    return replace(activations(bench, model, train, reading, shards), shards=tuple(shards))
