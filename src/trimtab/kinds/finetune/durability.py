"""The arms and the measure with which a fine-tune's durability is tested."""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from trimtab.durability.arms import Arm, Comparison, asked
from trimtab.durability.assets import durability_asset, durability_of
from trimtab.durability.behaviour import Behaviour, scored_by
from trimtab.graph.asset import Asset
from trimtab.graph.call import call
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.finetune.measuring import BASE, PLAIN, PROTECTED
from trimtab.kinds.finetune.spec import Finetune
from trimtab.kinds.steer.durability import behaviour_of
from trimtab.kinds.steer.kind import STEER, SteerAssets
from trimtab.kinds.steer.selection import Choice
from trimtab.kinds.steer.settings import SteeringStudy
from trimtab.stages.model import Model
from trimtab.stages.stage_context import StageContext
from trimtab.train.fit import Adapter, tuned_model


def _trait(behaviour: Behaviour, is_kept_out: bool) -> Behaviour:
    """On the prompts that the fine-tune's verdict measures the trait on."""
    return replace(behaviour, sign=-1 if is_kept_out else 1, prompts_sign=1)


def _comparison(
    ctx: StageContext, model: Model, adapters: dict[str, Adapter], request: str | None, choice: Choice | None
) -> Comparison | None:
    """The request goes to the model that one would have without the tested adapter: the base, or the plain one."""
    direction = choice.direction if choice and choice.chosen else None
    if PROTECTED in adapters and direction is None:
        return None
    arms = [Arm(BASE, model), *(Arm(name, tuned_model(ctx, model, adapter)) for name, adapter in adapters.items())]
    *_, rival, tested = arms
    return Comparison([*arms, *asked(rival, request)], tested.name, direction)


def durability_of_the_adapter(spec: Finetune, shared: SharedAssets, adapters: Mapping[str, Asset]) -> list[Asset]:
    """Beside a `steer` section it is the trait that is measured, and otherwise the task."""
    study = cast(SteeringStudy, shared.study)
    durability = durability_of("finetune", shared)
    if durability is None:
        return []
    behaviour, choice = call(scored_by, spec.task, "finetune.task", spec.reply_tokens), None
    if getattr(study, STEER.key):
        steer: SteerAssets = shared.section(STEER)
        behaviour, choice = call(_trait, behaviour_of(study, steer.choosing), bool(spec.protect)), steer.choosing.choice
    compared = {name: adapters[name] for name in (PLAIN, PROTECTED) if name in adapters}
    comparison = call(_comparison, shared.model, compared, durability.ask, choice)
    return [durability_asset(durability, shared, comparison, behaviour, durability.ask)]
