"""The loss that brings an ablated model back toward the original."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from torch.nn.functional import kl_div

from trimtab.core.edit import Edit
from trimtab.model.interventions import Interventions
from trimtab.model.tokens import Tokens
from trimtab.train.adapter_training import AdaptedModel
from trimtab.train.batches import passes_of
from trimtab.train.loop import Loss, Position


@dataclass(frozen=True)
class DivergenceFromOriginal:
    """KL(original ‖ the model with its edit and adapter), as the mean over the reply tokens of a batch."""

    model: AdaptedModel
    edit: Interventions

    @classmethod
    def under(cls, edit: Edit, model: AdaptedModel) -> Self:
        return cls(model, Interventions.from_edits([edit], model.layout))

    def __call__(self, batch: Sequence[Tokens], position: Position) -> Iterator[Loss]:
        reply_tokens = sum(len(sequence.reply) for sequence in batch)
        # The original's distributions are kept beside the pass's own, so a pass takes half as many tokens.
        for sequences in passes_of(batch, self.model.pass_tokens // 2):
            with self.model.before_training():
                original = self.model.reply_distributions(sequences)
            healed = self.model.reply_distributions(sequences, self.edit)
            yield Loss(kl_div(healed, original, reduction="sum", log_target=True) / reply_tokens)
