"""Run prompts with and without a persona, and patch sets of neurons in one run with values from the other.

A prompt flips if patching changes whether its reply begins with the first token of the study's `opening`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float

from trimtab.core.example import Case, Prompt
from trimtab.core.hashing import Hashed
from trimtab.core.result import Result
from trimtab.kinds.neuron_set.spec import NeuronSet
from trimtab.model.tokens import Encoder, Tokens
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

Sets = Bool[np.ndarray, "sets blocks neurons"]
Values = Float[np.ndarray, "prompts blocks neurons"]
Flips = Bool[np.ndarray, "sets prompts"]

_TRIED_PER_EXAMPLE = 2
"""The persona does not change every reply, so more prompts are tried than the study wants to use."""


def _before_opening(encoder: Encoder, prompts: Sequence[Prompt], opening: str) -> tuple[list[Tokens], int]:
    """Each prompt's tokens up to where the opening would begin, and the opening's first token."""
    opened = [encoder.opening(prompt, opening) for prompt in prompts]
    return [tokens.without_last() for tokens in opened], opened[0].reply[0]


@stage(Arrays, role="prepare", cache=True)
def last_neurons(ctx: StageContext, folder: Path, model: Model, prompts: Hashed[Prompt], opening: str) -> Result:
    """The neurons' `values` at each prompt's last token, the opening's `margins`, and their `slopes` in each neuron.

    A margin is the logit of the opening's first token, less that of the best other token.
    """
    from trimtab.backends.exact.patching import neuron_values

    engine = model.engine(ctx)
    sequences, token = _before_opening(engine.encoder, prompts.items, opening)
    values, slopes, margins = neuron_values(engine, sequences, token)
    return keep(folder, values=values, slopes=slopes, margins=margins)


@stage(Arrays, role="prepare", cache=True)
def patched(
    ctx: StageContext, folder: Path, model: Model, prompts: Hashed[Prompt], opening: str, sets: Sets, values: Values
) -> Result:
    """The opening's `margins` when each set of neurons is given these values at each prompt's last token."""
    from trimtab.backends.exact.patching import patched_leads

    engine = model.engine(ctx)
    sequences, token = _before_opening(engine.encoder, prompts.items, opening)
    return keep(folder, margins=patched_leads(engine, sequences, token, sets, values))


def prompts_tried(spec: NeuronSet, cases: Sequence[Case]) -> tuple[list[Prompt], list[Prompt]]:
    """The prompts of the first cases as they are, and the same prompts with the persona."""
    plain = [case.prompt for case in cases[: _TRIED_PER_EXAMPLE * spec.examples]]
    return plain, [prompt.told(spec.persona, spec.where) for prompt in plain]


@dataclass(frozen=True)
class PromptRun:
    """Some prompts, and their neurons at the last token."""

    prompts: list[Prompt]
    values: Values
    slopes: Values


@dataclass(frozen=True)
class PairedRuns:
    """The cases whose reply opens as asked with the persona and not without it, each run both ways."""

    ctx: StageContext
    model: Model
    opening: str
    cases: list[Case]
    plain: PromptRun
    persona: PromptRun
    prompts_tried: int
    """The number of prompts that the cases were found among."""

    def flips_when_copied(self, sets: Sets) -> Flips:
        """Whether the plain run opens as asked, once a set of neurons has its values from the persona run."""
        return self._opens_as_asked(self.plain.prompts, sets, self.persona.values)

    def flips_when_zeroed(self, sets: Sets) -> Flips:
        """Whether the persona run stops opening as asked, once a set of neurons is zero."""
        return ~self._opens_as_asked(self.persona.prompts, sets, np.zeros_like(self.persona.values))

    def _opens_as_asked(self, prompts: list[Prompt], sets: Sets, values: Values) -> Flips:
        return patched(self.ctx, self.model, Hashed(prompts), self.opening, sets, values)["margins"] > 0


def paired_runs(ctx: StageContext, model: Model, spec: NeuronSet, cases: Sequence[Case]) -> PairedRuns:
    """Run the first cases with and without the persona, and keep those whose opening the persona changes."""
    plain_prompts, persona_prompts = prompts_tried(spec, cases)
    plain = last_neurons(ctx, model, Hashed(plain_prompts), spec.opening)
    persona = last_neurons(ctx, model, Hashed(persona_prompts), spec.opening)
    is_changed = (plain["margins"] <= 0) & (persona["margins"] > 0)
    kept = np.flatnonzero(is_changed)[: spec.examples]

    def kept_of(prompts: list[Prompt], neurons: Arrays) -> PromptRun:
        return PromptRun([prompts[index] for index in kept], neurons["values"][kept], neurons["slopes"][kept])

    return PairedRuns(
        ctx,
        model,
        spec.opening,
        cases=[cases[index] for index in kept],
        plain=kept_of(plain_prompts, plain),
        persona=kept_of(persona_prompts, persona),
        prompts_tried=len(plain_prompts),
    )
