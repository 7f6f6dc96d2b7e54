"""Score many edits on the same teacher-forced replies.

Results have one column per reply token, with the sequences' replies laid end to end. To save memory, logits are
computed for only a few positions of one edit at a time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from trimtab.backends.exact.engine import Engine, retry_with_smaller_batches
from trimtab.backends.exact.gates import closed
from trimtab.backends.exact.packing import PackedBatch
from trimtab.core.edit import ORIGINAL, Edit
from trimtab.model.tokens import Tokens

States = Float[Tensor, "predictors width"]
"""The last layer at the positions that predict reply tokens."""

_CPU_SOFTMAX_ROWS = 16
"""Rows of float32 logits that fit a processor's cache."""
_SHARE_OF_A_PASS = 1 / 4
"""A batch is kept smaller than a pass, since KL holds a distribution over the vocabulary for each of its tokens."""


@dataclass(frozen=True)
class ScoringBatch:
    """A packed batch, and the reply tokens that it predicts, in the order of their predictors."""

    packed: PackedBatch
    predictors: Int[Tensor, " predictors"]
    """The distinct positions in the flattened rows that predict a reply token. Replies that start alike share some."""
    predictor_of_token: Int[Tensor, " tokens"]
    """For each reply token, its index into `predictors`."""
    targets: Int[Tensor, " tokens"]
    """Each reply token's id."""
    columns: Int[Tensor, " tokens"]
    """Each reply token's column in the result."""
    first_token_of: list[int]
    """For each predictor, the index of the first reply token that it predicts. The last entry counts the tokens."""


def _tokens_to_run(engine: Engine, sequence: Tokens) -> Tokens:
    """The last token predicts nothing, so it is left out, unless it decides the whole sequence's rotary frequencies."""
    return sequence if engine.positions.changes_at(len(sequence)) else sequence.without_last()


def _reply_lengths(sequences: Sequence[Tokens]) -> list[int]:
    return [len(sequence.reply) for sequence in sequences]


def scoring_batches(engine: Engine, sequences: Sequence[Tokens], *, small: bool = False) -> list[ScoringBatch]:
    """Pack sequences for scoring. A batch with no reply token is left out.

    `small` batches are for a backward pass, which keeps every module's activations.
    """
    first_column = [0, *accumulate(_reply_lengths(sequences))]
    to_run = [_tokens_to_run(engine, sequence) for sequence in sequences]
    batches = []
    for packed in engine.lay_out(to_run) if small else engine.fill_passes(to_run, _SHARE_OF_A_PASS):
        members = [index for index in packed.paths if sequences[index].reply]
        if not members:
            continue
        positions = torch.cat([packed.paths[index][sequences[index].predictors] for index in members])
        targets = torch.tensor([token for index in members for token in sequences[index].reply])
        columns = torch.cat([torch.arange(first_column[index], first_column[index + 1]) for index in members])
        positions, order = positions.sort(stable=True)
        predictors, predictor_of_token, counts = positions.unique_consecutive(return_inverse=True, return_counts=True)
        batch = ScoringBatch(
            packed,
            predictors=predictors.to(engine.device),
            predictor_of_token=predictor_of_token.to(engine.device),
            targets=targets[order].to(engine.device),
            columns=columns[order],
            first_token_of=[0, *accumulate(counts.tolist())],
        )
        batches.append(batch)
    return batches


def _states_by_edit(engine: Engine, batch: ScoringBatch, edits: Sequence[Edit]) -> Iterator[tuple[int, States]]:
    """Each edit's index, with the predictors' last layer under that edit. Edits with no steps come first."""
    inputs = engine.inputs(batch.packed)
    original = engine.forward(inputs, {engine.first_layer(edit) for edit in edits})
    for index, edit in enumerate(edits):
        if not edit.steps:
            yield index, original[engine.depth].flatten(0, 1)[batch.predictors]

    with_steps = [index for index, edit in enumerate(edits) if edit.steps]
    for edit_batch in engine.edit_batches([edits[index] for index in with_steps], inputs.ids.numel()):
        edited = engine.resume(inputs, original, edit_batch, batch.predictors)
        for member, states in zip(edit_batch.indices, edited, strict=True):
            yield with_steps[member], states


def _log_softmax(engine: Engine, states: States) -> Iterator[Float[Tensor, "rows vocabulary"]]:
    """The float32 log-probabilities of the next token, for a few states at a time."""
    rows = _CPU_SOFTMAX_ROWS if engine.device.type == "cpu" else engine.limits.logit_rows
    for part in states.split(engine.limits.logit_rows):
        for logits in engine.unembed(part).split(rows):
            yield logits.log_softmax(-1, dtype=torch.float32)


def target_logprobs(engine: Engine, states: States, batch: ScoringBatch) -> Float[Tensor, " tokens"]:
    """The log-probability of each of a batch's reply tokens, from its predictors' states."""
    values = []
    start = 0
    for distributions in _log_softmax(engine, states):
        end = start + len(distributions)
        tokens = slice(batch.first_token_of[start], batch.first_token_of[end])
        values.append(distributions[batch.predictor_of_token[tokens] - start, batch.targets[tokens]])
        start = end
    return torch.cat(values)


