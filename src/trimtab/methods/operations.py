"""From a direction and a strength to an edit."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Float

from trimtab.core.edit import Direction, Edit, Scope, Step

Kind = Literal["add", "ablate"]


@dataclass(frozen=True)
class Operation:
    """`add` acts at the direction's layer, with strength as a fraction of the median residual norm there.

    `ablate` acts at every layer, since later blocks would write the direction back; strength is the share removed.
    """

    kind: Kind
    scope: Scope
    sign: int
    """1 to raise the behaviour, -1 to lower it."""
    depth: int

    @property
    def weakest(self) -> float:
        return 0.005

    @property
    def strongest(self) -> float:
        return 2.0 if self.kind == "add" else 1.0

    @property
    def first_try(self) -> float:
        return 0.1 if self.kind == "add" else 0.5

    def signed(self, strength: float) -> float:
        """The strength as it is reported: negative where the direction is subtracted."""
        return strength * self.sign if self.kind == "add" else strength

    def layers(self, direction: Direction) -> list[int]:
        return [direction.layer] if self.kind == "add" else list(range(self.depth + 1))

    def edit(self, direction: Direction, strength: float) -> Edit:
        beta = self.signed(strength) * direction.residual_norm
        alpha, beta = (0.0, beta) if self.kind == "add" else (strength, 0.0)
        unit = direction.unit
        return Edit(
            tuple(Step.along(unit, at, alpha=alpha, beta=beta, scope=self.scope) for at in self.layers(direction))
        )

    def first_order(self, units: Float[np.ndarray, "many width"], slopes: np.ndarray) -> Float[np.ndarray, " many"]:
        """The gain toward the goal per unit of strength, up to a constant, from the engine's `slopes`."""
        return units @ slopes if self.kind == "add" else -self.sign * ((units @ slopes) * units).sum(axis=1)
