"""A lens study's assets, and all else that the pipeline needs to know about it."""

from collections.abc import Sequence
from pathlib import Path

from trimtab.core.example import Example
from trimtab.evaluate.probe_dataset import to_predict
from trimtab.graph.asset import VERDICT_FIELDS, Asset, fields
from trimtab.graph.call import call
from trimtab.graph.estimate import Cost, DataSize, ShownExample
from trimtab.graph.kind import KindAssets, StudyKind
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.lens.evaluate import lens_verdict
from trimtab.kinds.lens.fit import tuned_lens
from trimtab.kinds.lens.spec import Lens
from trimtab.kinds.lens.texts import lens_tokens
from trimtab.model.tokens import Encoder

_TOKENS_PER_STEP = 128


def build(spec: Lens, shared: SharedAssets) -> KindAssets:
    lens = Asset(
        "tuned_lens",
        call(
            tuned_lens,
            model=shared.model,
            train=shared.train,
            select=shared.select,
            train_tokens=spec.train_tokens,
            select_tokens=spec.test_tokens // 4,
            steps=spec.steps,
            seed=shared.seed,
        ),
        "An affine map for each layer, trained to give the model's final prediction.",
        doing="Training a lens for each layer",
        gpu=True,
        show=fields("tokens"),
    )
    for split in (shared.train, shared.select, shared.heldout):
        lens.require(lens_tokens, model=shared.model, split=split, budget=spec.test_tokens)
    verdict = Asset(
        "lens_verdict",
        call(lens_verdict, model=shared.model, lens=lens, heldout=shared.heldout, tokens=spec.test_tokens),
        "Each lens's KL to the final prediction by layer, on held-out text.",
        doing="Testing the lenses on held-out text",
        gpu=True,
        show=VERDICT_FIELDS,
    )
    return KindAssets(verdict=verdict, frozen=[], direction=None, canary=None)


def estimate(spec: Lens, size: DataSize) -> Cost:
    tokens_per_layer = _TOKENS_PER_STEP * spec.steps + spec.test_tokens
    return Cost(tokens=spec.train_tokens + size.depth * tokens_per_layer)


def example(spec: Lens, encoder: Encoder, examples: Sequence[Example]) -> ShownExample:
    """A lens reads every token but the first."""
    ids = encoder.encode(*to_predict(examples[0])).ids
    return ShownExample(ids, range(min(1, len(ids) - 1), len(ids)))


LENS = StudyKind(
    "lens",
    Lens,
    build,
    title="Lenses",
    estimate=estimate,
    template=Path(__file__).with_name("section.html"),
    charts="trimtab.kinds.lens.charts",
    example=example,
)
