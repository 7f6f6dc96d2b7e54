"""Directions that need no contrast set: from one pair of texts, a neuron, or other tools' files."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from trimtab.core.artifact import Artifact
from trimtab.core.edit import EACH, OWN_LENGTH, Direction
from trimtab.core.files import Record
from trimtab.core.hashing import Hashed, digest
from trimtab.export.importing import Vectors
from trimtab.kinds.steer.given_vectors import VECTORS_FILE, imported_candidates, padded_pair
from trimtab.kinds.steer.spec import Neuron
from trimtab.model.tokens import Tokens
from trimtab.stages.activations import Activations
from trimtab.stages.architecture import neuron_writes
from trimtab.stages.directions import Directions, save_directions
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext


# TODO(redesign) @stage(Directions, version=0)
def pair_directions(ctx: StageContext, folder: Path, model: Model, pair: tuple[str, str]) -> Record:
    """Activation addition (Turner et al. 2023). The shorter text is padded with spaces."""
    from trimtab.backends.exact.capture import capture

    sides = padded_pair(ctx, model, pair).facts["sides"]
    each = [range(at, at + 1) for at in range(len(sides[0]))]
    streams = capture(model.engine(ctx), [Tokens(tuple(ids), 1) for ids in sides], [each, each]).pooled
    found = [
        Direction(layer, EACH, one - other, float(np.linalg.norm(one - other)), OWN_LENGTH)
        for layer, (one, other) in enumerate(streams)
    ]
    return save_directions(folder, "the difference of two texts", found)


# TODO(redesign) @stage(Directions, version=0)
def neuron_direction(ctx: StageContext, folder: Path, model: Model, activations: Activations, neuron: Neuron) -> Record:
    writes, layer = neuron_writes(ctx, model, neuron.block)["writes"], neuron.block + 1
    vector, norm = neuron.sign * writes[neuron.index], float(activations.residual_norms()[layer])
    found = Direction(layer, f"neuron-{neuron.index}", vector / (np.linalg.norm(vector) or 1), norm)
    return save_directions(folder, "a neuron's write vector", [found], placed=True)


# TODO(redesign) @stage(Artifact, version=0)
def imported(ctx: StageContext, folder: Path, files: Hashed[Vectors]) -> Record:
    save_file({str(i): one.rows for i, one in enumerate(files.items)}, folder / VECTORS_FILE)
    described = [{"name": one.name, "layers": one.layers, "scaled": one.scaled} for one in files.items]
    return {"files": described, "fingerprint": digest([[one.rows, one.layers] for one in files.items])}


# TODO(redesign) @stage(Directions, version=0)
def imported_directions(
    ctx: StageContext, folder: Path, model: Model, imported: Artifact, activations: Activations, ablate: bool
) -> Record:
    found = imported_candidates(model, imported, activations.residual_norms().tolist(), ablate)
    return save_directions(folder, "an imported file", found, placed=len(found) == 1)
