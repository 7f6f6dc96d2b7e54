"""What is minimised. An objective is called with a batch, and gives its loss in parts. See `loop.Objective`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from jaxtyping import Float
from torch import Tensor

from trimtab.core.edit import Edit
from trimtab.model.interventions import Interventions
from trimtab.model.tokens import Tokens
from trimtab.train.batches import passes_of
from trimtab.train.forward import TrainableModel
from trimtab.train.loop import Loss, Position


@dataclass(frozen=True)
class ReplyLoss:
    """Cross-entropy on the replies, as the mean over all the reply tokens of a batch. Prompts are not trained on."""

    model: TrainableModel
    edit: Interventions | None = None
    """An edit that acts in every pass. Gradients flow through it."""

    @classmethod
    def under(cls, edit: Edit, model: TrainableModel) -> Self:
        return cls(model, Interventions.from_edits([edit], model.layout))

    def __call__(self, batch: Sequence[Tokens], position: Position) -> Iterator[Loss]:
        reply_tokens = sum(len(sequence.reply) for sequence in batch)
        for sequences in passes_of(batch, self.model.pass_tokens):
            yield Loss(-self.model.reply_logprobs(sequences, self.edit).sum() / reply_tokens)


def relative_distance(
    states: Float[Tensor, "layers tokens width"], wanted: Float[Tensor, "layers tokens width"]
) -> Float[Tensor, "layers tokens"]:
    """How far each activation is from the wanted one, as a share of that one's norm."""
    return (states - wanted).norm(dim=-1) / wanted.norm(dim=-1)
