"""The loss of LoRRA."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trimtab.model.tokens import Tokens
from trimtab.train.adapter_training import AdaptedModel
from trimtab.train.loop import Loss, Position
from trimtab.train.objectives import relative_distance


class Instructed(NamedTuple):
    """One reply, after its own prompt and after that prompt with each instruction."""

    plain: Tokens
    positive: Tokens
    negative: Tokens


@dataclass(frozen=True)
class Shifting:
    """At each reply token, move the activations by a multiple of the difference that the instructions make."""

    layers: Sequence[int]
    strength: float
    model: AdaptedModel

    def __call__(self, batch: Sequence[Instructed], position: Position) -> Iterator[Loss]:
        reply_tokens = sum(len(one.plain.reply) for one in batch)
        longest = max(len(sequence) for one in batch for sequence in one)
        at_once = max(1, self.model.pass_tokens // longest)
        for start in range(0, len(batch), at_once):
            sides = list(zip(*batch[start : start + at_once], strict=True))
            with self.model.before_training():
                plain, positive, negative = (self.model.states(side, self.layers) for side in sides)
            wanted = plain + self.strength * (positive - negative)
            distances = relative_distance(self.model.states(sides[0], self.layers), wanted)
            yield Loss(distances.mean(0).sum() / reply_tokens)
