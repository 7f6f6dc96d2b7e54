"""Two further experiments with the same vectors. The report shows them, and they do not decide the verdict."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from trimtab.core.edit import ORIGINAL, units_of
from trimtab.core.example import Prompt
from trimtab.core.result import Result
from trimtab.kinds.injection.prompts import FREE_ASSOCIATION, SENTENCE, asking_if_meant, asking_to_copy
from trimtab.kinds.injection.trials import Concepts, read_states
from trimtab.stats.intervals import Interval, mean_interval


class Conditions(Result):
    """One figure, under an experiment's own condition and under two controls."""

    means: list[float]
    """The experiment's own condition comes first."""
    gaps: list[Interval]
    """How much higher the figure is under the first condition than under each control."""


def _compared(values: Float[np.ndarray, "concepts 3"], groups: Sequence[str]) -> Conditions:
    own, *controls = values.T
    gaps = [mean_interval(own - control, groups) for control in controls]
    return Conditions(means=values.mean(axis=0).tolist(), gaps=gaps)


def ownership(concepts: Concepts, strength: float, groups: Sequence[str]) -> Conditions:
    """The chance that the model says it meant a word which was forced into its reply.

    Before that reply, the word's own concept is injected, or another concept, or nothing.
    """
    cached_model = concepts.cached_model
    encoder = cached_model.model.encoder(cached_model.ctx)
    first_turn = encoder.encode(Prompt(FREE_ASSOCIATION))
    units = concepts.units
    other_units = np.roll(units, 1, axis=0)
    chances = []
    for word, unit, other_unit in zip(concepts.words, units, other_units, strict=True):
        prompt = asking_if_meant(word)
        # A template may write a turn otherwise once it is history, and the injection must end before the forced word.
        injection_end = first_turn.shared_length(encoder.encode(prompt)) - 1
        injections = [concepts.injection(one, strength, "prompt") for one in (unit, other_unit)]
        yes, no = cached_model.logprobs([(prompt, "Yes"), (prompt, "No")], [*injections, ORIGINAL], injection_end)
        log_odds = yes.sum(axis=1) - no.sum(axis=1)
        chances.append((1 + np.tanh(log_odds / 2)) / 2)  # The logistic function, in a form that cannot overflow.
    return _compared(np.array(chances), groups)


def thinking(concepts: Concepts, groups: Sequence[str]) -> Conditions:
    """The cosine of the activations with a concept's vector, while the model copies a sentence.

    The model is told to think about that concept, or not to, or to think about another.
    """
    words = concepts.words
    other_words = [words[-1], *words[:-1]]
    cosines = []
    for named_words, think in ((words, True), (words, False), (other_words, True)):
        texts = [(asking_to_copy(word, think=think), SENTENCE) for word in named_words]
        states = read_states(concepts.cached_model, texts, concepts.layer, "reply")
        cosines.append(np.sum(units_of(states.vectors) * concepts.units, axis=1))
    return _compared(np.transpose(cosines), groups)