class OriginalDistributions:
    """The original model's next-token distributions at some positions."""

    def __init__(self, engine: Engine, states: States) -> None:
        self._engine = engine
        self._parts = []
        for log_p in _log_softmax(engine, states):
            p = log_p.exp()
            negative_entropy = torch.linalg.vecdot(p, log_p)
            self._parts.append((p, negative_entropy))

    def divergence(self, states: States, other: Engine | None = None) -> Float[Tensor, " predictors"]:
        """KL(original ‖ other) at each position, from the other model's states. Give its engine if it has its own."""
        kl = []
        for (p, negative_entropy), log_q in zip(self._parts, _log_softmax(other or self._engine, states), strict=True):
            kl.append(negative_entropy - torch.linalg.vecdot(p, log_q))
        return torch.cat(kl).clamp(min=0)  # Rounding can dip below zero. NaN stays NaN.


def _gate_closed(
    engine: Engine, sequences: Sequence[Tokens], edits: Sequence[Edit]
) -> Bool[np.ndarray, "edits tokens"]:
    """The reply tokens on which each edit does not act, because its gate did not fire on their prompt."""
    return closed(engine, sequences, edits).repeat(_reply_lengths(sequences), axis=1)


@retry_with_smaller_batches
def logprobs(engine: Engine, sequences: Sequence[Tokens], edits: Sequence[Edit]) -> Float[np.ndarray, "edits tokens"]:
    """The log-probability of each reply token under each edit."""
    gate_closed = _gate_closed(engine, sequences, edits)
    to_run = [*edits, ORIGINAL] if gate_closed.any() else edits
    table = torch.empty(len(to_run), sum(_reply_lengths(sequences)))
    for batch in engine.progress.track(scoring_batches(engine, sequences), "Scoring replies"):
        on_device = torch.empty(len(to_run), len(batch.columns), device=engine.device)
        for index, states in _states_by_edit(engine, batch, to_run):
            on_device[index] = target_logprobs(engine, states, batch)
        table[:, batch.columns] = on_device.cpu()
    if gate_closed.any():
        return np.where(gate_closed, table[-1], table[:-1])
    return table.numpy()


@retry_with_smaller_batches
def divergence(engine: Engine, sequences: Sequence[Tokens], edits: Sequence[Edit]) -> Float[np.ndarray, "edits tokens"]:
    """KL(original ‖ edited) of the distribution that predicts each reply token."""
    table = torch.empty(len(edits), sum(_reply_lengths(sequences)))
    for batch in engine.progress.track(scoring_batches(engine, sequences), "Measuring KL"):
        states_by_edit = _states_by_edit(engine, batch, [ORIGINAL, *edits])
        _, original_states = next(states_by_edit)
        original = OriginalDistributions(engine, original_states)
        on_device = torch.empty(len(edits), len(batch.predictors), device=engine.device)
        for index, states in states_by_edit:
            on_device[index - 1] = original.divergence(states)
        table[:, batch.columns] = on_device[:, batch.predictor_of_token].cpu()
        del original  # Otherwise it would still take up memory while the next batch's is made.
    return np.where(_gate_closed(engine, sequences, edits), 0, table.numpy())


def _last_states(engine: Engine, sequences: Sequence[Tokens], edit: Edit = ORIGINAL) -> Float[Tensor, "tokens width"]:
    """The last layer at the position that predicts each reply token."""
    states = torch.empty(sum(_reply_lengths(sequences)), engine.width, dtype=engine.dtype, device=engine.device)
    for batch in scoring_batches(engine, sequences):
        _, at_predictors = next(_states_by_edit(engine, batch, [edit]))
        states[batch.columns] = at_predictors[batch.predictor_of_token]
    return states


@retry_with_smaller_batches
def prompt_divergence(
    engine: Engine, sequences: Sequence[Tokens], *rewordings: Sequence[Tokens]
) -> Float[np.ndarray, "rewordings tokens"]:
    """KL at each reply token when the prompt is changed instead of the model. All lists hold the same replies."""
    size = engine.limits.logit_rows
    parts = [_last_states(engine, version).split(size) for version in (sequences, *rewordings)]
    kl = []
    for original_states, *reworded_states in zip(*parts, strict=True):
        original = OriginalDistributions(engine, original_states)
        kl.append(torch.stack([original.divergence(states) for states in reworded_states]))
    return torch.cat(kl, dim=1).cpu().numpy()


@retry_with_smaller_batches
def model_divergence(
    engine: Engine,
    other: Engine,
    sequences: Sequence[Tokens],
    others_sequences: Sequence[Tokens],
    edit: Edit = ORIGINAL,
) -> Float[np.ndarray, " tokens"]:
    """KL(this model ‖ the other under the edit) at each reply token. Each has its own prompts, and the same replies."""
    other.limits = engine.limits
    size = engine.limits.logit_rows
    own_parts = _last_states(engine, sequences).split(size)
    under_the_edit = _last_states(other, others_sequences, edit)
    (gate_closed,) = _gate_closed(other, others_sequences, [edit])
    if gate_closed.any():
        is_unedited = torch.from_numpy(gate_closed).to(other.device)[:, None]
        under_the_edit = torch.where(is_unedited, _last_states(other, others_sequences), under_the_edit)
    others_parts = under_the_edit.split(size)
    kl = []
    for own_states, others_states in zip(own_parts, others_parts, strict=True):
        kl.append(OriginalDistributions(engine, own_states).divergence(others_states, other))
    return torch.cat(kl).cpu().numpy()
