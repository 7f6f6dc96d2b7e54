"""Stand-ins for the directions that a study will make: their layers and sites are right, and their values are not.

They are known before any weights are loaded. So the rules that depend only on where a direction acts, such as whether
an export format can hold its edit, can be applied to them in advance.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from trimtab.core.artifact import Artifact
from trimtab.core.edit import EACH, Direction, EditSite, Site
from trimtab.core.errors import BadInput
from trimtab.core.files import Record
from trimtab.core.hashing import Hashed
from trimtab.export import Export, runtimes_for
from trimtab.kinds.steer.given_vectors import imported_candidates
from trimtab.methods.operations import Operation
from trimtab.model.source import ModelSource
from trimtab.stages.directions import Directions, in_form, save_directions
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.study.schema import Study


# TODO(redesign) @stage(Directions, version=0, cache=True)
def stand_in_directions(ctx: StageContext, folder: Path, found: Hashed[Direction], placed: bool) -> Record:
    return save_directions(folder, "stand-ins", found.items, placed=placed)


def stand_ins_for(
    ctx: StageContext, study: Study, model: Model, imported: Artifact | None, dictionary: Artifact | None
) -> Directions:
    """One stand-in for each place where a candidate direction of this study may lie."""
    vector = np.ones(model.facts["width"], np.float32)
    layers = range(model.depth + 1)
    # The joint search ablates at some blocks, and leaves the embedding as it is.
    profile = (EditSite(0, "attention"),) if study.steering.search == "joint" else ()

    def at(layer: int, position: str = "any", site: Site = "residual") -> Direction:
        return Direction(layer, position, vector, norm=1, site=site, centre=np.zeros_like(vector), profile=profile)

    if imported:
        found = imported_candidates(model, imported, [1.0 for _ in layers], study.steering.edit == "ablate")
        found, placed = [replace(one, profile=profile) for one in found], len(found) == 1
    elif dictionary:
        found, placed = [at(dictionary.facts["layer"])], True
    elif study.direction and study.direction.neuron:
        found, placed = [at(study.direction.neuron.block + 1)], True
    elif study.direction:
        found, placed = [at(layer, EACH) for layer in layers], False
    elif study.extract.heads:
        found, placed = [at(block, site="heads") for block in range(model.depth)], True
    else:
        found, placed = in_form([at(layer) for layer in layers], study.extract, model.depth), False
    return stand_in_directions(ctx, Hashed(found), placed)


def require_exportable(
    wanted: Export, operation: Operation, candidates: Sequence[Direction], source: ModelSource
) -> None:
    """Refuse an export that could not be written whichever candidate were chosen."""
    refusals = []
    for direction in candidates:
        try:
            runtimes_for(wanted, operation.edit(direction, strength=1), source)
        except BadInput as refusal:
            refusals.append(refusal)
        else:
            return
    if refusals:
        raise refusals[-1]
