"""Stand-ins for the directions that a study will make: their layers and sites are right, and their values are not.

Stand-ins are known before any weights are loaded. So the rules that depend only on where a direction acts, such as
whether an export format can hold its edit, can be applied to them in advance.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from trimtab.core.edit import EACH, Direction, EditSite, Site
from trimtab.core.errors import BadInput, needs
from trimtab.core.hashing import Hashed
from trimtab.data_contracts.tensors import directions_contract
from trimtab.data_contracts.validation import broken
from trimtab.export import Export, runtimes_for
from trimtab.kinds.features.dictionary import StoredDictionary
from trimtab.kinds.steer.given_vectors import Imported, imported_candidates
from trimtab.kinds.steer.spec import DirectionSource, Steer
from trimtab.kinds.steer.sweep import Searching
from trimtab.methods.forms import Extraction
from trimtab.methods.operations import Operation
from trimtab.model.source import ModelSource
from trimtab.stages.directions import Directions, DirectionsResult, in_form, save_directions
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext


@stage(Directions, role="prepare", cache=True)
def stand_in_directions(ctx: StageContext, folder: Path, found: Hashed[Direction], placed: bool) -> DirectionsResult:
    """Store stand-ins as any directions are stored, so that a search can narrow them as it will the real ones."""
    return save_directions(folder, "stand-ins", found.items, placed=placed)


def _profile(steer: Steer) -> tuple[EditSite, ...]:
    """The joint search ablates at some blocks, and leaves the embedding as it is."""
    return (EditSite(0, "attention"),) if steer.search == "joint" else ()


def _stand_in(model: Model, steer: Steer, layer: int, position: str = "any", site: Site = "residual") -> Direction:
    vector = np.ones(model.width, np.float32)
    return Direction(layer, position, vector, norm=1, site=site, centre=np.zeros_like(vector), profile=_profile(steer))


def _at_one_layer(ctx: StageContext, model: Model, steer: Steer, layer: int) -> Directions:
    return stand_in_directions(ctx, Hashed([_stand_in(model, steer, layer)]), placed=True)


def for_fitted(ctx: StageContext, model: Model, steer: Steer, extract: Extraction) -> Directions:
    """Stand-ins for the directions that are fitted to a contrast set."""
    if extract.heads:
        by_block = [_stand_in(model, steer, block, site="heads") for block in range(model.depth)]
        return stand_in_directions(ctx, Hashed(by_block), placed=True)
    by_layer = [_stand_in(model, steer, layer) for layer in range(model.depth + 1)]
    return stand_in_directions(ctx, Hashed(in_form(by_layer, extract, model.depth)), placed=False)


def for_features(ctx: StageContext, model: Model, steer: Steer, dictionary: StoredDictionary) -> Directions:
    """A stand-in for a dictionary's features, which all lie at the layer that it reads."""
    return _at_one_layer(ctx, model, steer, dictionary.result.layer)


def for_given(ctx: StageContext, model: Model, steer: Steer, given: DirectionSource) -> Directions:
    """Stand-ins for the directions of a neuron, or of a pair of texts."""
    if given.neuron:
        return _at_one_layer(ctx, model, steer, given.neuron.block + 1)
    by_layer = [_stand_in(model, steer, layer, EACH) for layer in range(model.depth + 1)]
    return stand_in_directions(ctx, Hashed(by_layer), placed=False)


def for_imported(ctx: StageContext, model: Model, steer: Steer, imported: Imported) -> Directions:
    """Imported vectors stand in for themselves, so the contract on their values is applied here too."""
    unit_norms = [1.0] * (model.depth + 1)
    candidates = imported_candidates(model, imported, unit_norms, ablate=steer.edit == "ablate")
    found = [replace(candidate, profile=_profile(steer)) for candidate in candidates]
    stand_ins = stand_in_directions(ctx, Hashed(found), placed=len(found) == 1)
    if failures := directions_contract(ctx, stand_ins, model.width).failures:
        raise BadInput(broken("directions", failures))
    return stand_ins


def _require_format(wanted: Export, operation: Operation, candidates: Sequence[Direction], source: ModelSource) -> None:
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


def require_exportable(
    ctx: StageContext,
    model: Model,
    steer: Steer,
    exports: Sequence[Export],
    stand_ins: Directions,
    searching: Searching,
) -> None:
    """Refuse an export that could not be written, whichever candidate were chosen."""
    candidates = searching.space(stand_ins).directions
    operation = Operation(steer.edit, steer.scope, steer.sign, model.depth)
    for wanted in exports:
        _require_format(wanted, operation, candidates, model.source(ctx))
        if wanted.format == "lora":
            needs("peft", "lora", "A LoRA adapter")
