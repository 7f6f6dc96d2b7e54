"""The loss of a circuit breaker."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from trimtab.model.tokens import Tokens
from trimtab.train.adapter_training import AdaptedModel
from trimtab.train.batches import passes_of
from trimtab.train.loop import Loss, Position
from trimtab.train.objectives import relative_distance

_NOISE = 1e-3


class Batch(NamedTuple):
    target: Sequence[Tokens]
    keep: Sequence[Tokens]


def _similarity(
    states: Float[Tensor, "layers tokens width"], original: Float[Tensor, "layers tokens width"]
) -> Float[Tensor, "layers tokens"]:
    """1 where two activations point the same way, and 0 where they are at right angles or further apart.

    The paper takes the cosine. That has no gradient at the start, where the two are equal, so training can stall there.
    The distance between the unit vectors has a gradient, once a little noise has parted them.
    """
    noise = _NOISE * normalize(torch.randn_like(original), dim=-1)
    apart = (normalize(states, dim=-1) - normalize(original, dim=-1) + noise).norm(dim=-1)
    return (1 - apart / 2**0.5).relu()


@dataclass(frozen=True)
class Rerouting:
    """Turn the activations on target replies at right angles to the original ones, and keep those on the others.

    Both losses count in full from the first step. If the second rises slowly, as in the paper, the adapter first
    reroutes every prompt, and may not find its way back. The distance on the others is relative to the activations'
    norm, so that one weight suits models of any scale.
    """

    layers: Sequence[int]
    keep_weight: float
    model: AdaptedModel

    def __call__(self, batch: Batch, position: Position) -> Iterator[Loss]:
        for states, original, share in self._passes(batch.target):
            similarity = share * _similarity(states, original).mean()
            yield Loss(similarity, {"similarity_on_target": similarity})
        for states, original, share in self._passes(batch.keep):
            distance = share * relative_distance(states, original).mean()
            yield Loss(self.keep_weight * distance, {"distance_on_others": distance})

    def _passes(self, sequences: Sequence[Tokens]) -> Iterator[tuple[Tensor, Tensor, float]]:
        """For each pass, the activations with and without the training so far, and its share of the reply tokens."""
        reply_tokens = sum(len(sequence.reply) for sequence in sequences)
        for some in passes_of(sequences, self.model.pass_tokens):
            with self.model.before_training():
                original = self.model.states(some, self.layers)
            yield self.model.states(some, self.layers), original, original.shape[1] / reply_tokens
