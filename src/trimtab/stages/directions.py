"""Fit a direction at every layer and position."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from trimtab.core.edit import Direction, EditSite, Feature
from trimtab.core.files import finite
from trimtab.core.hashing import digest
from trimtab.methods.extractors import EXTRACTORS
from trimtab.methods.forms import Extraction, across_layers, by_layer
from trimtab.methods.heads import Heads
from trimtab.stages.activations import Activations
from trimtab.stages.arrays import Arrays
from trimtab.stages.sets import TrainSplit
from trimtab.stages.stage_context import Facts, StageContext, stage

_VECTORS, _HEADS = "directions.safetensors", "heads.safetensors"
_SETTINGS = ("layer", "position", "norm", "scale", "site")

_ZERO = 1e-6
"""A direction shorter than this share of the residual norm is rounding error."""


class Directions(Arrays):
    @cached_property
    def by_name(self) -> dict[str, Direction]:
        vectors = load_file(self.folder / _VECTORS)
        return {
            found["name"]: (
                partial(Feature, read=vectors[f"{found['name']} read"], threshold=found["threshold"])
                if "threshold" in found
                else Direction
            )(
                **{name: found[name] for name in _SETTINGS},
                vector=vectors[found["name"]],
                centre=vectors.get(f"{found['name']} centre"),
                layers=tuple(found["layers"]),
                profile=tuple(EditSite(*lever) for lever in found["profile"]),
            )
            for found in self.facts["directions"]
        }

    @property
    def heads(self) -> Heads:
        return Heads(**load_file(self.folder / _HEADS))


def _is_zero(direction: Direction) -> bool:
    return bool(np.linalg.norm(direction.vector) <= _ZERO * direction.norm)


def save_directions(folder: Path, method: str, found: Sequence[Direction], *, placed: bool = False) -> Facts:
    """`placed` directions say themselves where they act, so a search does not narrow them by layer."""
    kept = [one for one in found if not _is_zero(one)]
    centres = {f"{one.name} centre": one.centre for one in kept if one.centre is not None}
    reads = {f"{one.name} read": one.read for one in kept if isinstance(one, Feature)}
    save_file({one.name: np.ascontiguousarray(one.vector) for one in kept} | centres | reads, folder / _VECTORS)
    described = [
        {
            "name": direction.name,
            **{name: getattr(direction, name) for name in (*_SETTINGS, "layers", "profile")},
            "width": direction.vector.shape[-1],
            "length": finite(np.linalg.norm(direction.vector)),
            "largest_coordinate": finite(np.max(direction.unit**2)),
            "hash": digest(direction),
            **({"threshold": direction.threshold} if isinstance(direction, Feature) else {}),
        }
        for direction in kept
    ]
    dropped = [one.name for one in found if one not in kept]
    return {"method": method, "directions": described, "dropped": dropped, "placed": placed}


def in_form(found: list[Direction], how: Extraction, depth: int) -> list[Direction]:
    """Each layer's own direction, or with `across`, one for each run of layers."""
    if not how.across:
        return found
    singles = [one for one in found if one.layer and not _is_zero(one)]
    return list(across_layers(singles, max(1, round(how.across * depth))))


@stage(Directions, version=1)
def directions(ctx: StageContext, folder: Path, activations: Activations, how: Extraction) -> Facts:
    norms = activations.residual_norms().tolist()
    found = list(by_layer(how, activations.contrast, activations.positions, norms))
    return save_directions(folder, how.method, in_form(found, how, depth=len(norms) - 1))


@stage(Directions, version=1)
def head_directions(
    ctx: StageContext, folder: Path, train: TrainSplit, activations: Activations, how: Extraction, heads: int
) -> Facts:
    assert how.heads
    layers = ctx.progress.track(range(activations.facts["layers"]), "Probing heads")
    blocks = (activations.contrast(layer, activations.positions[0]) for layer in layers)
    fitted = Heads.of(blocks, heads, EXTRACTORS[how.method], train.rows["group"].rank("dense").to_numpy() % 5 == 1)
    save_file(asdict(fitted), folder / _HEADS)
    found = save_directions(folder, how.method, [fitted.best(count) for count in sorted(set(how.heads))], placed=True)
    return found | {"head_accuracy": fitted.accuracy.round(3).tolist()}
