"""What a steering study must be like, as far as that can be known before any weights are loaded."""

from dataclasses import astuple

from trimtab.core.errors import BadInput
from trimtab.data.examples import cases_of, take
from trimtab.kinds.steer.heldout import reworded
from trimtab.kinds.steer.scorer_assignment import ScorerAssignment
from trimtab.kinds.steer.settings import SteeringStudy
from trimtab.kinds.steer.spec import FEWEST_REPLY_TOKENS, Steer
from trimtab.kinds.steer.sweep import Searching
from trimtab.methods.scorers import Scorer
from trimtab.stages.context_length import require_fit, require_room
from trimtab.stages.model import Model
from trimtab.stages.scorer_models import has_local_judge, require_usable_scorer
from trimtab.stages.sets import HeldoutSplit, SelectSplit, SideSets, Split
from trimtab.stages.stage_context import StageContext


def the_heads_exist(ctx: StageContext, model: Model, model_id: str, wanted: tuple[int, ...]) -> None:
    if model.source(ctx).family.attention == "recurrent":
        raise BadInput(f"Some blocks of {model_id} have no attention heads, so `extract.heads` cannot be used.")
    total = model.result.heads * model.depth
    if max(wanted) > total:
        raise BadInput(f"`extract.heads` holds {max(wanted)}, and the model has {total} heads.")


def there_are_prompts_to_judge_on(select: SelectSplit, heldout: HeldoutSplit) -> None:
    """Asking for the two splits is enough, since a split that would hold no prompt is refused when it is cut."""


def the_search_is_not_too_large(study: SteeringStudy, searching: Searching) -> None:
    try:
        study.refuse_too_many_candidates(len(searching.layers))
    except ValueError as error:
        raise BadInput(f"The study cannot be searched: {error}.") from None


def _judge_has_room(ctx: StageContext, model: Model, scorer: Scorer | None, split: Split, sign: int, most: int) -> None:
    if has_local_judge(scorer):
        require_usable_scorer(ctx, model, scorer, [case.prompt.text for case in split.cases(sign, most)])


def the_judge_has_room_for_select_prompts(ctx: StageContext, model: Model, steer: Steer, select: SelectSplit) -> None:
    _judge_has_room(ctx, model, steer.behaviour, select, steer.sign, steer.sizes.select_prompts)


def the_judges_have_room_for_heldout_prompts(
    ctx: StageContext, model: Model, steer: Steer, heldout: HeldoutSplit
) -> None:
    for scorer in (steer.behaviour, steer.final_judge):
        _judge_has_room(ctx, model, scorer, heldout, steer.sign, steer.sizes.heldout_prompts)


def the_replies_fit(ctx: StageContext, model: Model, steer: Steer, heldout: HeldoutSplit, sets: SideSets) -> None:
    """The data's contracts leave room for the shortest default reply. A default that follows the data may be longer."""
    if steer.sizes.reply_limit <= FEWEST_REPLY_TOKENS:
        return
    cases = heldout.cases(steer.sign, steer.sizes.heldout_prompts)
    for name in sets.names:
        if name.startswith(("regression.", "transfer.")):
            cases += cases_of(take(sets.table(name), None, balance=False))
    require_room(ctx, model, "steer.sizes.reply_tokens", [case.prompt for case in cases], steer.sizes.reply_limit)


def the_rewordings_fit(ctx: StageContext, model: Model, assignment: ScorerAssignment, heldout: HeldoutSplit) -> None:
    steer, key = assignment.steer, "evaluate.rewordings"
    for wording in assignment.evaluate.rewordings:
        cases = reworded(heldout.cases(steer.sign, steer.sizes.heldout_prompts), wording)
        if assignment.final_margin():
            exchanges = [(case.prompt, reply) for case in cases for pair in case.pairs for reply in astuple(pair)]
            require_fit(ctx, model, key, exchanges)
        else:
            require_room(ctx, model, key, [case.prompt for case in cases], steer.sizes.reply_limit)
