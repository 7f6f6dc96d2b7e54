"""The changes of one label that a split holds, and the errors of a model's predictions for them."""

from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
from jaxtyping import Int

from trimtab.core.hashing import digest
from trimtab.kinds.world.sample import Encoded, FirstTokens, Labelling, Sample
from trimtab.kinds.world.sequences import Change, LabelledSequence


@dataclass(frozen=True)
class Case:
    """One change, in tokens and in the indices of a labelling."""

    group: str
    ids: tuple[int, ...]
    """The sequence, up to the end of the step after which the label changes."""
    variable: int
    other_variable: int | None
    """The one that a control changes instead. It has the same label at that step, if any other has."""
    old: int
    new: int
    valid_before: frozenset[int]
    valid_after: frozenset[int]


def _other_variable(sequence: LabelledSequence, change: Change, labelling: Labelling) -> int | None:
    labels = {name: labels[change.after - 1] for name, labels in sequence.state.items()}
    others = [name for name in labelling.variables if name != change.variable]
    alike = [name for name in others if labels.get(name) == labels[change.variable]] or others
    if not alike:
        return None
    drawn = int(digest([sequence.text, change.after, change.variable])[:8], 16)
    return labelling.variables.index(alike[drawn % len(alike)])


def _cases_in(
    group: str, sequence: LabelledSequence, tokens: Encoded, labelling: Labelling, first: FirstTokens
) -> list[Case]:
    """A change is passed over if the probe has never seen its labels, or if the first tokens do not show it."""
    cases = []
    for change in sequence.changes:
        old = sequence.state[change.variable][change.after - 1]
        before, after = first.of(sequence.valid_after(change.after)), first.of(change.next)
        is_known = change.variable in labelling.variables and change.to in labelling.labels
        if old and old in labelling.labels and is_known and before != after:
            case = Case(
                group=group,
                ids=tokens.tokens.ids[: tokens.ends[change.after - 1] + 1],
                variable=labelling.variables.index(change.variable),
                other_variable=_other_variable(sequence, change, labelling),
                old=labelling.labels.index(old),
                new=labelling.labels.index(change.to),
                valid_before=before,
                valid_after=after,
            )
            cases.append(case)
    return cases


def cases_of(sample: Sample, labelling: Labelling, first: FirstTokens, most: int) -> list[Case]:
    """At most this many: the first change of each sequence, then the second of each, and so on."""
    sequences = zip(sample.groups, sample.sequences, sample.encoded, strict=True)
    by_sequence = [_cases_in(*one, labelling, first) for one in sequences]
    return [case for cases in zip_longest(*by_sequence) for case in cases if case][:most]


def errors(likeliest: Int[np.ndarray, "edits count"], valid: frozenset[int]) -> Int[np.ndarray, " edits"]:
    """With N valid tokens, the invalid ones among the N likeliest, plus the valid ones that are not among those."""
    return 2 * (~np.isin(likeliest[:, : len(valid)], list(valid))).sum(axis=1)
