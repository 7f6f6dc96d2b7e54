"""The directions that are known already, along which the shift is measured."""

from collections.abc import Mapping
from pathlib import Path

from safetensors.numpy import save_file

from trimtab.core.edit import units_of
from trimtab.core.errors import BadInput
from trimtab.core.hashing import Hashed
from trimtab.core.result import Result
from trimtab.export.importing import Vectors, read_vectors
from trimtab.stages.arrays import Arrays
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext


class KnownResult(Result):
    layers: dict[str, list[int]]
    """For each name, the layer of each of its vectors."""


class KnownDirections(Arrays):
    """Holds each name's vectors, with unit length."""

    result: KnownResult


@stage(KnownDirections, role="prepare")
def known_directions(ctx: StageContext, folder: Path, names: list[str], files: Hashed[Vectors]) -> KnownResult:
    by_name = dict(zip(names, files.items, strict=True))
    save_file({name: units_of(file.rows) for name, file in by_name.items()}, folder / KnownDirections.file)
    return KnownResult(layers={name: list(file.layers) for name, file in by_name.items()})


def read_known(ctx: StageContext, model: Model, paths: Mapping[str, Path]) -> KnownDirections:
    """Read the files of `diff.along`. Vectors that are not for a layer of this model are refused."""
    files = [read_vectors(path, None, counts_outputs=False) for path in paths.values()]
    for file in files:
        has_known_layers = all(layer is not None and layer <= model.depth for layer in file.layers)
        if file.rows.shape[1] != model.width or not has_known_layers:
            raise BadInput(
                f"In `diff.along`, {file.name} must hold vectors that are {model.width} wide, each with one of the "
                f"layers 0 to {model.depth} in its name, as in `layer.12`."
            )
    return known_directions(ctx, list(paths), Hashed(files))
