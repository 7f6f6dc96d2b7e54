"""Make an edit from a direction and a strength."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from trimtab.core.edit import (
    AS_GIVEN,
    EACH,
    LEARNED,
    RESIDUAL_NORM,
    Direction,
    Edit,
    EditSite,
    Feature,
    FeatureStep,
    LowRankMap,
    Scope,
    Step,
)

Kind = Literal["add", "ablate", "clamp"]

_ONE_FEATURE_OR_NEURON = ("feature-", "neuron-")


def _basis(direction: Direction) -> Float[np.ndarray, "rank width"]:
    """Orthonormal rows that span the same space as the direction's rows."""
    if len(direction.rows) == 1:
        return direction.rows
    _, singular_values, rows = np.linalg.svd(direction.rows, full_matrices=False)
    return rows[singular_values > 1e-5 * singular_values[0]]


def _layers_in_words(direction: Direction) -> str:
    layers = sorted({layer for layer, row in zip(direction.row_layers, direction.rows, strict=True) if row.any()})
    return f"layer {layers[0]}" if len(layers) == 1 else f"{len(layers)} layers from {layers[0]} to {layers[-1]}"


def _direction_in_words(direction: Direction) -> str:
    if direction.position.startswith(_ONE_FEATURE_OR_NEURON):
        return direction.position.replace("-", " ")
    if direction.position == LEARNED:
        return "the learned direction"
    return "the direction" if len(direction.rows) == 1 else f"{len(direction.rows)} directions"


@dataclass(frozen=True)
class Operation:
    """What is done with a direction. With a strength, it makes an edit.

    `add` moves the residual stream along the direction. `clamp` holds the stream at a fixed distance from its mean,
    along the direction. `ablate` removes a share of the direction from the embedding and from all that each block
    writes, so that no part of the model can write the direction, and the same can be done to the weights.
    """

    kind: Kind
    scope: Scope
    sign: int
    """1 to raise the behaviour, -1 to lower it."""
    depth: int
    orientation: int = 1
    """-1 if the data's positive side, which directions point to, has less of the behaviour than its negative side."""

    @property
    def side(self) -> int:
        """1 if the goal lies toward the data's positive side, and -1 if it lies toward the negative side."""
        return self.sign * self.orientation

    def ablates(self, direction: Direction) -> bool:
        """A learned map says itself what it does, whichever kind of edit it was started from."""
        return self.kind == "ablate" and not isinstance(direction, LowRankMap)

    @property
    def weakest(self) -> float:
        """The least strength that a search may try."""
        return 0.005

    def strongest(self, direction: Direction) -> float:
        """The greatest strength that a search may try."""
        if self.ablates(direction):
            return 1.0
        return 2.0 if direction.scale == RESIDUAL_NORM else 100.0

    def first_try(self, direction: Direction) -> float:
        """The strength that a search starts from."""
        if self.kind == "ablate":
            return 0.5
        return 0.1 if direction.scale == RESIDUAL_NORM else 1.0

    def signed(self, direction: Direction, strength: float) -> float:
        """The strength as it is reported: negative where the direction is subtracted."""
        if self.kind == "ablate" or direction.scale == AS_GIVEN or isinstance(direction, LowRankMap):
            return strength
        return strength * self.side

    def sites(self, direction: Direction) -> list[EditSite]:
        """Where the edit acts: each place that an ablation removes the direction from, or else each row's place."""
        if self.kind == "ablate":
            embedding = EditSite(0)
            sublayers = [EditSite(layer, site) for layer in range(self.depth) for site in ("attention", "mlp")]
            return list(direction.profile or (embedding, *sublayers))
        if direction.position == EACH:
            return [EditSite(layer, direction.site, 1, row) for row, layer in enumerate(direction.row_layers)]
        return [EditSite(layer, direction.site, 1) for layer in direction.row_layers]

    def _ablation(self, direction: Direction, strength: float) -> Edit:
        basis = _basis(direction)
        steps = [
            Step.along(basis, place.layer, alpha=strength * place.share, scope=self.scope, site=place.site)
            for place in self.sites(direction)
        ]
        return Edit(tuple(steps))

    def _scaled_map(self, learned: LowRankMap, strength: float) -> Edit:
        centre = np.zeros_like(learned.read[0])
        beta = np.float32(strength) * learned.offset
        return Edit((Step(learned.layer, learned.read, learned.write, centre, float(strength), beta, self.scope),))

    def edit(self, direction: Direction, strength: float) -> Edit:
        if isinstance(direction, LowRankMap):
            return self._scaled_map(direction, strength)
        if self.kind == "ablate":
            return self._ablation(direction, strength)
        size = self.signed(direction, strength) * direction.norm
        where: dict[str, Any] = {
            "scope": self.scope,
            "site": direction.site,
            "per_position": direction.position == EACH,
        }
        if self.kind == "clamp" and isinstance(direction, Feature):
            clamp = Step.along(direction.unit, direction.layer, alpha=1, beta=size, **where)
            by_its_encoder: dict[str, Any] = {"read": direction.read[None], "centre": direction.centre}
            return Edit((FeatureStep(**vars(clamp) | by_its_encoder, threshold=direction.threshold),))
        steps = []
        for layer in sorted(set(direction.row_layers)):
            rows = direction.rows[np.equal(direction.row_layers, layer)]
            if not rows.any():
                continue
            if self.kind == "add":
                steps.append(Step.along(rows, layer, beta=size, **where))
            else:
                basis = _basis(direction)
                held_at = direction.centre + size * rows.sum(axis=0)
                steps.append(Step.along(basis, layer, alpha=1, beta=basis @ held_at, **where))
        return Edit(tuple(steps))

    def first_order(self, direction: Direction, slopes: Float[np.ndarray, "rows width"]) -> float:
        """The gain toward the goal per unit of strength, predicted from the score's gradients at the edit's sites."""
        if self.kind == "ablate":
            basis = _basis(direction)
            return float(-self.side * np.sum((basis @ slopes) * basis))
        return float(self.side * self.signed(direction, direction.norm) * np.sum(direction.rows * slopes))

    def in_words(self, direction: Direction, strength: float) -> str:
        """What the edit does, as the end of a sentence that begins "The edit"."""
        what = _direction_in_words(direction)
        where = _layers_in_words(direction)
        size = f"{self.signed(direction, strength):g} times {direction.scale}"
        if isinstance(direction, LowRankMap):
            return f"adds a learned map of the residual stream, of rank {len(direction.read)}, at {where}, at {size}"
        if direction.profile:
            most = strength * max(place.share for place in direction.profile)
            return f"removes up to {most:.0%} of a direction near {where} from {len(direction.profile)} sublayers"
        if self.kind == "ablate":
            return f"removes {strength:.0%} of {what} of {where} from the embedding and all that the blocks write"
        if self.kind == "clamp":
            origin = "" if isinstance(direction, Feature) else " from its mean"
            return f"holds {what} at {where} at {size}{origin}"
        if direction.site == "heads":
            return f"shifts attention heads at {where}, by {size}"
        if direction.position == EACH:
            return f"adds a vector to each of the first {len(direction.rows)} positions at {where}, at {size}"
        return f"adds {what} at {where}, at {size}"
