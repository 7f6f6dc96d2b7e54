"""A neuron set's assets, and all else that the pipeline needs to know about it."""

from pathlib import Path

from trimtab.core.artifact import Artifact
from trimtab.core.bundled import BUNDLED_DATA
from trimtab.graph.asset import VERDICT_FIELDS, Asset, Registration, fields
from trimtab.graph.call import call
from trimtab.graph.estimate import Cost, DataSize
from trimtab.graph.kind import ChosenDirection, KindAssets, StudyKind
from trimtab.graph.needs import DataNeeds
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.neuron_set.evaluate import NeuronSetVerdict, neuron_set_verdict
from trimtab.kinds.neuron_set.fit import neuron_set
from trimtab.kinds.neuron_set.patching import prompts_tried
from trimtab.kinds.neuron_set.spec import NeuronSet
from trimtab.stages.architecture import neurons_in
from trimtab.stages.context_length import require_room
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, SelectSplit
from trimtab.stages.stage_context import StageContext

_PASSES_TO_SEARCH = 60
_PASSES_PER_RANDOM_SET = 3


def require_patchable(
    ctx: StageContext, model: Model, select: SelectSplit, heldout: HeldoutSplit, spec: NeuronSet
) -> None:
    """Refuse a model whose neurons cannot be patched, and prompts that the persona makes too long."""
    neurons_in(ctx, model, block=0)
    for split in (select, heldout):
        _, with_persona = prompts_tried(spec, split.cases(1))
        require_room(ctx, model, "neuron_set.persona", with_persona, new_tokens=0)


def _tested_set(verdict: Artifact[NeuronSetVerdict]) -> str | None:
    return verdict.result.chosen_direction


def build(spec: NeuronSet, shared: SharedAssets) -> KindAssets:
    """The search for the set, and its verdict."""
    chosen = Asset(
        "neuron_set",
        call(neuron_set, shared.model, shared.select, spec),
        "The fewest neurons whose values, copied from a run with the persona, make a plain run open in the same way.",
        doing="Searching for the fewest neurons that carry the behaviour",
        gpu=True,
        show=fields("size", "reason"),
        registration=Registration(),
    )
    chosen.require(require_patchable, shared.model, shared.select, shared.heldout, spec)
    verdict = Asset(
        "neuron_set_verdict",
        call(neuron_set_verdict, shared.model, chosen, shared.heldout, spec, seed=shared.seed),
        "What copying and zeroing the set do on held-out prompts, beside random sets.",
        doing="Testing those neurons on held-out prompts",
        gpu=True,
        show=VERDICT_FIELDS,
    )
    direction = ChosenDirection(chosen, name=call(_tested_set, verdict))
    return KindAssets(verdict=verdict, frozen=[], direction=direction, canary=None, shown=[chosen])


def estimate(spec: NeuronSet, size: DataSize) -> Cost:
    """Each set that is tried costs about one pass over the prompts."""
    passes = _PASSES_TO_SEARCH + _PASSES_PER_RANDOM_SET * spec.random
    return Cost(tokens=passes * spec.examples * size.prompt_tokens)


NEURON_SET = StudyKind(
    "neuron_set",
    NeuronSet,
    build,
    title="Neuron set",
    estimate=estimate,
    needs=lambda spec, study: DataNeeds(train_split=False, generates=True),
    template=Path(__file__).with_name("section.html"),
    charts="trimtab.kinds.neuron_set.charts",
    default_prompts=BUNDLED_DATA / "neutral.csv",
)
