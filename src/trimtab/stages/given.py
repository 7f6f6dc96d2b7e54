"""Directions that need no contrast set: from one pair of texts, a neuron, or other tools' files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from trimtab.core.artifact import Artifact
from trimtab.core.edit import AS_GIVEN, EACH, OWN_LENGTH, Direction
from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt
from trimtab.core.hashing import Hashed, digest
from trimtab.engine.tokens import Tokens
from trimtab.export.importing import Vectors
from trimtab.stages.activations import Activations
from trimtab.stages.bench import Bench, Facts, stage
from trimtab.stages.directions import Directions, save_directions
from trimtab.stages.levers.sweeping import neuron_writes
from trimtab.stages.model import Model
from trimtab.study.steering import Neuron

_ROWS = "vectors.safetensors"


@stage(Directions, version=1)
def pair_directions(bench: Bench, folder: Path, model: Model, pair: tuple[str, str]) -> Facts:
    """Activation addition (Turner et al. 2023). The shorter text is padded with spaces."""
    from trimtab.engine.capture import capture

    engine = model.engine(bench)
    sides = [engine.encoder.encode(Prompt(text, chat=False)).ids for text in pair]
    space, length = engine.encoder.tokenizer.encode(" ", add_special_tokens=False)[-1:], max(map(len, sides))
    sides = [(*ids, *space * (length - len(ids))) for ids in sides]
    if sides[0] == sides[1] or len(sides[0]) != len(sides[1]):
        raise BadInput("The texts of `direction.pair` must differ in their tokens, and be padded alike by spaces.")
    each = [range(at, at + 1) for at in range(length)]
    streams = capture(engine, [Tokens(ids, 1) for ids in sides], [each, each]).pooled
    found = [
        Direction(layer, EACH, one - other, float(np.linalg.norm(one - other)), OWN_LENGTH)
        for layer, (one, other) in enumerate(streams)
    ]
    return save_directions(folder, "the difference of two texts", found)


@stage(Directions, version=1)
def neuron_direction(bench: Bench, folder: Path, model: Model, activations: Activations, neuron: Neuron) -> Facts:
    writes, layer = neuron_writes(bench, model, neuron.block)["writes"], neuron.block + 1
    if neuron.index >= len(writes):
        raise BadInput(f"There is no neuron {neuron.index}: a block's are 0 to {len(writes) - 1}.")
    vector, norm = neuron.sign * writes[neuron.index], float(activations.residual_norms()[layer])
    found = Direction(layer, f"neuron-{neuron.index}", vector / (np.linalg.norm(vector) or 1), norm)
    return save_directions(folder, "a neuron's write vector", [found], placed=True)


@stage(Artifact, version=1)
def imported(bench: Bench, folder: Path, files: Hashed[Vectors]) -> Facts:
    save_file({str(i): one.rows for i, one in enumerate(files.items)}, folder / _ROWS)
    described = [{"name": one.name, "layers": one.layers, "scaled": one.scaled} for one in files.items]
    return {"files": described, "fingerprint": digest([[one.rows, one.layers] for one in files.items])}


def _fitting(files: Sequence[Vectors], model: Model) -> None:
    for one in files:
        if one.rows.shape[1] != model.facts["width"] or max(at or 0 for at in one.layers) > model.depth:
            raise BadInput(
                f"{one.name} was made for another model: its vectors are {one.rows.shape[1]} wide and reach layer "
                f"{max(at or 0 for at in one.layers)}, and this model is {model.facts['width']} wide and has "
                f"layers 0 to {model.depth}."
            )
        if len(files) > 1 and None in one.layers:
            raise BadInput(f"{one.name} does not say which layer its vector is for. Give `direction.layer`.")


@stage(Directions, version=1)
def imported_directions(
    bench: Bench, folder: Path, model: Model, imported: Artifact, activations: Activations, ablate: bool
) -> Facts:
    """Vectors that carry their strength, and those of several files, act together. Others are candidates."""
    tensors, norms = load_file(imported.folder / _ROWS), activations.residual_norms().tolist()
    files = [Vectors(rows=tensors[str(i)], **one) for i, one in enumerate(imported.facts["files"])]
    _fitting(files, model)
    rows, layers = np.concatenate([one.rows for one in files]), [at for one in files for at in one.layers]
    if len(files) > 1 or (files[0].scaled and not ablate):
        known = tuple(at or 0 for at in layers)
        direction = Direction(known[0], "file", rows, norms[known[0]], layers=known)
        as_given = replace(direction, norm=float(np.linalg.norm(rows)), scale=AS_GIVEN)
        found = [as_given if all(one.scaled for one in files) else direction]
    else:
        found = [
            Direction(layer, f"row-{number}", row, norms[layer])
            for number, (row, at) in enumerate(zip(rows, layers, strict=True))
            for layer in (range(model.depth + 1) if at is None else [at])
        ]
    return save_directions(folder, "an imported file", found, placed=len(found) == 1)
