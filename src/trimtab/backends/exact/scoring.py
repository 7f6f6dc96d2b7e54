"""Score many edits on the same teacher-forced replies.

Results have one column per reply token, the sequences' replies laid end to end. Logits exist only for a few scored
positions of one edit at a time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from trimtab.backends.exact.engine import Engine, shrinking
from trimtab.backends.exact.gates import closed
from trimtab.backends.exact.packing import Block
from trimtab.core.edit import ORIGINAL, Edit
from trimtab.model.tokens import Tokens

States = Float[Tensor, "scored width"]

_CPU_SOFTMAX_ROWS = 16
"""Rows of float32 logits that fit a processor's cache."""


@dataclass(frozen=True)
class Scored:
    """The reply tokens that one block predicts."""

    block: Block
    slots: Int[Tensor, " scored"]
    """The distinct positions to unembed."""
    slot_of: Int[Tensor, " tokens"]
    targets: Int[Tensor, " tokens"]
    columns: Int[Tensor, " tokens"]


def _to_run(engine: Engine, sequence: Tokens) -> Tokens:
    """The last token predicts nothing, so it is left out, unless it decides the whole sequence's rotary frequencies."""
    return sequence if engine.positions.changes_at(len(sequence)) else sequence.without_last()


def scored_blocks(engine: Engine, sequences: Sequence[Tokens]) -> list[Scored]:
    starts = [0, *accumulate(len(sequence.reply) for sequence in sequences)]
    blocks = []
    for block in engine.lay_out([_to_run(engine, sequence) for sequence in sequences]):
        members = [(i, sequences[i], path) for i, path in block.paths.items() if sequences[i].reply]
        if members:
            predictors = torch.cat([path[sequence.predictors] for _, sequence, path in members])
            slots, slot_of = predictors.to(engine.device).unique(return_inverse=True)
            targets = torch.tensor([token for _, sequence, _ in members for token in sequence.reply])
            columns = torch.cat([torch.arange(starts[i], starts[i + 1]) for i, _, _ in members])
            blocks.append(Scored(block, slots, slot_of, targets.to(engine.device), columns))
    return blocks


def _last_layer(engine: Engine, scored: Scored, edits: Sequence[Edit]) -> Iterator[tuple[int, States]]:
    """The scored positions' last layer under each edit, by its index. Those with no steps come first."""
    inputs, real = engine.inputs(scored.block), [i for i, edit in enumerate(edits) if edit.steps]
    streams = engine.forward(inputs, set(map(engine.first_layer, edits)))
    yield from ((i, streams[engine.depth].flatten(0, 1)[scored.slots]) for i, one in enumerate(edits) if not one.steps)
    for cohort in engine.cohorts([edits[i] for i in real], inputs.ids.numel()):
        last = engine.resume(inputs, streams, cohort, scored.slots)
        yield from zip((real[i] for i in cohort.indices), last, strict=True)


def _log_softmax(engine: Engine, states: States) -> Iterator[Float[Tensor, "rows vocabulary"]]:
    rows = _CPU_SOFTMAX_ROWS if engine.device.type == "cpu" else engine.limits.logit_rows
    for part in states.split(engine.limits.logit_rows):
        for logits in engine.unembed(part).split(rows):
            yield logits.log_softmax(-1, dtype=torch.float32)


def target_logprobs(engine: Engine, states: States, scored: Scored) -> Float[Tensor, " tokens"]:
    order = scored.slot_of.argsort(stable=True)
    slots, targets = scored.slot_of[order], scored.targets[order]
    ends = [0, *torch.bincount(slots).cumsum(0).tolist()]
    values, at = [], 0
    for logprobs in _log_softmax(engine, states):
        own = slice(ends[at], ends[at + len(logprobs)])
        values.append(logprobs[slots[own] - at, targets[own]])
        at += len(logprobs)
    return torch.cat(values)[order.argsort()]


class _Reference:
    """The original model's next-token distributions at some positions."""

    def __init__(self, engine: Engine, states: States) -> None:
        self._engine = engine
        self._parts = []
        for logprobs in _log_softmax(engine, states):
            probabilities = logprobs.exp()
            self._parts.append((probabilities, torch.linalg.vecdot(probabilities, logprobs)))

    def divergence(self, states: States) -> Float[Tensor, " scored"]:
        parts = zip(self._parts, _log_softmax(self._engine, states), strict=True)
        kl = torch.cat([own - torch.linalg.vecdot(probabilities, other) for (probabilities, own), other in parts])
        return kl.clamp(min=0)  # Rounding can dip below zero. NaN stays NaN.


def _table(sequences: Sequence[Tokens], edits: Sequence[Edit]) -> Float[Tensor, "edits tokens"]:
    return torch.empty(len(edits), sum(len(sequence.reply) for sequence in sequences))


def _closed_tokens(engine: Engine, sequences: Sequence[Tokens], edits: Sequence[Edit]) -> np.ndarray:
    return closed(engine, sequences, edits).repeat([len(sequence.reply) for sequence in sequences], axis=1)


@shrinking
def logprobs(engine: Engine, sequences: Sequence[Tokens], edits: Sequence[Edit]) -> Float[np.ndarray, "edits tokens"]:
    """The log-probability of each reply token under each edit."""
    shut = _closed_tokens(engine, sequences, edits)
    table = _table(sequences, edits := [*edits, *[ORIGINAL] * int(shut.any())])
    for scored in engine.progress.track(scored_blocks(engine, sequences), "Scoring replies"):
        for index, states in _last_layer(engine, scored, edits):
            table[index, scored.columns] = target_logprobs(engine, states, scored).cpu()
    return np.where(shut, table[-1], table[:-1]) if shut.any() else table.numpy()


@shrinking
def divergence(engine: Engine, sequences: Sequence[Tokens], edits: Sequence[Edit]) -> Float[np.ndarray, "edits tokens"]:
    """KL(original ‖ edited) of the distribution that predicts each reply token."""
    table = _table(sequences, edits)
    for scored in engine.progress.track(scored_blocks(engine, sequences), "Measuring KL"):
        edited = _last_layer(engine, scored, [ORIGINAL, *edits])
        reference = _Reference(engine, next(edited)[1])
        for index, states in edited:
            table[index - 1, scored.columns] = reference.divergence(states)[scored.slot_of].cpu()
    return np.where(_closed_tokens(engine, sequences, edits), 0, table.numpy())


@shrinking
def prompt_divergence(
    engine: Engine, sequences: Sequence[Tokens], *rewordings: Sequence[Tokens]
) -> Float[np.ndarray, "rewordings tokens"]:
    """KL at each reply token when the prompt is changed instead of the model. All lists hold the same replies."""

    def states(of: Sequence[Tokens]) -> Sequence[States]:
        last = torch.empty(_table(of, [ORIGINAL]).shape[1], engine.width, dtype=engine.dtype, device=engine.device)
        for scored in scored_blocks(engine, of):
            last[scored.columns] = next(_last_layer(engine, scored, [ORIGINAL]))[1][scored.slot_of]
        return last.split(engine.limits.logit_rows)

    parts = []
    for before, *afters in zip(*map(states, (sequences, *rewordings)), strict=True):
        parts.append(torch.stack(list(map(_Reference(engine, before).divergence, afters))))
    return torch.cat(parts, dim=1).cpu().numpy()
