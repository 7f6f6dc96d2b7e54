"""The forms that a trained edit can take. Each holds several edits, which are trained side by side and never mix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.traced_model import ActivationEditor
from trimtab.core.edit import AS_TRAINED, Direction, LowRankMap, Place, Scope, Step
from trimtab.methods.operations import Operation
from trimtab.methods.search import Candidate
from trimtab.model.interventions import BatchIndex, Stream
from trimtab.model.tokens import Tokens
from trimtab.train.edit_passes import token_states

_COMPONENTS = 64
_LEAST_SPREAD = 1e-3
"""A component that varies less than this share of the first one is rounding error."""
_PACE_OF_READING = 0.3
"""A map sums many components, so the weight of each must move more slowly than its other parameters."""


class EditForm(ActivationEditor, Protocol):
    """Edits whose parameters are all of about size 1, so that one learning rate suits every model."""

    layer: int
    """The first layer that they change."""
    tensors: dict[str, Tensor]

    def trained(self) -> list[Candidate]:
        """Each edit as it now stands, as a direction and a strength."""


def _array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.detach().cpu().numpy(), np.float32)


def _unit_variance_rows(starts: Sequence[Candidate], device: torch.device) -> Float[Tensor, "edits width"]:
    units = torch.tensor(np.stack([direction.unit for direction, _ in starts]), dtype=torch.float32)
    return (units * units.shape[1] ** 0.5).to(device)


def _changed(stream: Stream, change: Stream, batch: BatchIndex, scope: Scope) -> Stream:
    if scope != "all":
        change = change * (batch.in_reply == (scope == "reply")).to(change.device)[..., None]
    return (stream + change).to(stream.dtype)


class Vectors:
    """`h' = h + v` at one layer."""

    def __init__(self, engine: Engine, starts: Sequence[Candidate], operation: Operation) -> None:
        self.layer = starts[0][0].layer
        self._starts, self._operation = starts, operation
        device = engine.layout.device_of(self.layer)
        lengths = [operation.signed(direction, strength) * direction.norm for direction, strength in starts]
        self._size = (torch.tensor(lengths) / engine.width**0.5).to(device)
        self.tensors = {"vector": _unit_variance_rows(starts, device).requires_grad_()}

    def __contains__(self, place: Place) -> bool:
        return place == self.layer

    def __call__(self, place: Place, stream: Stream, batch: BatchIndex) -> Stream:
        added = self._size[:, None] * self.tensors["vector"]
        return _changed(stream, added[batch.edit_of_row.to(added.device), None], batch, self._operation.scope)

    def trained(self) -> list[Candidate]:
        return [
            (replace(direction, vector=vector), strength * float(np.sqrt(np.mean(vector**2))))
            for (direction, strength), vector in zip(self._starts, _array(self.tensors["vector"]), strict=True)
        ]


class Ablations:
    """`h' = h - s · uuᵀh` on the embedding and on all that each block writes. Only the unit vector u is trained."""

    layer = 0

    def __init__(self, engine: Engine, starts: Sequence[Candidate], operation: Operation) -> None:
        self._starts, self._scope = starts, operation.scope
        self._shares = torch.tensor([strength for _, strength in starts]).to(engine.device)
        self.tensors = {"vector": _unit_variance_rows(starts, engine.device).requires_grad_()}
        # Where a norm follows a sublayer, the direction is removed times that norm's gain. See `Layout.localised`.
        ones = np.ones(engine.width)
        steps = [Step.along(ones, site.layer, site=site.site) for site in operation.sites(starts[0][0])]
        self._gains = {step.place: torch.tensor(engine.layout.localised(step).read[0]) for step in steps}

    def __contains__(self, place: Place) -> bool:
        return place in self._gains

    def __call__(self, place: Place, stream: Stream, batch: BatchIndex) -> Stream:
        vectors = self.tensors["vector"][batch.edit_of_row].to(stream.device)
        units = torch.nn.functional.normalize(vectors * self._gains[place].to(vectors), dim=1)[:, None]
        shares = self._shares[batch.edit_of_row].to(stream.device)[:, None, None]
        return _changed(stream, -shares * (stream.float() @ units.mT) * units, batch, self._scope)

    def trained(self) -> list[Candidate]:
        return [
            (replace(direction, vector=vector), strength)
            for (direction, strength), vector in zip(self._starts, _array(self.tensors["vector"]), strict=True)
        ]


@dataclass(frozen=True)
class Components:
    """The leading principal components of a layer, each scaled to a variance of 1.

    A map that reads these has few parameters to overfit with, and they all learn at one pace.
    """

    mean: Float[Tensor, " width"]
    rows: Float[Tensor, "components width"]
    of_the_behaviour: Float[Tensor, " components"]
    """Their mean on the behaviour's own sequences."""

    @classmethod
    def of(cls, engine: Engine, layer: int, own: Sequence[Tokens], neutral: Sequence[Tokens]) -> "Components":
        first, on_own = token_states(engine, own, layer)
        _, on_neutral = token_states(engine, neutral, layer)
        states = torch.cat([on_own, on_neutral]).double()
        mean = states.mean(dim=0)
        # The stream at a first token can be hundreds of times longer than at any other, so no component may read it.
        outlier = torch.nn.functional.normalize(first.double().mean(dim=0) - mean, dim=0)
        centred = states - mean
        centred -= torch.outer(centred @ outlier, outlier)
        _, spreads, axes = torch.linalg.svd(centred / len(centred) ** 0.5, full_matrices=False)
        count = min(_COMPONENTS, int((spreads > _LEAST_SPREAD * spreads[0]).sum()))
        rows = axes[:count] / spreads[:count, None]
        parts = (mean, rows, rows @ (on_own.double().mean(dim=0) - mean))
        return cls(*(part.float().to(engine.layout.device_of(layer)) for part in parts))


