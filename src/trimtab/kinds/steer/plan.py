"""A steering section's settings, with the defaults that depend on its data and its model filled in."""

from dataclasses import dataclass

from trimtab.core.errors import BadInput
from trimtab.evaluate.scoring import Scoring
from trimtab.kinds.steer.spec import Sizes, Steer
from trimtab.methods.operations import Operation
from trimtab.methods.scorers import PairScorer, Scorer, TextScorer
from trimtab.methods.scorers.pairs import Fork, Letter, Logprob, Opening
from trimtab.stages.defaults import checked_layers, middle_layers
from trimtab.stages.model import Model
from trimtab.stages.sets import DataLayout, RowSet, Split
from trimtab.stages.stage_context import StageContext

WRITTEN_PAIRS = DataLayout(spans=False, replies=True, paired=True, answers=False)
"""The layout of the contrast set that a persona study will write."""


def layout_of(rows: RowSet | Split | None) -> DataLayout:
    """The layout of the rows that edits are judged on. They are None while a persona study has yet to write them."""
    if rows is None:
        return WRITTEN_PAIRS
    return DataLayout(**rows.result.model_dump(include=set(DataLayout.model_fields)))


def pair_scorer(data: DataLayout) -> PairScorer | None:
    """The usual scorer of the data's paired replies, or None if it has no pairs."""
    if data.answers:
        return Letter()
    return Logprob() if data.paired else None


def behaviour_for(scorer: Scorer | None, data: DataLayout, key: str = "steer.behaviour") -> Scorer:
    """The scorer that the setting `key` names, or else the data's usual one. One that the data rules out is refused."""
    if isinstance(scorer, TextScorer):
        return scorer
    usual = pair_scorer(data)
    if usual is None:
        raise BadInput(
            f"The prompts have no pairs of replies to score, so `{key}` must name a scorer of generated text: "
            "phrases, regex, length, classifier or judge."
        )
    return scorer or usual


def layers_for(steer: Steer, depth: int) -> list[int]:
    """The layers that are searched."""
    return checked_layers(steer.layers or middle_layers(depth), depth, "steer.layers")


def _shortlister(steer: Steer, behaviour: Scorer, data: DataLayout) -> PairScorer | None:
    if not data.paired:
        return Opening(opening=steer.opening) if steer.opening else None
    if steer.opening:
        raise BadInput("`steer.opening` is for prompts with no pairs of replies. These have pairs, so remove it.")
    return behaviour if isinstance(behaviour, PairScorer) else Fork()


@dataclass(frozen=True)
class Plan:
    """How edits are made and measured on the select split."""

    operation: Operation
    behaviour: Scoring
    shortlister: PairScorer | None
    """The cheap score that ranks candidates. If there is none, candidates are ranked on generated text."""
    sizes: Sizes


def plan_for(ctx: StageContext, steer: Steer, model: Model, data: DataLayout, orientation: int = 1) -> Plan:
    """The plan for a section. A search or a scorer that does not suit the data is refused."""
    behaviour = behaviour_for(steer.behaviour, data)
    if steer.search == "remove_and_induce" and data.paired:
        raise BadInput("`search: remove_and_induce` takes prompts of two classes, and the data has pairs of replies.")
    shortlister = _shortlister(steer, behaviour, data)
    operation = Operation(steer.edit, steer.scope, steer.sign, model.depth, orientation)
    return Plan(operation, Scoring.of(ctx, behaviour), shortlister, steer.sizes)
