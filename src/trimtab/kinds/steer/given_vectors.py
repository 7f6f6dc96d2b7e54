"""The part of making a given direction that needs no weights: a pair's tokens, and the layers of imported vectors."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from trimtab.core.artifact import Artifact
from trimtab.core.edit import AS_GIVEN, Direction
from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt
from trimtab.core.files import Record
from trimtab.export.importing import Vectors
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

VECTORS_FILE = "vectors.safetensors"


# TODO(redesign) @stage(Artifact, version=0, cache=True)
def padded_pair(ctx: StageContext, folder: Path, model: Model, pair: tuple[str, str]) -> Record:
    """The tokens of two texts, with the shorter one padded by spaces to the length of the longer."""
    encoder = model.encoder(ctx)
    sides = [encoder.encode(Prompt(text, chat=False)).ids for text in pair]
    space = encoder.tokenizer.encode(" ", add_special_tokens=False)[-1:]
    length = max(map(len, sides))
    first, second = ([*ids, *space * (length - len(ids))] for ids in sides)
    if first == second or len(first) != len(second):
        raise BadInput("The texts of `direction.pair` must differ in their tokens, and be padded alike by spaces.")
    return {"sides": [first, second]}


def _require_same_model(files: Sequence[Vectors], model: Model) -> None:
    for file in files:
        width, deepest = file.rows.shape[1], max(layer or 0 for layer in file.layers)
        if width != model.facts["width"] or deepest > model.depth:
            raise BadInput(
                f"{file.name} was made for another model: its vectors are {width} wide and reach layer {deepest}, "
                f"and this model is {model.facts['width']} wide and has layers 0 to {model.depth}."
            )
        if len(files) > 1 and None in file.layers:
            raise BadInput(f"{file.name} does not say which layer its vector is for. Give `direction.layer`.")


def imported_candidates(model: Model, imported: Artifact, norms: Sequence[float], ablate: bool) -> list[Direction]:
    """The directions that imported files hold. `norms` are the residual stream's, by layer.

    Vectors that carry their strength, and those of several files, act together. Others are separate candidates.
    """
    tensors = load_file(imported.folder / VECTORS_FILE)
    files = [Vectors(rows=tensors[str(i)], **about) for i, about in enumerate(imported.facts["files"])]
    _require_same_model(files, model)
    rows = np.concatenate([file.rows for file in files])
    layers = [layer for file in files for layer in file.layers]
    if len(files) > 1 or (files[0].scaled and not ablate):
        known = tuple(layer or 0 for layer in layers)
        direction = Direction(known[0], "file", rows, norms[known[0]], layers=known)
        if all(file.scaled for file in files):
            return [replace(direction, norm=float(np.linalg.norm(rows)), scale=AS_GIVEN)]
        return [direction]
    return [
        Direction(layer, f"row-{number}", row, norms[layer])
        for number, (row, stated) in enumerate(zip(rows, layers, strict=True))
        for layer in (range(model.depth + 1) if stated is None else [stated])
    ]
