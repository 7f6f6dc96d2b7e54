"""What trained edits minimise. Each edit's loss depends on its own parameters alone, so their sum trains each apart."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from trimtab.backends.exact.engine import Engine
from trimtab.model.tokens import Tokens
from trimtab.train.comparison import Comparison
from trimtab.train.edit_forms import EditForm
from trimtab.train.edit_passes import SharedPass
from trimtab.train.loop import Loss, Position
from trimtab.train.memory import tokens_that_fit

_DECAY = 0.8
_LIKELIHOOD_WEIGHT = 0.5
_FIRST_MULTIPLIER = 0.1
_MULTIPLIER_RATE = 0.2


@dataclass(frozen=True)
class EditBatch:
    comparisons: Sequence[Sequence[Comparison]]
    """In groups. The comparisons of one group train the same edits."""
    neutral: Sequence[Tokens]


def token_weights(sequence: Tokens, other: Tokens) -> Float[Tensor, " tokens"]:
    """Weights for a reply's tokens, which sum to 1 and are highest where it parts from the other reply.

    That is where the model decides which of the two to write. The rest of a reply mostly follows from its start.
    """
    count = len(sequence.reply)
    fork = min(max(sequence.shared_length(other) - sequence.prompt_length, 0), count - 1)
    weights = _DECAY ** (torch.arange(count) - fork).abs()
    return weights / weights.sum()


def preference_loss(preferred: Tensor, rejected: Tensor) -> Tensor:
    """From two replies' weighted mean log-probabilities per token.

    The first term sets the replies apart by what they do not share. Alone, it can be met by making both unlikely.
    """
    return -torch.nn.functional.logsigmoid(preferred - rejected) - _LIKELIHOOD_WEIGHT * preferred


class PreferenceWithinBudget:
    """Prefer one reply of each pair, while the KL on neutral prompts is held at a budget.

    Each edit's KL is charged at a multiplier of its own, which rises while the edit is over the budget and falls while
    it is under. The curve gets the figures of the first edit.
    """

    def __init__(self, engine: Engine, edits: EditForm, budget: float, pass_tokens: int | None = None) -> None:
        self._engine, self._edits, self._budget = engine, edits, budget
        self._pass_tokens = pass_tokens or min(engine.limits.batch_tokens, tokens_that_fit(engine.layout))
        count = len(next(iter(edits.tensors.values())))
        self._multipliers: Float[Tensor, " edits"] = torch.full((count,), _FIRST_MULTIPLIER).to(engine.device)
        self.tensors = {**edits.tensors, "multipliers": self._multipliers}

    def __call__(self, batch: EditBatch, position: Position) -> Iterator[Loss]:
        for comparisons in batch.comparisons:
            yield from self._preference(comparisons)
        yield from self._penalty(batch.neutral)

    def _preference(self, comparisons: Sequence[Comparison]) -> Iterator[Loss]:
        sequences = [sequence for one in comparisons for sequence in (one.first, one.second)]
        others = [sequence for one in comparisons for sequence in (one.second, one.first)]
        weights = torch.block_diag(*map(token_weights, sequences, others)).to(self._engine.device)
        shared = SharedPass(self._engine, sequences, self._edits.layer)
        for chosen in shared.divided(list(comparisons[0].signs), self._pass_tokens):
            means = shared.logprobs(self._edits, chosen) @ weights.T
            first, second = means[:, 0::2], means[:, 1::2]
            first_wins = torch.tensor([[one.signs[edit] > 0 for one in comparisons] for edit in chosen])
            first_wins = first_wins.to(means.device)
            losses = preference_loss(first.where(first_wins, second), second.where(first_wins, first)).mean(dim=1)
            yield Loss(losses.sum(), {"preference": losses[0]} if chosen[0] == 0 else {})

    def _penalty(self, neutral: Sequence[Tokens]) -> Iterator[Loss]:
        shared = SharedPass(self._engine, neutral, self._edits.layer, for_kl=True)
        for chosen in shared.divided(range(len(self._multipliers)), self._pass_tokens):
            kl = shared.kl(self._edits, chosen).mean(dim=1)
            spent = kl / self._budget
            excess = (spent.detach() - 1).clamp(max=1)  # One odd batch must not throw the multiplier far off.
            self._multipliers[chosen] *= torch.exp(_MULTIPLIER_RATE * excess)
            yield Loss(self._multipliers[chosen] @ spent, {"kl": kl[0]} if chosen[0] == 0 else {})
