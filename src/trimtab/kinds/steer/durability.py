"""The arms and the measure with which an edit's durability is tested."""

from trimtab.durability.arms import Arm, Comparison, asked
from trimtab.durability.assets import durability_asset, durability_of
from trimtab.durability.behaviour import Behaviour, Scored
from trimtab.evaluate.scoring import Scoring
from trimtab.graph.asset import Asset
from trimtab.graph.call import Call, call
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.steer.choosing_assets import ChoosingAssets
from trimtab.kinds.steer.plan import Plan
from trimtab.kinds.steer.selection import Choice
from trimtab.kinds.steer.settings import SteeringStudy
from trimtab.methods.scorers import Scorer
from trimtab.stages.model import Model
from trimtab.stages.stage_context import StageContext
from trimtab.stats.scores import EDIT_ARM, ORIGINAL_ARM


def _behaviour(ctx: StageContext, plan: Plan, judge: Scorer | None) -> Behaviour:
    scoring = Scoring.of(ctx, judge) if judge else plan.behaviour
    sign = plan.operation.sign
    return Scored(scoring=scoring, reply_tokens=plan.sizes.reply_limit, sign=sign, prompts_sign=sign)


def behaviour_of(study: SteeringStudy, choosing: ChoosingAssets) -> Call[Behaviour]:
    """The measure that gives the steering section's result."""
    return call(_behaviour, choosing.plan, study.steering.final_judge)


def edit_beside_the_original(model: Model, choice: Choice, request: str | None) -> Comparison | None:
    if choice.chosen is None:
        return None
    original = Arm(ORIGINAL_ARM, model)
    arms = [original, Arm(EDIT_ARM, model, choice.edit), *asked(original, request)]
    return Comparison(arms, EDIT_ARM, choice.direction)


def durability_of_the_edit(study: SteeringStudy, shared: SharedAssets, choosing: ChoosingAssets) -> list[Asset]:
    spec = durability_of("steer", shared)
    if spec is None:
        return []
    request = spec.ask or study.steering.ask
    comparison = call(edit_beside_the_original, shared.model, choosing.choice, request)
    return [durability_asset(spec, shared, comparison, behaviour_of(study, choosing), request)]
