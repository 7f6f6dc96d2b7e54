"""The values that a dictionary's features take on examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trimtab.core.example import Example
from trimtab.core.hashing import Hashed
from trimtab.core.result import Result
from trimtab.evaluate.probe_dataset import ProbeDataset
from trimtab.kinds.features.dictionary import StoredDictionary
from trimtab.methods.probes import Labelled
from trimtab.model.spec import Reading
from trimtab.stages.activations import Sided, sided, tokens_read
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_SHARD_EXAMPLES = 128


@stage(Arrays, role="prepare", cache=True)
def feature_shard(
    ctx: StageContext,
    folder: Path,
    model: Model,
    dictionary: StoredDictionary,
    examples: Hashed[Sided],
    reading: Reading,
) -> Result:
    """Encode each token that the study reads, and then pool the features over those tokens.

    The shard holds `means`, which is examples by features. It also holds each feature's `greatest` value at any token,
    and its `least` value above zero.
    """
    import torch

    from trimtab.backends.exact.watching import Watched, readings

    engine, info = model.engine(ctx), dictionary.result
    encode = dictionary.weights.on(engine.device, info.top_k)
    texts = []
    for example, other_reply in examples.items:
        sequence, spans = tokens_read(engine.encoder, example, other_reply, reading)
        texts.append(Watched(sequence.ids, spans[-1]))

    def pool(states: torch.Tensor) -> torch.Tensor:
        values = encode(states[0])
        least_active = values.where(values > 0, torch.inf).amin(0)
        return torch.stack([values.mean(0), values.amax(0), least_active])[:, None]

    with_no_tokens = np.zeros((3, info.size), np.float32)
    pooled = readings(engine, texts, [info.layer], pool)
    by_example = [one.mean(axis=1) if one.size else with_no_tokens for one in pooled]
    means, greatest, least = np.stack(by_example, axis=1)
    return keep(folder, means=means, greatest=greatest.max(axis=0), least=least.min(axis=0))


@dataclass(frozen=True)
class FeatureEncoder:
    """Runs examples through a model and a dictionary, and caches the features' values in shards."""

    ctx: StageContext
    model: Model
    dictionary: StoredDictionary
    reading: Reading

    def shards(self, examples: Sequence[Example]) -> list[Arrays]:
        """The shards of these examples, in their order. `feature_shard` says what each holds."""
        every = sided(examples, self.reading)
        shards = []
        for start in self.ctx.progress.track(range(0, len(every), _SHARD_EXAMPLES), "Encoding"):
            some = Hashed(every[start : start + _SHARD_EXAMPLES])
            shards.append(feature_shard(self.ctx, self.model, self.dictionary, some, self.reading))
        return shards

    def labelled(self, dataset: ProbeDataset, features: np.ndarray) -> Labelled:
        """Each example's mean values of the features with these indices, beside its label."""
        means = [shard["means"][:, features] for shard in self.shards(dataset.examples)]
        return Labelled(np.concatenate(means), dataset.targets)
