"""Many edits stacked as tensors, so that each row of a batch gets its own."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from trimtab.core.edit import Edit, Step


@dataclass(frozen=True)
class _Stack:
    """At most one step from each edit, all at one layer. An edit with none has zeros."""

    read: Float[Tensor, "edits rank width"] | None
    """`alpha · R`, or None where every step only adds."""
    write: Float[Tensor, "edits rank width"]
    offset: Float[Tensor, "edits 1 rank"]
    acts: Bool[Tensor, "edits 2"]
    """Whether the step acts on prompt tokens, and on reply tokens."""

    @classmethod
    def of(cls, steps: dict[int, Step], edits: int, device: torch.device) -> "_Stack":
        rank, width = max(step.write.shape for step in steps.values())
        read, write = torch.zeros(2, edits, rank, width)
        offset, acts = torch.zeros(edits, 1, rank), torch.zeros(edits, 2, dtype=torch.bool)
        for i, step in steps.items():
            own = len(step.write)
            read[i, :own] = torch.tensor(step.alpha * step.read)
            write[i, :own] = torch.tensor(step.write)
            offset[i, 0, :own] = torch.tensor(step.beta + step.alpha * step.read @ step.centre)
            acts[i] = torch.tensor([step.scope != "reply", step.scope != "prompt"])
        return cls(read.to(device) if read.any() else None, write.to(device), offset.to(device), acts.to(device))


class Bank:
    def __init__(self, edits: Sequence[Edit], device: torch.device) -> None:
        slots: dict[int, list[dict[int, Step]]] = defaultdict(list)
        for i, edit in enumerate(edits):
            for step in edit.steps:
                if not (free := [slot for slot in slots[step.layer] if i not in slot]):
                    free = [{}]
                    slots[step.layer] += free
                free[0][i] = step
        self._stacks = {layer: [_Stack.of(slot, len(edits), device) for slot in slots[layer]] for layer in slots}

    @property
    def layers(self) -> set[int]:
        return set(self._stacks)

    def apply(
        self,
        layer: int,
        stream: Float[Tensor, "rows length width"],
        edit_of_row: Int[Tensor, " rows"],
        in_reply: Bool[Tensor, "rows length"],
    ) -> Float[Tensor, "rows length width"]:
        """A new tensor: the stream may be a cached one that other candidates share."""
        edited = stream.float()
        for stack in self._stacks[layer]:
            amount = stack.offset[edit_of_row]
            if stack.read is not None:
                amount = amount - edited @ stack.read[edit_of_row].transpose(1, 2)
            gate = stack.acts[edit_of_row].gather(1, in_reply.long())
            edited = torch.baddbmm(edited, amount * gate[..., None], stack.write[edit_of_row])
        return edited.to(stream.dtype)
