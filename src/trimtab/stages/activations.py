"""Cache the train split's residual stream, at every layer, in shards."""

from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from jaxtyping import Float
from safetensors import safe_open
from safetensors.numpy import save_file

from trimtab.core.store import Artifact
from trimtab.engine.spec import Reading
from trimtab.engine.tokens import Tokens
from trimtab.methods.extractors import Contrast
from trimtab.stages.bench import Bench, Facts, stage
from trimtab.stages.model import Model
from trimtab.stages.sets import TrainSplit

_SHARD_BYTES = 2**26
_SHARD_EXAMPLES = 128


class Activations(Artifact):
    """Each shard holds `layer.N` (examples by positions by width), `norms` and `labels`, in the split's order."""

    @property
    def positions(self) -> list[str]:
        return self.facts["positions"]

    def _column(self, name: str, axis: int = 0) -> np.ndarray:
        parts = []
        for shard in sorted(file for file in self.files if file.startswith("shard")):
            with safe_open(self.folder / shard, "numpy") as file:
                parts.append(file.get_tensor(name))
        return np.concatenate(parts, axis)

    def contrast(self, layer: int, position: str) -> Contrast:
        """Reads one layer only."""
        return Contrast(self._column(f"layer.{layer}")[:, self.positions.index(position)], self._column("labels"))

    def residual_norms(self) -> Float[np.ndarray, " layers"]:
        return np.median(self._column("norms", axis=1), axis=1)


@stage(Activations, version=1)
def activations(bench: Bench, folder: Path, model: Model, train: TrainSplit, reading: Reading) -> Facts:
    from trimtab.engine.capture import capture, spans

    engine, examples = model.engine(bench), train.examples
    sides = defaultdict(list)
    for example in examples:
        sides[example.id, example.label].append(example)
    each = 4 * (engine.depth + 1) * len(reading.positions) * engine.width
    size = max(2, min(_SHARD_EXAMPLES, _SHARD_BYTES // each) // 2 * 2)  # Even, so that a pair shares its prompt's pass.
    not_finite = np.zeros(engine.depth + 1, dtype=int)
    read: Counter[str] = Counter()
    for start in bench.meter.track(range(0, len(examples), size), "Caching activations"):
        shard = examples[start : start + size]
        sequences = [engine.encoder.encode(example.prompt, example.reply) for example in shard]
        others: list[Tokens | None] = [None] * len(shard)
        if reading.pool == "answer":
            others = [engine.encoder.encode(e.prompt, sides[e.id, not e.label][0].reply) for e in shard]
        taken = [spans(sequence, reading, other) for sequence, other in zip(sequences, others, strict=True)]
        captured = capture(engine, sequences, taken)
        not_finite += (~np.isfinite(captured.pooled).all(axis=(2, 3))).sum(axis=1)
        for sequence, own in zip(sequences, taken, strict=True):
            read[engine.encoder.decode(sequence.ids[own[0].start : own[-1].stop], special=True)] += 1
        read = Counter(dict(read.most_common(1000)))
        layers = {f"layer.{layer}": pooled for layer, pooled in enumerate(captured.pooled)}
        labels = np.array([example.label for example in shard])
        save_file(
            {**layers, "norms": captured.norms, "labels": labels}, folder / f"shard-{start // size:06}.safetensors"
        )
    return {
        "examples": len(examples),
        "layers": engine.depth + 1,
        "pool": reading.pool,
        "positions": reading.positions,
        "not_finite": not_finite.tolist(),
        "tokens_read": read.most_common(5),
        "rendered": engine.encoder.render(examples[0].prompt) + examples[0].reply,
    }
