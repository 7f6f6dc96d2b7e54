"""A study's settings, with the defaults that depend on its data and model filled in."""

from dataclasses import dataclass

from trimtab.core.errors import BadInput
from trimtab.evaluate.scoring import Scoring
from trimtab.kinds.steer.spec import Sizes, Steer
from trimtab.methods.operations import Operation
from trimtab.methods.scorers import PairScorer, Scorer, TextScorer
from trimtab.methods.scorers.pairs import Fork, Letter, Logprob, Opening
from trimtab.stages.defaults import checked_layers, middle_layers
from trimtab.stages.sets import DataLayout
from trimtab.stages.stage_context import StageContext

WRITTEN_PAIRS = DataLayout(spans=False, replies=True, paired=True, answers=False)
"""The layout of the contrast set that a persona study will write."""


def pair_scorer(data: DataLayout) -> PairScorer | None:
    return Letter() if data.answers else Logprob() if data.paired else None


def behaviour_for(scorer: Scorer | None, data: DataLayout, key: str = "steer.behaviour") -> Scorer:
    if isinstance(scorer, TextScorer):
        return scorer
    if (usual := pair_scorer(data)) is None:
        raise BadInput(
            f"The prompts have no pairs of replies to score, so `{key}` must name a scorer of generated text: "
            "phrases, regex, classifier or judge."
        )
    return scorer or usual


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
    def of(cls, ctx: StageContext, steer: Steer, depth: int, data: DataLayout) -> "Plan":
        behaviour = behaviour_for(steer.behaviour, data)
        usual = behaviour if isinstance(behaviour, PairScorer) else Fork() if data.paired else None
        if steer.search == "remove_and_induce" and data.paired:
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
