"""How far a fine-tune has moved the residual stream at the prompt's last token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float

from trimtab.core.example import Case, Example
from trimtab.model.spec import Reading
from trimtab.stages.activations import Capture, Shard, column, shards_of
from trimtab.stages.model import Model
from trimtab.stages.stage_context import StageContext

POSITION = "-1"


@dataclass(frozen=True)
class Shifts:
    """Both models' activations on the same prompts. They are read one layer at a time."""

    base: Sequence[Shard]
    tuned: Sequence[Shard]

    @classmethod
    def on(cls, ctx: StageContext, base: Model, tuned: Model, cases: Sequence[Case]) -> Self:
        examples = [Example(case.id, case.group, case.prompt, reply="", label=True) for case in cases]
        last_token = Capture(Reading(pool="last"))
        return cls(shards_of(ctx, base, examples, last_token), shards_of(ctx, tuned, examples, last_token))

    def at(self, layer: int) -> Float[np.ndarray, "prompts width"]:
        """The fine-tune's activations less the base model's."""
        name = f"layer.{layer}"
        return (column(self.tuned, name) - column(self.base, name))[:, 0]

    def residual_norms(self) -> list[float]:
        """The base model's median norm at each layer, which is the unit of a shift and of an edit's strength."""
        return np.median(column(self.base, "norms", axis=1), axis=1).tolist()
