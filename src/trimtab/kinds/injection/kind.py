"""An injection study's assets, and all else that the pipeline needs to know about it."""

from pathlib import Path

from trimtab.core.bundled import BUNDLED_DATA
from trimtab.graph.asset import VERDICT_FIELDS, Asset, Registration, fields
from trimtab.graph.call import call
from trimtab.graph.estimate import Cost, DataSize
from trimtab.graph.kind import KindAssets, StudyKind
from trimtab.graph.needs import DataNeeds
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.injection.evaluate import injection_verdict
from trimtab.kinds.injection.fit import injected_layers, injection_choice
from trimtab.kinds.injection.prompts import require_prompts_fit
from trimtab.kinds.injection.spec import Injection

_USUAL_LAYERS = 4
_HELDOUT_ROUNDS = 6
"""The held-out trials and the companion experiments cost about as much as this many points of the grid."""
_REPLIES_PER_ROUND = 1.5
"""What one point of the grid costs for each concept in the study, in replies."""


def build(spec: Injection, shared: SharedAssets) -> KindAssets:
    """Declare the choice of layer and strength, and its verdict."""
    choice = Asset(
        "injection_choice",
        call(injection_choice, model=shared.model, select=shared.select, spec=spec, seed=shared.seed),
        "Detection and naming by layer and strength, on select concepts.",
        doing="Choosing where and how strongly to inject a concept",
        gpu=True,
        show=fields("chosen"),
        registration=Registration(),
    )
    choice.require(injected_layers, model=shared.model, spec=spec)
    choice.require(require_prompts_fit, model=shared.model, spec=spec, select=shared.select, heldout=shared.heldout)
    verdict = Asset(
        "injection_verdict",
        call(injection_verdict, model=shared.model, choice=choice, heldout=shared.heldout, spec=spec, seed=shared.seed),
        "The chosen layer and strength on held-out concepts, with the two companion experiments.",
        doing="Testing whether the model notices held-out concepts",
        gpu=True,
        show=VERDICT_FIELDS,
    )
    return KindAssets(verdict=verdict, frozen=[], direction=None, canary=None, shown=[choice])


def estimate(spec: Injection, size: DataSize) -> Cost:
    """The cost of the replies at each layer and strength, and of the held-out trials."""
    layers = len(spec.layers) if spec.layers else _USUAL_LAYERS
    rounds = layers * len(spec.strengths) + _HELDOUT_ROUNDS
    return Cost(tokens=size.all_examples * rounds * _REPLIES_PER_ROUND * spec.tokens)


INJECTION = StudyKind(
    "injection",
    Injection,
    build,
    title="Injection",
    estimate=estimate,
    needs=lambda spec, study: DataNeeds(train_split=False, generates=True),
    template=Path(__file__).with_name("section.html"),
    default_prompts=BUNDLED_DATA / "concepts.txt",
    example=lambda spec, encoder, examples: None,  # The rows are single words, which the model never sees alone.
)
