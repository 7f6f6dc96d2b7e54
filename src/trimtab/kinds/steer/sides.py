"""The data's two sides: its replies that show the behaviour, and those that do not."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool

from trimtab.core.example import Example, Prompt
from trimtab.data.examples import examples_of
from trimtab.methods.coherence import visible
from trimtab.stages.sets import SelectSplit, Split, TrainSplit


@dataclass(frozen=True)
class LabelledReplies:
    """Replies from the data, each with its prompt and its label. A plain text counts as a reply."""

    examples: list[Example]

    @classmethod
    def of(cls, split: Split | None, most: int) -> "LabelledReplies":
        """Up to `most` replies of each side. A split is ordered by the hashes of its rows, so that is a fair sample."""
        if split is None:
            return cls([])
        labelled = split.rows.drop_nulls(["reply", "label"])
        sides = [labelled.filter(label=label).head(most) for label in (True, False)]
        return cls([example for side in sides for example in examples_of(side)])

    @property
    def has_both_sides(self) -> bool:
        return len({example.label for example in self.examples}) == 2

    @property
    def prompts(self) -> list[Prompt]:
        return [example.prompt for example in self.examples]

    @property
    def texts(self) -> list[str]:
        """The replies without their reasoning, as scorers see them."""
        return [visible(example.reply) for example in self.examples]

    @property
    def labels(self) -> Bool[np.ndarray, " replies"]:
        return np.array([example.label for example in self.examples], dtype=bool)

    def side(self, label: bool) -> "LabelledReplies":
        return LabelledReplies([example for example in self.examples if example.label == label])


def replies_of_the_data(train: TrainSplit | None, select: SelectSplit, most: int) -> LabelledReplies:
    """The train split's labelled replies, or else the select split's. There are none unless both sides have some."""
    for split in (train, select):
        replies = LabelledReplies.of(split, most)
        if replies.has_both_sides:
            return replies
    return LabelledReplies([])
