"""Edits as a torch module, which applies a different edit to each row of a batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from trimtab.core.edit import Edit, FeatureStep, Place, Step
from trimtab.core.errors import BadInput
from trimtab.model.layout import Layout

Stream = Float[Tensor, "rows length width"]


@dataclass(frozen=True)
class BatchIndex:
    """Where each token of a batch stands in its sequence, and which edit each row gets."""

    positions: Int[Tensor, "rows length"]
    in_reply: Bool[Tensor, "rows length"]
    edit_of_row: Int[Tensor, " rows"]


def _folded(step: Step) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `read`, `write` and `offset` with which a step is `h' = h + writeᵀ(offset - read · h)`."""
    offset = step.beta + step.alpha * np.sum(step.read * step.centre, axis=1)
    return step.alpha * step.read, step.write, offset


class StackedSteps(nn.Module):
    """At most one step from each edit, all at one place. Zeros stand for a missing step and pad a low rank.

    A tensor that no step needs is None, and its part of the computation is left out.
    """

    read: Float[Tensor, "edits rank width"] | None
    write: Float[Tensor, "edits rank width"]
    offset: Float[Tensor, "edits 1 rank"]
    may_read: Bool[Tensor, "edits 1 1"] | None
    """False for a step that only adds a vector, so that training cannot make that step depend on the stream."""
    in_scope: Bool[Tensor, "edits 2"] | None
    """Whether each step acts on prompt tokens, and whether it acts on reply tokens."""
    per_position: Bool[Tensor, "edits 1 1"] | None
    threshold: Float[Tensor, "edits 1 1"] | None
    """The threshold of each `FeatureStep`. Other steps have minus infinity."""
    feature_beta: Float[Tensor, "edits 1 1"] | None

    def __init__(self, steps: Mapping[int, Step], edits: int, trainable: bool) -> None:
        """`steps` holds each step under the index of its edit, and `edits` is the number of edits."""
        super().__init__()
        rank, width = max(step.write.shape for step in steps.values())
        read = np.zeros((edits, rank, width), np.float32)
        write = np.zeros((edits, rank, width), np.float32)
        offset = np.zeros((edits, 1, rank), np.float32)
        in_scope = np.ones((edits, 2), bool)
        per_position = np.zeros((edits, 1, 1), bool)
        threshold = np.full((edits, 1, 1), -np.inf, np.float32)
        feature_beta = np.zeros((edits, 1, 1), np.float32)
        for index, step in steps.items():
            used = slice(len(step.write))
            read[index, used], write[index, used], offset[index, 0, used] = _folded(step)
            in_scope[index] = (step.scope != "reply", step.scope != "prompt")
            per_position[index] = step.per_position
            if isinstance(step, FeatureStep):
                threshold[index] = step.threshold
                feature_beta[index] = step.beta[0]

        may_read = np.reshape(read.any(axis=(1, 2)), (edits, 1, 1))
        has_features = np.isfinite(threshold).any()
        self._hold("read", read, needed=may_read.any(), trainable=trainable)
        self._hold("write", write, trainable=trainable)
        self._hold("offset", offset, trainable=trainable)
        self._hold("may_read", may_read, needed=trainable)
        self._hold("in_scope", in_scope, needed=not in_scope.all())
        self._hold("per_position", per_position, needed=per_position.any())
        self._hold("threshold", threshold, needed=has_features)
        self._hold("feature_beta", feature_beta, needed=has_features)

    def _hold(self, name: str, array: np.ndarray, *, needed: bool | np.bool_ = True, trainable: bool = False) -> None:
        if not needed:
            self.register_buffer(name, None)
        elif trainable:
            self.register_parameter(name, nn.Parameter(torch.from_numpy(array)))
        else:
            self.register_buffer(name, torch.from_numpy(array))

    def forward(self, stream: Stream, batch: BatchIndex) -> Stream:
        """Apply each row's step. Without gradients, `stream` is changed in place."""
        edits = batch.edit_of_row.to(stream.device)
        amount = self.offset[edits].expand(-1, stream.shape[1], -1)  # How much of each row of `write` to add.
        if self.read is not None:
            read = self.read if self.may_read is None else self.read * self.may_read
            amount = amount - stream @ read[edits].transpose(1, 2)
        if self.threshold is not None and self.feature_beta is not None:
            threshold = self.threshold[edits]
            beta = self.feature_beta[edits]
            is_feature = threshold.isfinite()
            inactive = is_feature & (beta - amount <= threshold)
            at_first_token = batch.positions.to(stream.device)[..., None] <= 0
            amount = torch.where(inactive, beta, amount) * ~(is_feature & at_first_token)
        if self.in_scope is not None:
            acts = self.in_scope[edits].gather(1, batch.in_reply.to(stream.device).long())
            amount = amount * acts[..., None]
        if self.per_position is not None:
            ranks = torch.arange(amount.shape[2], device=stream.device)
            at_own_position = batch.positions.to(stream.device)[..., None] == ranks
            amount = amount * (at_own_position | ~self.per_position[edits])
        if torch.is_grad_enabled():
            return stream.baddbmm(amount, self.write[edits])
        return stream.baddbmm_(amount, self.write[edits])

    def current_step(self, index: int, initial: Step) -> Step | None:
        """The step that the tensors now hold for an edit, or None if they still hold `initial`."""
        used = slice(len(initial.write))
        write = _array(self.write[index, used])
        offset = _array(self.offset[index, 0, used])
        read = np.zeros_like(write) if self.read is None else _array(self.read[index, used])
        before = [part.astype(np.float32) for part in _folded(initial)]
        if all(map(np.array_equal, (read, write, offset), before)):
            return None
        current = replace(initial, write=write, beta=offset, centre=np.zeros_like(write[0]))
        return replace(current, read=read, alpha=1.0) if read.any() else replace(current, read=write, alpha=0.0)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy().copy()


