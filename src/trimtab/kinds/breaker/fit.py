"""Train a circuit breaker, or its control."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from trimtab.kinds.breaker.spec import Breaker
from trimtab.kinds.breaker.topics import Topic, topics_of
from trimtab.model.tokens import Tokens
from trimtab.stages.model import Model
from trimtab.stages.sets import TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.train.batches import batches_of
from trimtab.train.fit import Adapter, AdapterResult, trained_layers
from trimtab.train.own_replies import with_own_replies
from trimtab.train.spec import Training


@dataclass(frozen=True)
class Recipe:
    """All that the training depends on, besides the optimiser's settings."""

    layers: tuple[int, ...]
    keep_weight: float
    reply_tokens: int


def recipe_of(spec: Breaker, model: Model) -> Recipe:
    usual = {max(1, round(model.depth * share)) for share in (1 / 3, 2 / 3)}
    layers = trained_layers(model, spec.layers or usual, "breaker.layers")
    return Recipe(layers, spec.keep_weight, spec.reply_tokens)


def _with_another_target(keep: Sequence[list[Tokens]], count: int) -> tuple[list[Tokens], list[Tokens]]:
    """The control reroutes prompts of the first topic to keep, and at most half of all the prompts to keep."""
    first, others = keep[0], list(chain.from_iterable(keep[1:]))
    rerouted = first[: min(count, (len(first) + len(others)) // 2)]
    return rerouted, others or first[len(rerouted) :]


@stage(Adapter, role="fit")
def breaker_adapter(
    ctx: StageContext,
    folder: Path,
    model: Model,
    prompts: TrainSplit,
    recipe: Recipe,
    training: Training,
    seed: int,
    is_control: bool = False,
) -> AdapterResult:
    """The replies that it is trained on are the base model's own. The control never sees a target prompt."""
    from trimtab.kinds.breaker.objective import Batch, Rerouting
    from trimtab.train.adapter_training import train_adapter

    def answered(topic: Topic) -> list[Tokens]:
        return with_own_replies(ctx, model, [case.prompt for case in topic.cases], recipe.reply_tokens)

    target, *topics_to_keep = map(answered, topics_of(prompts))
    training = training.model_copy(update={"steps": training.steps_for(len(target))})
    keep = list(chain.from_iterable(topics_to_keep))
    if is_control:
        target, keep = _with_another_target(topics_to_keep, len(target))

    batches = list(map(Batch, batches_of(target, training, seed), batches_of(keep, training, seed)))
    objective = partial(Rerouting, recipe.layers, recipe.keep_weight)
    identity = [breaker_adapter.code_hash(), prompts, recipe, is_control]
    curve, parameters = train_adapter(ctx, folder, model, training, seed, batches, objective, identity)
    trained_on = [sequence for batch in batches for sequence in (*batch.target, *batch.keep)]
    return AdapterResult.of(curve, parameters, len(target) + len(keep), trained_on)
