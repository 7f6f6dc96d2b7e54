"""Run a model on sequences: read it after every step, or add vectors at one step and see what it predicts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from trimtab.backends.exact.engine import Engine, retry_with_smaller_batches
from trimtab.backends.exact.packing import PackedBatch, Row, stacked
from trimtab.core.edit import Place
from trimtab.kinds.world.sample import Encoded
from trimtab.model.interventions import BatchIndex, Stream


@retry_with_smaller_batches
def states_after_steps(
    engine: Engine, sequences: Sequence[Encoded], layers: Sequence[int]
) -> dict[int, Float[Tensor, "steps width"]]:
    """By layer, the residual stream at each step's last token. It is on the host, in the model's precision."""
    starts = np.cumsum([0, *(len(sequence.ends) for sequence in sequences)]).tolist()
    states = {layer: torch.empty(starts[-1], engine.width, dtype=engine.dtype) for layer in layers}
    for batch in engine.progress.track(engine.fill_passes([one.tokens for one in sequences]), "Reading steps"):
        tokens = torch.cat([path[sequences[index].ends] for index, path in batch.paths.items()]).to(engine.device)
        steps = torch.cat([torch.arange(starts[index], starts[index + 1]) for index in batch.paths])
        streams = engine.forward(engine.inputs(batch), layers)
        for layer in layers:
            states[layer][steps] = streams[layer].flatten(0, 1)[tokens].to("cpu", engine.dtype)
    return states


@retry_with_smaller_batches
def likeliest_tokens(
    engine: Engine, last_layer: Float[Tensor, "states width"], count: int
) -> Int[np.ndarray, "states count"]:
    """The tokens that the model predicts from each state, the likeliest first."""
    parts = last_layer.split(engine.limits.logit_rows)
    return torch.cat([engine.unembed(part.to(engine.device)).topk(count).indices for part in parts]).cpu().numpy()


@dataclass(frozen=True)
class _Additions:
    """Adds a vector of its own to each of some tokens of a pass."""

    tokens: Int[Tensor, " edits"]
    vectors: dict[Place, Float[Tensor, "edits width"]]

    def __contains__(self, place: Place, /) -> bool:
        return place in self.vectors

    def __call__(self, place: Place, stream: Stream, batch: BatchIndex, /) -> Stream:
        added = self.vectors[place].to(stream)
        return stream.flatten(0, 1).index_add(0, self.tokens.to(stream.device), added).view_as(stream)


def _with_copies_of_the_last_token(engine: Engine, ids: Sequence[int], copies: int) -> PackedBatch:
    """Where the model takes a prefix tree, the copies share the tokens before them, which then run only once."""
    length = len(ids)
    if not engine.packs(length):
        rows = [Row(ids, range(length), [False] * length, {copy: range(length)}) for copy in range(copies)]
        return stacked(rows, tree=False)
    before = range(length - 1)
    paths: dict[int, Sequence[int]] = {copy: [*before, length - 1 + copy] for copy in range(copies)}
    positions = [*before, *[length - 1] * copies]
    return stacked([Row([*ids[:-1], *[ids[-1]] * copies], positions, [False] * len(positions), paths)], tree=True)


@retry_with_smaller_batches
def last_state_under_additions(
    engine: Engine, ids: Sequence[int], layers: Sequence[int], vectors: Float[Tensor, "edits layers width"]
) -> Float[Tensor, "edits width"]:
    """The last layer at the last token, under each edit. An edit adds a vector to that token at each of the layers."""
    limits = engine.limits
    at_once = limits.row_tokens if engine.packs(len(ids)) else max(1, limits.batch_tokens // len(ids))
    states = []
    for some in vectors.split(at_once):
        batch = _with_copies_of_the_last_token(engine, ids, len(some))
        tokens = batch.last_tokens().to(engine.device)
        additions = _Additions(tokens, dict(zip(layers, some.unbind(1), strict=True)))
        streams = engine.forward(engine.inputs(batch), [engine.depth], additions)
        states.append(streams[engine.depth].flatten(0, 1)[tokens])
    return torch.cat(states)