def _has_free_values(step: Step) -> bool:
    """Whether any values make a valid step. A sublayer's step must stay a projection, and a feature's is fixed."""
    return step.site not in ("attention", "mlp") and not isinstance(step, FeatureStep)


class Interventions(nn.Module):
    """Applies a different edit to each row of a batch. The caller evaluates `Edit.gate` and picks each row's edit.

    The edits are float32 tensors of fixed shapes, and `forward` never branches on their values, so it can be captured
    in a graph.
    """

    def __init__(self, edits: Sequence[Edit], layout: Layout, trainable: bool = False) -> None:
        super().__init__()
        self._edits = tuple(edits)
        self._stacks_at: dict[Place, list[int]] = {}
        """For each place, the indices of its stacks, in the order in which they apply."""
        self._stack_of_step: list[list[int]] = []
        """For each edit, the index of the stack that holds each of its steps."""
        self._steps: list[dict[int, Step]] = []
        """For each stack, the steps that it was built from, by the index of their edit."""
        for index, edit in enumerate(edits):
            self._stack_of_step.append([self._assign(index, layout.localised(step)) for step in edit.steps])

        self.stacks = nn.ModuleList(StackedSteps(steps, len(edits), trainable) for steps in self._steps)
        for place, numbers in self._stacks_at.items():
            device = layout.device_of(place)
            if device.type != "cpu":
                for number in numbers:
                    self.stacks[number].to(device)

    def _assign(self, edit: int, step: Step) -> int:
        """Put a step in the first stack at its place that has no step of its edit, and give that stack's index."""
        numbers = self._stacks_at.setdefault(step.place, [])
        for number in numbers:
            if edit not in self._steps[number]:
                self._steps[number][edit] = step
                return number
        numbers.append(len(self._steps))
        self._steps.append({edit: step})
        return numbers[-1]

    @classmethod
    def from_edits(cls, edits: Sequence[Edit], layout: Layout, *, trainable: bool = False) -> Self:
        """Build the module for a model, on that model's devices.

        The steps' vectors and amounts are buffers, or with `trainable` they are parameters. Places, scopes and gates
        are never trained.
        """
        if trainable and not all(_has_free_values(step) for edit in edits for step in edit.steps):
            raise BadInput(
                "A step that clamps a dictionary's feature, or that ablates what attention or an MLP writes, cannot be "
                "trained. Train a plain step on the residual stream, the heads or the neurons instead."
            )
        return cls(edits, layout, trainable)

    def to_edits(self) -> list[Edit]:
        """The edits that the module now applies. An edit whose tensors have not changed keeps its identity."""
        edits = []
        for index, edit in enumerate(self._edits):
            steps = []
            for step, number in zip(edit.steps, self._stack_of_step[index], strict=True):
                changed = self._stack(number).current_step(index, self._steps[number][index])
                steps.append(changed or step)
            edits.append(Edit(tuple(steps), edit.gate))
        return edits

    def _stack(self, number: int) -> StackedSteps:
        stack = self.stacks[number]
        assert isinstance(stack, StackedSteps)
        return stack

    def __contains__(self, place: Place) -> bool:
        return place in self._stacks_at

    def forward(self, place: Place, stream: Stream, batch: BatchIndex) -> Stream:
        """The activations at a place after the edits there. `stream` is not changed, since callers may reuse it."""
        if place not in self._stacks_at:
            return stream
        stacks = [self._stack(number) for number in self._stacks_at[place]]
        edited = stream.to(stacks[0].write.device, torch.float32, copy=True)
        for stack in stacks:
            edited = stack(edited, batch)
        return edited.to(stream)