class LowRankMaps:
    """`h' = h + Wᵀ(b + A · z(h))` at one layer, where z gives the stream's principal components.

    These are the maps of LoReFT (Wu et al. 2024), without its constraint that the rows of W are orthonormal. At first A
    is zero, and the map adds the vector that it starts from.
    """

    def __init__(
        self, starts: Sequence[Candidate], operation: Operation, components: Components, rank: int, seed: int
    ) -> None:
        self.layer = starts[0][0].layer
        self._starts, self._operation, self._components = starts, operation, components
        count, width = components.rows.shape
        device = components.rows.device
        lengths = [operation.side * strength * direction.norm for direction, strength in starts]
        self._size = (torch.tensor(lengths) / width**0.5).to(device)

        write = torch.randn(len(starts), rank, width, generator=torch.Generator().manual_seed(seed)).to(device)
        write[:, 0] = _unit_variance_rows(starts, device)
        offset = torch.zeros(len(starts), rank)
        offset[:, 0] = 1
        tensors = {"write": write, "offset": offset, "read": torch.zeros(len(starts), rank, count)}
        self.tensors = {name: tensor.to(device).requires_grad_() for name, tensor in tensors.items()}

    def __contains__(self, place: Place) -> bool:
        return place == self.layer

    def _parts(self) -> tuple[Tensor, Tensor, Tensor]:
        """The `read`, `write` and `offset` of each edit, as a `LowRankMap` has them."""
        read = -_PACE_OF_READING * self.tensors["read"] @ self._components.rows
        offset = self.tensors["offset"] + read @ self._components.mean
        return read, self._size[:, None, None] * self.tensors["write"], offset

    def __call__(self, place: Place, stream: Stream, batch: BatchIndex) -> Stream:
        read, write, offset = (part[batch.edit_of_row.to(part.device)] for part in self._parts())
        amounts = offset[:, None] - stream.float() @ read.mT
        return _changed(stream, amounts @ write, batch, self._operation.scope)

    def trained(self) -> list[Candidate]:
        mean_amounts = (
            self.tensors["offset"] + _PACE_OF_READING * self.tensors["read"] @ self._components.of_the_behaviour
        )
        maps: list[Direction] = []
        for (start, _), amounts, read, write, offset in zip(self._starts, mean_amounts, *self._parts(), strict=True):
            vector = _array(self._operation.side * amounts @ write)
            parts: dict[str, Any] = {"read": _array(read), "write": _array(write), "offset": _array(offset)}
            length = float(np.linalg.norm(vector))
            maps.append(LowRankMap(self.layer, start.position, vector, length, AS_TRAINED, **parts))
        return [(learned, 1.0) for learned in maps]
