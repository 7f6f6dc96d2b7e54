"""What a kind of study tells `trimtab check`: what it will cost, and what the model will be shown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trimtab.data.splitting import SPLITS
from trimtab.graph.needs import StudySettings

SHORT_PROMPT_TOKENS = 18
"""The length of an ordinary prompt, where none has been measured."""

_PASSES_IN_A_STEP = 3
"""What a trained token costs, in forward passes."""
_TEMPLATE_TOKENS = 24
"""About what a chat template adds. Training runs those tokens for every sample."""


@dataclass(frozen=True)
class DataSize:
    """How large a study's data and model are."""

    study: StudySettings
    examples: Mapping[str, int]
    """The number in each split, and in each other data set by the name of its asset."""
    prompt_tokens: float
    """The mean number that a prompt does not share with the other prompts."""
    reply_tokens: float
    depth: int
    neurons: int
    """The number in one block."""

    @property
    def example_tokens(self) -> float:
        return self.prompt_tokens + self.reply_tokens

    @property
    def all_examples(self) -> int:
        return sum(self.examples[split] for split in SPLITS)

    def tokens_to_train(self, samples: float, sample_tokens: float | None = None) -> float:
        """What it costs to train on this many samples, which by default are as long as the study's examples."""
        return _PASSES_IN_A_STEP * samples * ((sample_tokens or self.example_tokens) + _TEMPLATE_TOKENS)


@dataclass(frozen=True)
class Cost:
    tokens: float
    """The tokens that go through the whole depth of the model."""
    cached_splits: Sequence[str] = ()
    """The splits whose activations are cached at every layer."""
    other_vectors: int = 0
    """How many more activation vectors are stored."""


class ShownExample(NamedTuple):
    """One example's tokens, and the indices of those that are read."""

    ids: Sequence[int]
    read: Sequence[int]
