"""Fit a direction at every layer and position."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from trimtab.core.artifact import Artifact
from trimtab.core.edit import Direction
from trimtab.core.files import finite
from trimtab.core.hashing import digest
from trimtab.methods.extractors import EXTRACTORS
from trimtab.stages.activations import Activations
from trimtab.stages.bench import Bench, Facts, stage

_VECTORS = "directions.safetensors"

_ZERO = 1e-6
"""A direction shorter than this share of the residual norm is rounding error."""


class Directions(Artifact):
    @cached_property
    def by_name(self) -> dict[str, Direction]:
        vectors = load_file(self.folder / _VECTORS)
        return {
            found["name"]: Direction(found["layer"], found["position"], vectors[found["name"]], found["residual_norm"])
            for found in self.facts["directions"]
        }


def save_directions(folder: Path, method: str, found: Sequence[Direction]) -> Facts:
    kept = [one for one in found if not np.linalg.norm(one.vector) <= _ZERO * one.residual_norm]
    save_file({direction.name: direction.vector for direction in kept}, folder / _VECTORS)
    described = [
        {
            "name": direction.name,
            "layer": direction.layer,
            "position": direction.position,
            "residual_norm": direction.residual_norm,
            "width": direction.vector.shape[-1],
            "norm": finite(np.linalg.norm(direction.vector)),
            "largest_coordinate": finite(np.max(direction.unit**2)),
            "hash": digest(direction),
        }
        for direction in kept
    ]
    return {"method": method, "directions": described, "dropped": [one.name for one in found if one not in kept]}


@stage(Directions, version=1)
def directions(bench: Bench, folder: Path, activations: Activations, method: str) -> Facts:
    found = [
        Direction(layer, position, EXTRACTORS[method](activations.contrast(layer, position)).astype(np.float32), norm)
        for layer, norm in enumerate(activations.residual_norms().tolist())
        for position in activations.positions
    ]
    return save_directions(folder, method, found)
