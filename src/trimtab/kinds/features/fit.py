"""Rank a dictionary's features by the contrast, and hold probes on them against plain ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from trimtab.core.artifact import Artifact
from trimtab.core.edit import GREATEST_ACTIVATION, Feature
from trimtab.core.errors import BadInput
from trimtab.core.example import Example
from trimtab.core.files import Record
from trimtab.core.hashing import Hashed
from trimtab.data.examples import take
from trimtab.display.figures import interval
from trimtab.evaluate.probe_dataset import ProbeDataset
from trimtab.evaluate.probe_scores import output_lines, probe_criteria, scored
from trimtab.methods.dictionary import Dictionary, Saved
from trimtab.methods.probes import BINARY, Labelled, Linear, tuned
from trimtab.model.spec import Reading
from trimtab.stages.activations import Activations, Capture, Sided, sided, tokens_read
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.directions import Directions, save_directions
from trimtab.stages.model import Model
from trimtab.stages.sets import SHIFTED, HeldoutSplit, SelectSplit, SideSets, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import placebo_p
from trimtab.stats.scores import SCORES_FILE, table_of
from trimtab.stats.verdict import judged

_FILE, _HELDOUT = "dictionary.safetensors", "heldout"
_EXAMPLES_AT_ONCE, _PERMUTATIONS, _POOR_FIT = 128, 99, 0.5
_SIZES = (1, 16, 128)


class StoredDictionary(Artifact):
    @cached_property
    def tensors(self) -> Dictionary:
        return Dictionary(**load_file(self.folder / _FILE))


# TODO(redesign) @stage(StoredDictionary, version=0)
def dictionary(ctx: StageContext, folder: Path, saved: Saved) -> Record:
    tensors, facts = saved.read()
    save_file({name: np.ascontiguousarray(one, np.float32) for name, one in vars(tensors).items()}, folder / _FILE)
    return facts


# TODO(redesign) @stage(Arrays, version=0, cache=True)
def feature_shard(
    ctx: StageContext, folder: Path, model: Model, stored: StoredDictionary, examples: Hashed[Sided], reading: Reading
) -> Record:
    """Each token is encoded, and the features are then pooled as the study pools activations."""
    import torch

    from trimtab.backends.exact.watching import Watched, readings

    engine = model.engine(ctx)
    encode, texts = stored.tensors.on(engine.device, stored.facts["most"]), []
    for sequence, spans in (tokens_read(engine.encoder, *one, reading) for one in examples.items):
        texts.append(Watched(sequence.ids, spans[-1]))

    def pool(states: torch.Tensor) -> torch.Tensor:
        values = encode(states[0])
        return torch.stack([values.mean(0), values.amax(0), values.where(values > 0, torch.inf).amin(0)])[:, None]

    nothing = np.zeros((3, 1, stored.facts["size"]), np.float32)
    found = np.stack(
        [(one if one.size else nothing).mean(1) for one in readings(engine, texts, [stored.facts["layer"]], pool)], 1
    )
    return keep(folder, means=found[0], greatest=found[1].max(axis=0), least=found[2].min(axis=0))


@dataclass(frozen=True)
class _Encoding:
    cached_model: CachedModel
    stored: StoredDictionary
    reading: Reading

    def shards(self, examples: Sequence[Example]) -> list[Arrays]:
        ctx, every = self.cached_model.ctx, sided(examples, self.reading)
        return [
            feature_shard(
                ctx, self.cached_model.model, self.stored, Hashed(every[at : at + _EXAMPLES_AT_ONCE]), self.reading
            )
            for at in ctx.progress.track(range(0, len(every), _EXAMPLES_AT_ONCE), "Encoding")
        ]

    def some(self, side: ProbeDataset, features: np.ndarray) -> Labelled:
        return Labelled(np.concatenate([one["means"][:, features] for one in self.shards(side.examples)]), side.targets)


def _feature(tensors: Dictionary, layer: int, index: int, greatest: float, least: float | None) -> Feature:
    """Measured in the length that it writes."""
    length = float(np.linalg.norm(tensors.decoder[index]))
    read = length * tensors.encoder[:, index]
    centre = -length * tensors.bias[index] * read / (read @ read)
    threshold = length * float(tensors.threshold[index] if least is None else least)
    where = (layer, f"feature-{index}", tensors.decoder[index], length * greatest, GREATEST_ACTIVATION)
    return Feature(*where, centre=centre.astype(np.float32), read=read.astype(np.float32), threshold=threshold)


def require_same_model(stored: StoredDictionary, model: Model) -> None:
    width, layer = stored.facts["width"], stored.facts["layer"]
    if width != model.facts["width"] or layer > model.depth:
        raise BadInput(
            f"The dictionary is for another model: it reads a width of {width} at layer {layer}, "
            f"and this model is {model.facts['width']} wide and has layers 0 to {model.depth}."
        )


# TODO(redesign) @stage(Directions, version=0)
def features(
    ctx: StageContext,
    folder: Path,
    model: Model,
    stored: StoredDictionary,
    train: TrainSplit,
    activations: Activations,
    top: int,
) -> Record:
    """By the difference of the classes' means, over their spread."""
    layer, tensors, labels = stored.facts["layer"], stored.tensors, train.rows["label"].to_numpy()
    shards = _Encoding(CachedModel(ctx, model), stored, activations.reading).shards(train.examples)
    means = np.concatenate([shard["means"] for shard in shards])
    spread = np.sqrt((means[labels].var(axis=0) + means[~labels].var(axis=0)) / 2) + 1e-3 * means.max() + 1e-12
    effects = (means[labels].mean(axis=0) - means[~labels].mean(axis=0)) / spread
    greatest, least = np.max([one["greatest"] for one in shards], 0), np.min([one["least"] for one in shards], 0)
    best = [index for index in np.argsort(-effects, kind="stable")[:top].tolist() if effects[index] > 0]
    if not best:
        raise BadInput("No feature of the dictionary is more active on the positive class. Is it for this model?")
    keep(folder, order=np.argsort(-np.abs(effects), kind="stable")[: _SIZES[-1]])
    states = activations.at(layer, activations.positions[-1])
    errors = states - means @ tensors.decoder
    ranked = [
        {"feature": i, "effect": float(effects[i]), "greatest": float(greatest[i])}
        | {name: float(np.mean(means[side, i] > 0)) for name, side in (("positive", labels), ("negative", ~labels))}
        | {"example": ProbeDataset(train.rows[int(means[:, i].argmax())], BINARY).texts[0][-200:]}
        for i in best
    ]
    found = [_feature(tensors, layer, i, float(greatest[i]), least[i] if stored.facts["most"] else None) for i in best]
    about = {
        "dictionary": stored.facts,
        "explained": float(1 - errors.var(axis=0).sum() / (states.var(axis=0).sum() or 1)),
    }
    return save_directions(folder, "a dictionary's feature", found, placed=True) | about | {"ranked": ranked}


