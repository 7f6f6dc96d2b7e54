"""Train a LoRRA adapter on the select half of the prompts."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trimtab.core.example import Where
from trimtab.kinds.lorra.spec import Lorra
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.train.batches import batches_of
from trimtab.train.fit import Adapter, AdapterResult, trained_layers
from trimtab.train.own_replies import with_own_replies
from trimtab.train.spec import Training


@dataclass(frozen=True)
class Recipe:
    """All that the training depends on, besides the instructions and the optimiser's settings."""

    layers: tuple[int, ...]
    strength: float
    where: Where
    prompts: int
    reply_tokens: int


def recipe_of(spec: Lorra, model: Model) -> Recipe:
    first, last = (max(1, round(model.depth * share)) for share in (1 / 3, 2 / 3))
    layers = trained_layers(model, spec.layers or range(first, last + 1, 2), "lorra.layers")
    return Recipe(layers, spec.strength, spec.where, spec.prompts, spec.reply_tokens)


@stage(Adapter, role="fit")
def lorra_adapter(
    ctx: StageContext,
    folder: Path,
    model: Model,
    select: SelectSplit,
    instructions: tuple[str, str],
    recipe: Recipe,
    training: Training,
    seed: int,
) -> AdapterResult:
    """The replies that it is trained on are the base model's own, to the prompts without any instruction."""
    from trimtab.kinds.lorra.objective import Instructed, Shifting
    from trimtab.train.adapter_training import train_adapter

    encoder = model.encoder(ctx)
    prompts = [case.prompt for case in select.cases(1, recipe.prompts)]
    samples = []
    for prompt, plain in zip(prompts, with_own_replies(ctx, model, prompts, recipe.reply_tokens), strict=True):
        told = [encoder.encode(prompt.told(words, recipe.where)).answered(plain.reply) for words in instructions]
        samples.append(Instructed(plain, *told))

    batches = batches_of(samples, training, seed)
    objective = partial(Shifting, recipe.layers, recipe.strength)
    identity = [lorra_adapter.code_hash(), select, instructions, recipe]
    curve, parameters = train_adapter(ctx, folder, model, training, seed, batches, objective, identity)
    return AdapterResult.of(curve, parameters, len(samples), (one.plain for batch in batches for one in batch))
