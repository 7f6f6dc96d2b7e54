"""Fit candidate directions to the train split's activations. Each is one vector, or several rows that act together."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from trimtab.core.edit import Direction, Site
from trimtab.core.spec import Spec, named
from trimtab.methods.extractors import EXTRACTORS, Contrast


class Extraction(Spec):
    """How directions are fitted."""

    shorthand = "method"

    method: Annotated[str, named(EXTRACTORS)] = "mean_difference"
    """The extractor."""
    rank: int = Field(1, ge=1, le=64)
    """Directions at each layer that act together, each fitted once those before it are projected out."""
    across: float | None = Field(None, gt=0, le=1)
    """Act on this share of the layers at once, each with its own direction."""
    heads: tuple[Annotated[int, Field(ge=1)], ...] | None = Field(None, min_length=1, max_length=100)
    """Shift attention heads instead: the numbers of best heads to try."""

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        forms = [self.rank > 1, self.across is not None, self.heads is not None]
        if sum(forms) > 1:
            raise ValueError("give at most one of rank, across and heads")
        if self.rank > 1 and self.method == "mean_difference":
            raise ValueError("two means differ along one direction only; for more, use `method: lat` or `logistic`")
        return self

    @property
    def identity(self) -> dict[str, Any]:
        return self.model_dump(mode="json") | EXTRACTORS.code(self.method)

    @property
    def site(self) -> Site:
        return "heads" if self.heads else "residual"


def _subspace(how: Extraction, train: Contrast) -> np.ndarray:
    """Up to `how.rank` unit rows, each fitted once those before it are projected out. If none is found, a zero row."""
    rows = []
    for _ in range(how.rank):
        vector = EXTRACTORS[how.method](train)
        length = np.linalg.norm(vector)
        if not length:
            break
        unit = vector / length
        rows.append(unit)
        train = replace(train, activations=train.activations - np.outer(train.activations @ unit, unit))
    return np.array(rows or [0 * train.activations[0]])


def by_layer(
    how: Extraction, at: Callable[[int, str], Contrast], positions: Sequence[str], norms: Sequence[float]
) -> Iterator[Direction]:
    """A direction for each layer and position. `at` gives the activations there, and `norms` each layer's norm."""
    for layer, norm in enumerate(norms):
        for position in positions:
            train = at(layer, position)
            vector = EXTRACTORS[how.method](train) if how.rank == 1 else _subspace(how, train)
            centre = train.activations.mean(axis=0, dtype=np.float64).astype(np.float32)
            yield Direction(layer, position, vector.astype(np.float32), norm, centre=centre)


def across_layers(singles: Sequence[Direction], count: int) -> Iterator[Direction]:
    """A direction for each run of `count` layers, with a unit vector at each layer (Zou et al. 2023).

    Each is named after the layer in the middle of its run.
    """
    for position in dict.fromkeys(one.position for one in singles):
        at_position = [one for one in singles if one.position == position]
        for start in range(len(at_position) - count + 1):
            run = at_position[start : start + count]
            rows = np.stack([one.unit for one in run])
            layers = tuple(one.layer for one in run)
            yield replace(run[count // 2], vector=rows, layers=layers, centre=None)
