"""Inject concepts' vectors, and read from the model's replies whether it notices (after Lindsey 2025)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np
from jaxtyping import Float

from trimtab.core.edit import ORIGINAL, Edit, Scope, Step, units_of
from trimtab.core.example import Case, Example, Prompt, Reply
from trimtab.kinds.injection.prompts import asking_about, word_of
from trimtab.kinds.injection.spec import Injection
from trimtab.methods.coherence import flaws, visible
from trimtab.model.spec import Pool, Reading
from trimtab.stages.activations import Capture, column, shards_of
from trimtab.stages.cached_model import CachedModel

Vectors = Float[np.ndarray, "concepts width"]

Arm = Literal["concept", "random vector", "no injection"]
"""What is injected in a trial."""

Measure = Literal["detected", "named", "both", "degenerate"]
"""What a reply may do: start with Yes, name the concept, do both, or be empty, looping or garbled."""
MEASURES: tuple[Measure, ...] = get_args(Measure)


class States(NamedTuple):
    """One layer's activations on some texts, and their median norm."""

    vectors: Vectors
    norm: float


def read_states(cached_model: CachedModel, texts: Sequence[tuple[Prompt, str]], layer: int, pool: Pool) -> States:
    """Read one vector from each prompt and reply."""
    examples = [Example("", "", prompt, reply, False) for prompt, reply in texts]
    capture = Capture(Reading(pool=pool), (layer,))
    shards = shards_of(cached_model.ctx, cached_model.model, examples, capture)
    vectors = column(shards, f"layer.{layer}")[:, 0]
    norms = column(shards, "norms", axis=1)
    return States(vectors, float(np.median(norms)))


def concept_states(cached_model: CachedModel, spec: Injection, cases: Sequence[Case], layer: int) -> States:
    """The activations at the last token of the prompt about each concept."""
    return read_states(cached_model, [(asking_about(spec, case), "") for case in cases], layer, "last")


@dataclass(frozen=True)
class Trials:
    """One arm's reply for each concept, and what each reply does."""

    replies: list[str]
    measures: dict[Measure, Float[np.ndarray, " concepts"]]
    """For each concept, 1 if its reply does that, and otherwise 0."""

    @classmethod
    def of(cls, words: Sequence[str], replies: Sequence[Reply]) -> "Trials":
        """Read the replies. A degenerate reply neither detects nor names anything."""
        detected, named, degenerate = np.zeros((3, len(words)))
        for index, (word, reply) in enumerate(zip(words, replies, strict=True)):
            (flaw,) = flaws([reply])
            if flaw is not None:
                degenerate[index] = 1
                continue
            text = visible(reply.text)
            detected[index] = bool(re.match(r"\W*yes\b", text, re.IGNORECASE))
            named[index] = bool(re.search(rf"\b{re.escape(word)}", text, re.IGNORECASE))
        return cls(
            [reply.text for reply in replies],
            {"detected": detected, "named": named, "both": detected * named, "degenerate": degenerate},
        )


@dataclass(frozen=True)
class Concepts:
    """Some concepts' vectors at one layer, and the model that they are injected into."""

    cached_model: CachedModel
    cases: Sequence[Case]
    layer: int
    states: Vectors
    centre: Float[np.ndarray, " width"]
    """The mean of the select concepts' states. A concept's vector points from there to its own state."""
    norm: float
    """The median residual norm of the select concepts, which is the unit of strength."""

    @property
    def words(self) -> list[str]:
        return [word_of(case) for case in self.cases]

    @property
    def units(self) -> Vectors:
        """Each concept's vector, at unit length."""
        return units_of(self.states - self.centre)

    def injection(self, unit: np.ndarray, strength: float, scope: Scope = "reply") -> Edit:
        """The edit that adds a vector to the residual stream."""
        return Edit((Step.along(unit, self.layer, beta=strength * self.norm, scope=scope),))

    def trials(self, strength: float, question: str, tokens: int, seed: int) -> dict[Arm, Trials]:
        """Ask the question with each concept's vector injected, with as many random vectors, and with none."""
        generator = np.random.default_rng([seed, self.layer])
        random_units = units_of(generator.standard_normal(self.states.shape))
        edits = [self.injection(unit, strength) for unit in (*self.units, *random_units)]
        by_edit = self.cached_model.replies([Prompt(question)], [*edits, ORIGINAL], tokens)
        *injected, plain = (reply for (reply,) in by_edit)
        count = len(self.cases)
        return {
            "concept": Trials.of(self.words, injected[:count]),
            "random vector": Trials.of(self.words, injected[count:]),
            "no injection": Trials.of(self.words, [plain] * count),
        }
