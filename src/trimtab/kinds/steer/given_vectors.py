"""The part of making a given direction that needs no weights: a pair's tokens, and the vectors in imported files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from trimtab.core.edit import AS_GIVEN, Direction
from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt
from trimtab.core.hashing import Hashed, digest
from trimtab.core.result import Result
from trimtab.data.fitted_rows import FittedRows
from trimtab.export.importing import Vectors
from trimtab.stages.fitted_rows import WithFittedRows, save_fitted_rows
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_VECTORS_FILE = "vectors.safetensors"


class PaddedPair(Result):
    sides: tuple[list[int], list[int]]
    """The token ids of the two texts, which have the same length."""


class ImportedFile(Result):
    name: str
    layers: list[int | None]
    """The layer of each of its vectors, or None where the file does not say."""
    scaled: bool
    """Whether its vectors already have the length at which they are to be added."""


class ImportedResult(Result):
    files: list[ImportedFile]
    fingerprint: str
    sha256: tuple[str, ...] = ()
    """The hash of each file."""


class Imported(WithFittedRows):
    """The vectors that were read from other tools' files."""

    result: ImportedResult

    @property
    def vectors(self) -> list[Vectors]:
        """What each file held, in the study's order."""
        rows = load_file(self.folder / _VECTORS_FILE)
        return [Vectors(rows=rows[str(index)], **file.model_dump()) for index, file in enumerate(self.result.files)]


@stage(role="prepare", cache=True)
def padded_pair(ctx: StageContext, folder: Path, model: Model, pair: tuple[str, str]) -> PaddedPair:
    """The tokens of two texts, with the shorter one padded by spaces to the length of the longer."""
    encoder = model.encoder(ctx)
    sides = [encoder.encode(Prompt(text, chat=False)).ids for text in pair]
    space = encoder.tokenizer.encode(" ", add_special_tokens=False)[-1:]
    length = max(map(len, sides))
    first, second = ([*ids, *space * (length - len(ids))] for ids in sides)
    if first == second or len(first) != len(second):
        raise BadInput("The texts of `direction.pair` must differ in their tokens, and be padded alike by spaces.")
    return PaddedPair(sides=(first, second))


@stage(Imported, role="prepare")
def imported(
    ctx: StageContext, folder: Path, files: Hashed[Vectors], sha256: Sequence[str], fitted_on: FittedRows
) -> ImportedResult:
    """Store the vectors that have been read from the study's files, and the rows that they were fitted on."""
    save_fitted_rows(folder, fitted_on)
    save_file({str(index): file.rows for index, file in enumerate(files.items)}, folder / _VECTORS_FILE)
    return ImportedResult(
        files=[ImportedFile(name=file.name, layers=list(file.layers), scaled=file.scaled) for file in files.items],
        fingerprint=digest([[file.rows, file.layers] for file in files.items]),
        sha256=tuple(sha256),
    )


def _require_same_model(files: Sequence[Vectors], model: Model) -> None:
    for file in files:
        width = file.rows.shape[1]
        deepest = max(layer or 0 for layer in file.layers)
        if width != model.width or deepest > model.depth:
            raise BadInput(
                f"{file.name} was made for another model: its vectors are {width} wide and reach layer {deepest}, "
                f"and this model is {model.width} wide and has layers 0 to {model.depth}."
            )
        if len(files) > 1 and None in file.layers:
            raise BadInput(f"{file.name} does not say which layer its vector is for. Give `direction.layer`.")


def imported_candidates(model: Model, imported: Imported, norms: Sequence[float], ablate: bool) -> list[Direction]:
    """The directions that imported files hold. `norms` are the residual stream's, by layer.

    Vectors that carry their own strength act together as one direction, and so do the vectors of several files.
    Otherwise each vector is a candidate of its own, and one that names no layer is tried at every layer.
    """
    files = imported.vectors
    _require_same_model(files, model)
    rows = np.concatenate([file.rows for file in files])
    stated_layers = [layer for file in files for layer in file.layers]

    act_together = len(files) > 1 or (files[0].scaled and not ablate)
    if act_together:
        layers = tuple(layer or 0 for layer in stated_layers)
        direction = Direction(layers[0], "file", rows, norms[layers[0]], layers=layers)
        if all(file.scaled for file in files):
            return [replace(direction, norm=float(np.linalg.norm(rows)), scale=AS_GIVEN)]
        return [direction]

    candidates = []
    for number, (row, stated_layer) in enumerate(zip(rows, stated_layers, strict=True)):
        layers_tried = range(model.depth + 1) if stated_layer is None else [stated_layer]
        candidates += [Direction(layer, f"row-{number}", row, norms[layer]) for layer in layers_tried]
    return candidates
