"""The sequences of a split that a study reads, as tokens and as arrays of labels."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import polars as pl
from jaxtyping import Bool, Float, Int

from trimtab.core.errors import BadInput
from trimtab.core.result import Result
from trimtab.data.samples import spread_over_groups
from trimtab.kinds.world.sequences import LabelledSequence, sequences_in
from trimtab.model.tokens import Encoder, Tokens

UNLABELLED, UNKNOWN = -1, -2
"""In place of a label's index: no label, and a label that the train split lacks, which no probe can get right."""


class Labelling(Result):
    """The variables of a labelling, and all the labels that any of them takes in the train split."""

    name: str
    variables: list[str]
    labels: list[str]

    @classmethod
    def of(cls, name: str, sequences: Iterable[LabelledSequence]) -> "Labelling":
        variables: set[str] = set()
        labels: set[str | None] = set()
        for sequence in sequences:
            variables.update(sequence.states[name])
            labels.update(*sequence.states[name].values())
        return cls(name=name, variables=sorted(variables), labels=sorted(filter(None, labels)))

    def indices(self, without: Sequence[str] = ()) -> list[int]:
        return [index for index, label in enumerate(self.labels) if label not in without]


@dataclass(frozen=True)
class Encoded:
    tokens: Tokens
    ends: list[int]
    """The index of each step's last token, where the state after that step is read."""


def encoded(encoder: Encoder, steps: Sequence[str]) -> Encoded:
    """The steps as one plain text, with spaces between them, after the model's first token."""
    text = " ".join(steps)
    found = encoder.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, offsets = found["input_ids"], found["offset_mapping"]
    unknown = encoder.tokenizer.unk_token_id
    if unknown is not None and unknown in ids:
        raise BadInput(f"The model's tokenizer does not know {text[slice(*offsets[ids.index(unknown)])]!r}.")
    starts = [start for start, _ in offsets]
    ends: list[int] = []
    for step, after_its_space in zip(steps, accumulate(len(step) + 1 for step in steps), strict=True):
        count = bisect_left(starts, after_its_space - 1)
        if count == (ends[-1] if ends else 0) or offsets[count - 1][1] > after_its_space:
            raise BadInput(f"The model's tokenizer has no token that ends with the step {step[:60]!r}.")
        ends.append(count)
    return Encoded(Tokens((encoder.first_token, *ids), 1), ends)


class FirstTokens:
    """The token that each step begins with when it follows another. A prediction of that token stands for the step."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self.by_step: dict[str, int] = {}

    def of(self, steps: Iterable[str]) -> frozenset[int]:
        return frozenset(self.by_step[step] if step in self.by_step else self._find(step) for step in steps)

    def _find(self, step: str) -> int:
        twice = encoded(self._encoder, [step, step])
        token = twice.tokens.ids[twice.ends[0] + 1]
        if not self._encoder.decode((token,), special=True).strip():
            raise BadInput(
                f"The model's tokenizer begins the step {step[:60]!r} with a bare space, which does not tell one next "
                "step from another. Begin the steps under `next` with a word."
            )
        self.by_step[step] = token
        return token


@dataclass(frozen=True)
class Sample:
    """Some sequences. Arrays with an axis called `steps` hold all their steps, end to end."""

    ids: list[str]
    groups: list[str]
    sequences: list[LabelledSequence]
    encoded: list[Encoded]

    @classmethod
    def of(cls, rows: pl.DataFrame, encoder: Encoder, most_steps: int) -> "Sample":
        """Whole sequences, from as many groups as may be, until there are `most_steps` steps."""
        rows = spread_over_groups(rows, rows.height)
        sequences, steps = [], 0
        for sequence in sequences_in(rows):
            if steps >= most_steps:
                break
            sequences.append(sequence)
            steps += len(sequence.steps)
        rows = rows.head(len(sequences))
        tokens = [encoded(encoder, sequence.steps) for sequence in sequences]
        return cls(rows["id"].to_list(), rows["group"].to_list(), sequences, tokens)

    @cached_property
    def lengths(self) -> Int[np.ndarray, " sequences"]:
        return np.array([len(sequence.steps) for sequence in self.sequences])

    @property
    def step_numbers(self) -> Int[np.ndarray, " steps"]:
        """Each step's place in its sequence, counted from 0."""
        return np.concatenate([np.arange(length) for length in self.lengths])

    def labels(self, labelling: Labelling) -> Int[np.ndarray, "steps variables"]:
        """The index of each label in the labelling."""
        index: dict[str | None, int] = {label: number for number, label in enumerate(labelling.labels)}
        index[None] = UNLABELLED
        parts = []
        for sequence in self.sequences:
            state, missing = sequence.states[labelling.name], [None] * len(sequence.steps)
            rows = [[index.get(label, UNKNOWN) for label in state.get(name, missing)] for name in labelling.variables]
            parts.append(np.array(rows, np.int16).T)
        return np.concatenate(parts)

    def share_by_sequence(
        self, right: Bool[np.ndarray, "steps ..."], counted: Bool[np.ndarray, "steps ..."]
    ) -> Float[np.ndarray, " sequences"]:
        """The share of each sequence's counted entries that are right. It is NaN where none is counted."""
        starts = self.lengths.cumsum() - self.lengths
        hits, totals = (np.add.reduceat(one.reshape(len(one), -1).sum(1), starts) for one in (right & counted, counted))
        return np.where(totals > 0, hits / totals.clip(min=1), np.nan)


def is_scored(
    labels: Int[np.ndarray, "steps variables"], labelling: Labelling, unscored: Sequence[str]
) -> Bool[np.ndarray, "steps variables"]:
    left_out = [number for number, label in enumerate(labelling.labels) if label in unscored]
    return ~np.isin(labels, [UNLABELLED, *left_out])
