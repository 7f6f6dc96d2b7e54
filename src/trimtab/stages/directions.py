"""Fit a direction at every layer and position."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from trimtab.core.edit import Direction, EditSite, Feature, LowRankMap, Site
from trimtab.core.files import finite
from trimtab.core.hashing import digest
from trimtab.core.result import Result
from trimtab.methods.extractors import EXTRACTORS
from trimtab.methods.forms import Extraction, across_layers, by_layer
from trimtab.methods.heads import Heads
from trimtab.stages.activations import Activations
from trimtab.stages.arrays import Arrays
from trimtab.stages.sets import TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_VECTORS, _HEADS = "directions.safetensors", "heads.safetensors"
_SETTINGS = ("layer", "position", "norm", "scale", "site", "layers", "profile")
_PARTS_OF_A_MAP = ("read", "write", "offset")

_ZERO = 1e-6
"""A direction shorter than this share of the residual norm is rounding error."""


class DirectionInfo(Result):
    """All about one direction but its vectors."""

    name: str
    layer: int
    position: str
    norm: float
    scale: str
    site: Site
    layers: tuple[int, ...]
    profile: tuple[EditSite, ...]
    width: int
    length: float | None
    largest_coordinate: float | None
    """The share of its squared length that one coordinate holds."""
    hash: str
    threshold: float | None = None
    """For a dictionary's feature, the value below which it is off."""


class DirectionsResult(Result):
    """A stage that also has figures of its own returns a subclass: `OwnResult(**dict(saved), ...)`."""

    method: str
    directions: list[DirectionInfo]
    dropped: list[str]
    """The names of the directions that were zero."""
    placed: bool
    """Whether the directions say themselves where they act, so that a search does not narrow them by layer."""
    head_accuracy: list[list[float]] | None = None
    """For directions made of attention heads, each head's accuracy by block."""


def _direction(info: DirectionInfo, vectors: Mapping[str, np.ndarray]) -> Direction:
    settings: dict[str, Any] = {name: getattr(info, name) for name in _SETTINGS}
    settings |= {"vector": vectors[info.name], "centre": vectors.get(f"{info.name} centre")}
    if f"{info.name} write" in vectors:
        settings |= {part: vectors[f"{info.name} {part}"] for part in _PARTS_OF_A_MAP}
        return LowRankMap(**settings)
    if info.threshold is None:
        return Direction(**settings)
    return Feature(**settings, read=vectors[f"{info.name} read"], threshold=info.threshold)


class Directions(Arrays):
    """Named directions, which can be registered in MLflow."""

    result: DirectionsResult

    @cached_property
    def by_name(self) -> dict[str, Direction]:
        vectors = load_file(self.folder / _VECTORS)
        return {info.name: _direction(info, vectors) for info in self.result.directions}

    @property
    def heads(self) -> Heads:
        return Heads(**load_file(self.folder / _HEADS))


def _is_zero(direction: Direction) -> bool:
    return bool(np.linalg.norm(direction.vector) <= _ZERO * direction.norm)


def _info(direction: Direction) -> DirectionInfo:
    return DirectionInfo(
        name=direction.name,
        **{name: getattr(direction, name) for name in _SETTINGS},
        width=direction.vector.shape[-1],
        length=finite(np.linalg.norm(direction.vector)),
        largest_coordinate=finite(np.max(direction.unit**2)),
        hash=digest(direction),
        threshold=direction.threshold if isinstance(direction, Feature) else None,
    )


def save_directions(folder: Path, method: str, found: Sequence[Direction], *, placed: bool = False) -> DirectionsResult:
    """Write the files of a Directions artifact. Directions that are zero are dropped."""
    kept = [one for one in found if not _is_zero(one)]
    vectors = {one.name: np.ascontiguousarray(one.vector) for one in kept}
    centres = {f"{one.name} centre": one.centre for one in kept if one.centre is not None}
    reads = {f"{one.name} read": one.read for one in kept if isinstance(one, Feature)}
    maps = [one for one in kept if isinstance(one, LowRankMap)]
    map_parts = {f"{one.name} {part}": getattr(one, part) for one in maps for part in _PARTS_OF_A_MAP}
    save_file(vectors | centres | reads | map_parts, folder / _VECTORS)
    dropped = [one.name for one in found if one not in kept]
    return DirectionsResult(method=method, directions=list(map(_info, kept)), dropped=dropped, placed=placed)


def in_form(found: list[Direction], how: Extraction, depth: int) -> list[Direction]:
    """Each layer's own direction, or with `across`, one for each run of layers."""
    if not how.across:
        return found
    singles = [one for one in found if one.layer and not _is_zero(one)]
    return list(across_layers(singles, max(1, round(how.across * depth))))


@stage(Directions, role="fit")
def directions(ctx: StageContext, folder: Path, activations: Activations, how: Extraction) -> DirectionsResult:
    norms = activations.residual_norms().tolist()
    found = list(by_layer(how, activations.contrast, activations.positions, norms))
    return save_directions(folder, how.method, in_form(found, how, depth=len(norms) - 1))


@stage(Directions, role="fit")
def head_directions(
    ctx: StageContext, folder: Path, train: TrainSplit, activations: Activations, how: Extraction, heads: int
) -> DirectionsResult:
    assert how.heads
    layers = ctx.progress.track(range(activations.result.layers), "Probing heads")
    blocks = (activations.contrast(layer, activations.positions[0]) for layer in layers)
    every_fifth_group = train.rows["group"].rank("dense").to_numpy() % 5 == 1
    fitted = Heads.of(blocks, heads, EXTRACTORS[how.method], every_fifth_group)
    save_file(asdict(fitted), folder / _HEADS)
    saved = save_directions(folder, how.method, [fitted.best(count) for count in sorted(set(how.heads))], placed=True)
    return saved.model_copy(update={"head_accuracy": fitted.accuracy.round(3).tolist()})