# TODO(redesign) @stage(Arrays, version=0)
def feature_probes(
    ctx: StageContext,
    folder: Path,
    model: Model,
    stored: StoredDictionary,
    features: Directions,
    train: TrainSplit,
    activations: Activations,
    select: SelectSplit,
    select_activations: Activations,
) -> Record:
    """On the features that differ most, as many as do best on select, and on the layer itself."""
    encoding, order = _Encoding(CachedModel(ctx, model), stored, activations.reading), features["order"]
    sides = ProbeDataset(train.rows, BINARY, activations), ProbeDataset(select.rows, BINARY, select_activations)
    own, other = (encoding.some(side, order) for side in sides)
    fits = {
        size: tuned("logistic", BINARY, *(Labelled(side.features[:, :size], side.targets) for side in (own, other)))
        for size in sorted({min(size, len(order)) for size in _SIZES})
    }
    size = max(fits, key=lambda size: fits[size].score)
    usual = tuned(
        "logistic", BINARY, *(side.at(stored.facts["layer"], activations.positions[-1]) for side in sides)
    ).probe
    probes = {"weights": fits[size].probe.weights, "bias": fits[size].probe.bias}
    keep(
        folder,
        features=order[:size],
        plain_weights=usual.weights,
        plain_bias=usual.bias,
        **probes,
    )
    return {"size": size}


# TODO(redesign) @stage(Artifact, version=0)
def feature_verdict(
    ctx: StageContext,
    folder: Path,
    model: Model,
    stored: StoredDictionary,
    features: Directions,
    probes: Arrays,
    heldout: HeldoutSplit,
    activations: Activations,
    sets: SideSets,
    seed: int,
) -> Record:
    layer, encoding = stored.facts["layer"], _Encoding(CachedModel(ctx, model), stored, activations.reading)
    sparse, usual = (Linear(probes[f"{kind}weights"], probes[f"{kind}bias"], True) for kind in ("", "plain_"))
    hidden = ProbeDataset(heldout.rows, BINARY, activations)
    tests = {_HELDOUT: (hidden, hidden.at(layer, activations.positions[-1]))}
    for name in (name for name in sets.names if name.startswith(SHIFTED)):
        side = ProbeDataset(take(sets.table(name), None, balance=False), BINARY)
        tests[name.replace(".", ": ")] = (
            side,
            side.read(ctx, model, Capture(encoding.reading, (layer,)), activations.positions[-1]),
        )
    table, lines = {}, []
    for name, (side, states) in tests.items():
        own, other = sparse(encoding.some(side, probes["features"]).features), usual(states.features)
        table[name] = {"features": scored(side, own), "plain": scored(side, other), "gain": scored(side, own, other)}
        lines += [*output_lines(name, "features", side, own), *output_lines(name, "plain", side, other)]
    table_of(lines).write_parquet(folder / SCORES_FILE)
    test, score = encoding.some(hidden, probes["features"]), table[_HELDOUT]["features"]
    # Refitting to shuffled labels would be no control: on a few chosen features it gives this probe or its opposite.
    generator, outputs = np.random.default_rng(seed), sparse(test.features)
    nulls = [BINARY.score(generator.permutation(test.targets), outputs) for _ in range(_PERMUTATIONS)]
    p = placebo_p(score.value, nulls) if score else 1.0
    remarks = [
        f"On the set “{name}”, the probe on features {'beats' if gain.low > 0 else 'falls short of'} the plain one: "
        f"the difference in AUROC is {interval(gain, signed=True)}."
        for name, one in table.items()
        if (gain := one["gain"]) and gain.low * gain.high > 0
    ]
    if (explained := features.facts["explained"]) < _POOR_FIT:
        remarks.append(
            f"The dictionary explains {explained:.0%} of the variance here. Is it for this model and such text?"
        )
    best = [one["feature"] for one in features.facts["ranked"]]
    headline = {"layer": layer, "features": best, "auroc": score, "plain_auroc": table[_HELDOUT]["plain"], "p": p}
    gates = probe_criteria(hidden, score, p, _PERMUTATIONS, "permutations of the held-out labels")
    found = {
        "headline": headline,
        "figure": score and score.value,
        "remarks": remarks,
        "lead": next(iter(features.by_name)),
        "sets": table,
        "size": probes.facts["size"],
    }
    return found | judged(gates, len(set(hidden.groups)), [gate.name for gate in gates])
