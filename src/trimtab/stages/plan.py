"""A study's settings, with the defaults that depend on its data and model filled in."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trimtab.core.errors import BadInput
from trimtab.kinds.steer.spec import Sizes, Steer
from trimtab.methods.coherence import visible
from trimtab.methods.operations import Operation
from trimtab.methods.scorers import Exchange, PairScorer, Scorer, TextScorer
from trimtab.methods.scorers.pairs import Fork, Letter, Logprob, Opening
from trimtab.model.spec import Reading
from trimtab.stages.stage_context import StageContext

Layout = Mapping[str, Any]
"""See `trimtab.stages.sets.layout`."""

WRITTEN_PAIRS: Layout = {"spans": False, "replies": True, "paired": True, "answers": False}
"""The layout of the contrast set that a persona study will write."""


@dataclass(frozen=True)
class Scoring:
    """A scorer, pinned to the files or endpoint behind it."""

    scorer: Scorer
    identity: Any

    @classmethod
    def of(cls, ctx: StageContext, scorer: Scorer) -> "Scoring":
        pinned = scorer.fingerprint(ctx)
        return cls(scorer, [pinned, scorer.code] if scorer.code else pinned)

    def of_text(self, ctx: StageContext, prompts: Sequence[str], replies: Sequence[str]) -> list[float | None]:
        assert isinstance(self.scorer, TextScorer)
        return self.scorer.score([Exchange(p, visible(r)) for p, r in zip(prompts, replies, strict=True)], ctx)


def reading_for(reading: Reading, train: Layout) -> Reading:
    if train["spans"] and reading.pool in ("auto", "span"):
        return Reading(pool="span")
    if train["spans"] or reading.pool == "span":
        raise BadInput("Labelled spans are read with `read: span`, and only they can be.")
    if reading.pool == "auto":
        return Reading(pool="answer" if train["answers"] else "reply" if train["replies"] else "last")
    if reading.pool == "answer" and not train["paired"]:
        raise BadInput("`read: answer` takes the token where two replies differ, and the data has no pairs of replies.")
    return reading


def pair_scorer(data: Layout) -> PairScorer | None:
    return Letter() if data["answers"] else Logprob() if data["paired"] else None


def behaviour_for(scorer: Scorer | None, data: Layout, key: str = "steer.behaviour") -> Scorer:
    if isinstance(scorer, TextScorer):
        return scorer
    if (usual := pair_scorer(data)) is None:
        raise BadInput(
            f"The prompts have no pairs of replies to score, so `{key}` must name a scorer of generated text: "
            "phrases, regex, classifier or judge."
        )
    return scorer or usual


def checked_layers(layers: Sequence[int], depth: int, key: str) -> list[int]:
    if beyond := [layer for layer in layers if layer > depth]:
        raise BadInput(f"`{key}` holds {beyond[0]}, and this model's layers are 0 to {depth}.")
    return sorted(set(layers))


def middle_layers(depth: int) -> list[int]:
    """Early layers hold tokens more than concepts, and late ones bias words."""
    return list(range(math.ceil(0.2 * depth), max(1, math.floor(0.8 * depth)) + 1))


def spaced_layers(
    given: Sequence[int] | None, depth: int, first: float, last: float, count: int, key: str
) -> list[int]:
    """Those that are given, or else some between two shares of the depth."""
    usual = [round(depth * (first + (last - first) * step / max(1, count - 1))) for step in range(count)]
    return checked_layers(given or usual, depth, key)


def layers_for(steer: Steer, depth: int) -> list[int]:
    return checked_layers(steer.layers or middle_layers(depth), depth, "steer.layers")


@dataclass(frozen=True)
class Plan:
    """How edits are made and measured on the select split."""

    operation: Operation
    behaviour: Scoring
    shortlister: PairScorer | None
    """The cheap score that ranks candidates. Without pairs of replies there is none, and text is generated."""
    sizes: Sizes

    @classmethod
    def of(cls, ctx: StageContext, steer: Steer, depth: int, data: Layout) -> "Plan":
        behaviour = behaviour_for(steer.behaviour, data)
        usual = behaviour if isinstance(behaviour, PairScorer) else Fork() if data["paired"] else None
        if steer.search == "remove_and_induce" and data["paired"]:
            raise BadInput(
                "`search: remove_and_induce` takes prompts of two classes, and the data has pairs of replies."
            )
        if steer.opening and usual:
            raise BadInput("`steer.opening` is for prompts with no pairs of replies. These have pairs, so remove it.")
        return cls(
            Operation(steer.edit, steer.scope, steer.sign, depth),
            Scoring.of(ctx, behaviour),
            Opening(opening=steer.opening) if steer.opening else usual,
            steer.sizes,
        )
