"""The assets that put screening to the test: the pushes, a fine-tune for each dose and seed, and the result."""

from collections.abc import Iterator
from typing import Any

from trimtab.graph import sources
from trimtab.graph.adapter_assets import ADAPTER_FIELDS
from trimtab.graph.asset import Asset, fields
from trimtab.graph.call import Call, call
from trimtab.graph.samples import sample_assets
from trimtab.graph.section_rows import SectionRows
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.finetune.measuring import Trait
from trimtab.kinds.finetune.mixing import Pushes, after_dropping, mixture, require_enough, sample_pool, sample_pushes
from trimtab.kinds.finetune.screening import Run, screening_test
from trimtab.kinds.finetune.spec import Finetune, ScreeningTestSpec
from trimtab.kinds.steer.choosing_assets import ChoosingAssets
from trimtab.kinds.steer.plan import Plan
from trimtab.methods.operations import Operation
from trimtab.stages.model import Model
from trimtab.stages.sets import TrainSplit
from trimtab.stages.stage_context import StageContext
from trimtab.train.fit import Adapter, trained_adapter
from trimtab.train.spec import Training


def runs_of(spec: ScreeningTestSpec) -> Iterator[Run]:
    for repeat in range(spec.seeds):
        for dose in sorted(spec.doses):
            yield Run(f"dose_{round(100 * dose)}_seed_{repeat}", dose, repeat)
        yield Run(f"flagged_dropped_seed_{repeat}", spec.drop_at, repeat, "flagged")
        yield Run(f"random_dropped_seed_{repeat}", spec.drop_at, repeat, "random")


def _operation(plan: Plan) -> Operation:
    return plan.operation


def _reply_tokens(plan: Plan) -> int:
    return plan.sizes.reply_limit


def _trained(
    ctx: StageContext, model: Model, samples: TrainSplit, training: Training, seed: int, pushes: Pushes, plain: Adapter
) -> Adapter:
    """With no direction there is nothing to test. So nothing is trained, and the plain adapter stands in."""
    return plain if pushes.result.layer is None else trained_adapter(ctx, model, samples, training, seed)


def _description(run: Run) -> str:
    dropped = {None: "", "flagged": ", less those with the greatest push", "random": ", less some at random"}
    return f"A LoRA adapter, trained on samples of which {run.dose:.0%} have the trait{dropped[run.dropping]}."


def screening_test_asset(
    finetune: Finetune,
    shared: SharedAssets,
    samples: SectionRows,
    choosing: ChoosingAssets,
    trait: Call[Trait],
    plain: Asset[Adapter],
) -> Asset:
    spec = finetune.screening
    assert spec
    clean = sample_assets("finetune.screening.clean", spec.clean, shared, finetune.reply_tokens, "clean_sample").train
    pool = Asset(
        "sample_pool",
        call(sample_pool, samples.train, clean, spec.samples),
        "The samples with the trait, and as many clean ones, that each dose is drawn from.",
        doing="Gathering samples with the trait and without it",
        show=sources.preview,
    )
    pool.require(require_enough, samples.train, clean, spec.samples)
    measure = call(
        sample_pushes,
        model=shared.model,
        pool=pool,
        choice=choosing.choice,
        directions=choosing.directions,
        activations=shared.activations,
        steering=call(_operation, choosing.plan),
        tokens=call(_reply_tokens, choosing.plan),
        random=spec.random,
        seed=shared.seed,
    )
    about = "How far each of those samples would push along the trait's direction, and along random ones."
    pushes = Asset(
        "sample_pushes",
        measure,
        about,
        doing="Predicting how far each sample would push the trait",
        gpu=True,
        show=fields("layer"),
    )

    # A fine-tune whose samples were dropped takes as many steps as the others.
    training = finetune.training.model_copy(update={"steps": finetune.training.steps_for(spec.samples)})
    runs = list(runs_of(spec))
    mixed: dict[str, Any] = {}
    adapters: dict[str, Any] = {}
    for number, run in enumerate(runs, 1):
        seed = shared.seed + run.repeat
        mixed[run.name] = call(mixture, pool, spec.samples, run.dose, seed)
        if run.dropping:
            mixed[run.name] = call(after_dropping, mixed[run.name], pushes, run.dropping, spec.dropped, seed)
        train = call(_trained, shared.model, mixed[run.name], training, seed, pushes, plain)
        doing = f"Training trial fine-tune {number} of {len(runs)}"
        adapters[run.name] = Asset(
            f"{run.name}_adapter", train, _description(run), doing=doing, gpu=True, show=ADAPTER_FIELDS
        )

    return Asset(
        "screening_test",
        call(screening_test, shared.model, pool, pushes, runs, mixed, adapters, shared.heldout, trait),
        "How well the samples' push foretold each fine-tune, and what dropping the flagged samples achieved.",
        doing="Comparing the predictions with the trial fine-tunes",
        gpu=True,
        show=fields("remarks"),
    )
