"""Train the adapter that heals an ablation, and tie the ablation to the model that has it."""

from functools import partial
from itertools import chain
from pathlib import Path

from trimtab.core.edit import Edit
from trimtab.kinds.steer.retesting import choice_for_another_model
from trimtab.kinds.steer.selection import Choice
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.train.batches import batches_of
from trimtab.train.fit import Adapter, AdapterResult, tuned_model
from trimtab.train.own_replies import with_own_replies
from trimtab.train.spec import Training


@stage(Adapter, role="fit")
def adapter_toward_the_original(
    ctx: StageContext,
    folder: Path,
    model: Model,
    neutral: SelectSplit,
    reply_tokens: int,
    training: Training,
    seed: int,
    edit: Edit,
) -> AdapterResult:
    """With the edit acting, learn the original model's distributions over its own replies to the neutral prompts."""
    from trimtab.kinds.heal.objective import DivergenceFromOriginal
    from trimtab.train.adapter_training import train_adapter

    sequences = with_own_replies(ctx, model, [case.prompt for case in neutral.cases(1)], reply_tokens)
    batches = batches_of(sequences, training, seed)
    identity = [adapter_toward_the_original.code_hash(), neutral, reply_tokens, edit]
    objective = partial(DivergenceFromOriginal.under, edit)
    curve, parameters = train_adapter(ctx, folder, model, training, seed, batches, objective, identity)
    return AdapterResult.of(curve, parameters, len(sequences), chain.from_iterable(batches))


def edit_for_the_healed_model(ctx: StageContext, model: Model, adapter: Adapter, choice: Choice) -> Choice:
    """The same edit, in a file that applies only to the model with this adapter."""
    return choice_for_another_model(ctx, tuned_model(ctx, model, adapter), choice)
