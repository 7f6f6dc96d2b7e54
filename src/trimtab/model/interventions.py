"""Many edits stacked as tensors, so that each row of a batch gets its own."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from trimtab.core.edit import Edit, FeatureStep, Place, Step
from trimtab.model.layout import Layout

Stream = Float[Tensor, "rows length width"]


@dataclass(frozen=True)
class Rows:
    """What decides which edit acts on which token of a batch."""

    positions: Int[Tensor, "rows length"]
    in_reply: Bool[Tensor, "rows length"]
    edit_of_row: Int[Tensor, " rows"]


@dataclass(frozen=True)
class _Stack:
    """At most one step from each edit, all at one place. An edit with none has zeros."""

    read: Float[Tensor, "edits rank width"] | None
    """`alpha · R`, or None where every step only adds."""
    write: Float[Tensor, "edits rank width"]
    offset: Float[Tensor, "edits 1 rank"]
    acts: Bool[Tensor, "edits 2"] | None
    """Whether the step acts on prompt tokens, and on reply tokens. None where all act on both."""
    per_position: Bool[Tensor, "edits 1 1"] | None
    features: Float[Tensor, "2 edits 1 1"] | None
    """The threshold and beta of the steps that are a dictionary's. The others' threshold is minus infinity."""

    @classmethod
    def of(cls, steps: dict[int, Step], edits: int, device: torch.device) -> "_Stack":
        rank, width = max(step.write.shape for step in steps.values())
        (read, write), offset = np.zeros((2, edits, rank, width), np.float32), np.zeros((edits, 1, rank), np.float32)
        acts, per_position = np.ones((edits, 2), bool), np.zeros((edits, 1, 1), bool)
        features = np.full((2, edits, 1, 1), -np.inf, np.float32)
        for i, step in steps.items():
            if isinstance(step, FeatureStep):
                features[:, i, 0, 0] = step.threshold, step.beta[0]
            own = len(step.write)
            read[i, :own], write[i, :own] = step.alpha * step.read, step.write
            offset[i, 0, :own] = step.beta + step.alpha * np.sum(step.read * step.centre, axis=1)
            acts[i], per_position[i] = (step.scope != "reply", step.scope != "prompt"), step.per_position

        def placed(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(device)

        return cls(
            placed(read) if read.any() else None,
            placed(write),
            placed(offset),
            None if acts.all() else placed(acts),
            placed(per_position) if per_position.any() else None,
            placed(features) if np.isfinite(features).any() else None,
        )

    def apply(self, stream: Stream, rows: Rows) -> Stream:
        """In place, unless a gradient needs the stream as it was."""
        edits = rows.edit_of_row.to(stream.device)
        amount = self.offset[edits].expand(-1, stream.shape[1], -1)
        if self.read is not None:
            amount = amount - stream @ self.read[edits].transpose(1, 2)
        if self.features is not None:
            threshold, beta = self.features[:, edits]
            amount = torch.where(beta - amount <= threshold, beta, amount).where(threshold.isfinite(), amount)
            amount = amount * (threshold.isinf() | (rows.positions.to(stream.device)[..., None] > 0))
        if self.acts is not None:
            amount = amount * self.acts[edits].gather(1, rows.in_reply.to(stream.device).long())[..., None]
        if self.per_position is not None:
            own = rows.positions.to(stream.device)[..., None] == torch.arange(amount.shape[2], device=stream.device)
            amount = amount * (own | ~self.per_position[edits])
        return (stream.baddbmm if stream.requires_grad else stream.baddbmm_)(amount, self.write[edits])


class Interventions:
    """It leaves edits' gates to its callers."""

    def __init__(self, edits: Sequence[Edit], layout: Layout) -> None:
        slots: dict[Place, list[dict[int, Step]]] = defaultdict(list)
        for i, edit in enumerate(edits):
            for step in edit.steps:
                if not (free := [slot for slot in slots[step.place] if i not in slot]):
                    free = [{}]
                    slots[step.place] += free
                free[0][i] = layout.localised(step)
        self._slots, self._edits = dict(slots), len(edits)
        self._stacks: dict[Place, list[_Stack]] = {}

    def __contains__(self, place: Place) -> bool:
        return place in self._slots

    def apply(self, place: Place, stream: Stream, rows: Rows) -> Stream:
        """A new tensor: the stream may be a cached one that other candidates share."""
        if place not in self._stacks:  # Only now is it known which device this part of the model is on.
            self._stacks[place] = [_Stack.of(slot, self._edits, stream.device) for slot in self._slots[place]]
        edited = stream.to(torch.float32, copy=True)
        for stack in self._stacks[place]:
            edited = stack.apply(edited, rows)
        return edited.to(stream.dtype)
