"""From a direction and a strength to an edit."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from trimtab.core.edit import (
    AS_GIVEN,
    EACH,
    RESIDUAL_NORM,
    Direction,
    Edit,
    EditSite,
    Feature,
    FeatureStep,
    Scope,
    Step,
)

Kind = Literal["add", "ablate", "clamp"]


def _basis(direction: Direction) -> Float[np.ndarray, "rank width"]:
    """Orthonormal rows with the same span."""
    if len(direction.rows) == 1:
        return direction.rows
    _, sizes, rows = np.linalg.svd(direction.rows, full_matrices=False)
    return rows[sizes > 1e-5 * sizes[0]]


def _layers_in_words(direction: Direction) -> str:
    layers = sorted({layer for layer, row in zip(direction.row_layers, direction.rows, strict=True) if row.any()})
    return f"layer {layers[0]}" if len(layers) == 1 else f"{len(layers)} layers from {layers[0]} to {layers[-1]}"


@dataclass(frozen=True)
class Operation:
    """`add` moves the stream along the direction, and `clamp` holds it that far from its mean.

    `ablate` removes a share of the direction from the embedding and from all that each block writes. So no part of the
    model can write it, and the same can be done to the weights.
    """

    kind: Kind
    scope: Scope
    sign: int
    """1 to raise the behaviour, -1 to lower it."""
    depth: int

    @property
    def weakest(self) -> float:
        return 0.005

    def strongest(self, direction: Direction) -> float:
        return 1.0 if self.kind == "ablate" else 2.0 if direction.scale == RESIDUAL_NORM else 100.0

    def first_try(self, direction: Direction) -> float:
        return 0.5 if self.kind == "ablate" else 0.1 if direction.scale == RESIDUAL_NORM else 1.0

    def signed(self, direction: Direction, strength: float) -> float:
        """The strength as it is reported: negative where the direction is subtracted."""
        return strength if self.kind == "ablate" or direction.scale == AS_GIVEN else strength * self.sign

    def sites(self, direction: Direction) -> list[EditSite]:
        """For an ablation, each place that it is removed from. Otherwise, where each row acts."""
        if self.kind == "ablate":
            writes = (EditSite(layer, site) for layer in range(self.depth) for site in ("attention", "mlp"))
            return list(direction.profile or (EditSite(0), *writes))
        each = direction.position == EACH
        return [EditSite(at, direction.site, 1, row if each else None) for row, at in enumerate(direction.row_layers)]

    def edit(self, direction: Direction, strength: float) -> Edit:
        if self.kind == "ablate":
            basis = _basis(direction)
            return Edit(
                tuple(
                    Step.along(basis, at.layer, alpha=strength * at.share, scope=self.scope, site=at.site)
                    for at in self.sites(direction)
                )
            )
        size, steps = self.signed(direction, strength) * direction.norm, []
        where: dict[str, Any] = {
            "scope": self.scope,
            "site": direction.site,
            "per_position": direction.position == EACH,
        }
        if self.kind == "clamp" and isinstance(direction, Feature):
            clamp = Step.along(direction.unit, direction.layer, alpha=1, beta=size, **where)
            own: dict[str, Any] = {"read": direction.read[None], "centre": direction.centre}
            return Edit((FeatureStep(**vars(clamp) | own, threshold=direction.threshold),))
        for layer in sorted(set(direction.row_layers)):
            if not (rows := direction.rows[np.equal(direction.row_layers, layer)]).any():
                continue
            if self.kind == "add":
                steps.append(Step.along(rows, layer, beta=size, **where))
            else:
                basis, goal = _basis(direction), direction.centre + size * rows.sum(axis=0)
                steps.append(Step.along(basis, layer, alpha=1, beta=basis @ goal, **where))
        return Edit(tuple(steps))

    def first_order(self, direction: Direction, slopes: Float[np.ndarray, "rows width"]) -> float:
        """The gain toward the goal per unit of strength, from the engine's slopes at its levers."""
        if self.kind == "ablate":
            basis = _basis(direction)
            return float(-self.sign * np.sum((basis @ slopes) * basis))
        return float(self.sign * self.signed(direction, direction.norm) * np.sum(direction.rows * slopes))

    def in_words(self, direction: Direction, strength: float) -> str:
        what = "the direction" if len(direction.rows) == 1 else f"{len(direction.rows)} directions"
        size, where = f"{self.signed(direction, strength):g} times {direction.scale}", _layers_in_words(direction)
        if direction.position.startswith(("feature-", "neuron-")):
            what = direction.position.replace("-", " ")
        if direction.profile:
            most = strength * max(lever.share for lever in direction.profile)
            return f"removes up to {most:.0%} of a direction near {where} from {len(direction.profile)} sublayers"
        if self.kind == "ablate":
            return f"removes {strength:.0%} of {what} of {where} from the embedding and all that the blocks write"
        if self.kind == "clamp":
            return f"holds {what} at {where} at {size}" + " from its mean" * (not isinstance(direction, Feature))
        if direction.site == "heads":
            return f"shifts attention heads at {where}, by {size}"
        if direction.position == EACH:
            return f"adds a vector to each of the first {len(direction.rows)} positions at {where}, at {size}"
        return f"adds {what} at {where}, at {size}"
