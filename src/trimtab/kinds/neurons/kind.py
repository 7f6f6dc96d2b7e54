"""A neuron sweep's assets, and all else that the pipeline needs to know about it."""

from pathlib import Path

from trimtab.core.artifact import Artifact
from trimtab.core.bundled import BUNDLED_DATA
from trimtab.graph.asset import PART, VERDICT_FIELDS, Asset, Registration, fields
from trimtab.graph.call import call
from trimtab.graph.estimate import Cost, DataSize
from trimtab.graph.kind import ChosenDirection, KindAssets, StudyKind
from trimtab.graph.needs import DataNeeds
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.neurons.evaluate import CONFIRMING_PROMPTS, NeuronsVerdict, neuron_verdict
from trimtab.kinds.neurons.fit import neuron_sweep
from trimtab.kinds.neurons.spec import Neurons
from trimtab.kinds.neurons.sweeper import SURVEYED_BY_DEFAULT, surveyed_blocks, sweep_part, swept_blocks
from trimtab.stages.architecture import neurons_in
from trimtab.stages.context_length import require_room
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, SelectSplit
from trimtab.stages.stage_context import StageContext


def require_pushable(
    ctx: StageContext, model: Model, select: SelectSplit, heldout: HeldoutSplit, spec: Neurons
) -> None:
    """Refuse blocks whose neurons have no write vectors, and rollouts that would not fit the model's context."""
    for block in (*swept_blocks(spec, model.depth), *surveyed_blocks(spec, model.depth)):
        neurons_in(ctx, model, block)
    cases = [*select.cases(1, spec.prompts), *heldout.cases(1, CONFIRMING_PROMPTS)]
    require_room(ctx, model, "neurons.tokens", [case.prompt for case in cases], spec.tokens)


def _best_steering_neuron(verdict: Artifact[NeuronsVerdict]) -> str | None:
    return verdict.result.chosen_direction


def build(spec: Neurons, shared: SharedAssets) -> KindAssets:
    """The sweep, which a cluster divides among its workers, and its verdict."""
    sweep = Asset(
        "neuron_sweep",
        call(neuron_sweep, shared.model, shared.activations, shared.select, spec=spec, seed=shared.seed),
        "The words that each neuron brings out when it is pushed, beside random directions.",
        doing="Pushing each neuron to see which words it brings out",
        gpu=True,
        show=fields("strengths", "blocks", "candidates"),
        registration=Registration(),
    )
    sweep.require(require_pushable, shared.model, shared.select, shared.heldout, spec)
    sweep.shard(sweep_part, **sweep.make.arguments, part=PART)
    verdict = Asset(
        "neuron_verdict",
        call(neuron_verdict, shared.model, sweep, shared.heldout),
        "Whether neurons beat chance, and which beat the best random directions on held-out prompts.",
        doing="Testing the neurons on held-out prompts",
        gpu=True,
        show=VERDICT_FIELDS,
    )
    direction = ChosenDirection(sweep, name=call(_best_steering_neuron, verdict))
    return KindAssets(verdict=verdict, frozen=[], direction=direction, canary=None, shown=[sweep])


def estimate(spec: Neurons, size: DataSize) -> Cost:
    """Every unit is rolled out at every strength on every prompt."""
    block_count = len(spec.blocks) if spec.blocks else 1
    units = block_count * (size.neurons + spec.random)
    if survey := spec.survey:
        surveyed_count = len(survey.blocks) if survey.blocks else SURVEYED_BY_DEFAULT
        units += surveyed_count * 2 * survey.neurons
    rollouts = units * len(spec.strengths) * spec.prompts
    tokens_per_rollout = spec.tokens + size.prompt_tokens / 2
    return Cost(tokens=rollouts * tokens_per_rollout)


NEURONS = StudyKind(
    "neurons",
    Neurons,
    build,
    title="Neurons",
    estimate=estimate,
    needs=lambda spec, study: DataNeeds(train_split=False, generates=True),
    template=Path(__file__).with_name("section.html"),
    charts="trimtab.kinds.neurons.charts",
    default_prompts=BUNDLED_DATA / "generic.csv",
)
