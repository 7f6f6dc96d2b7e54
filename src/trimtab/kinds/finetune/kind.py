"""A fine-tune's assets, and all else that the pipeline needs to know about it."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from trimtab.core.edit import ORIGINAL
from trimtab.core.example import Example
from trimtab.core.spec import Spec
from trimtab.data.samples import groups_of_prompts
from trimtab.evaluate.scoring import Scoring
from trimtab.graph.adapter_assets import ADAPTER_FIELDS, canary_of, trained_again
from trimtab.graph.asset import VERDICT_FIELDS, Asset, fields
from trimtab.graph.call import call
from trimtab.graph.estimate import Cost, DataSize, ShownExample
from trimtab.graph.groups_needed import GroupsNeeded, Limit, TestedRows, rows_of
from trimtab.graph.kind import KindAssets, StudyKind
from trimtab.graph.samples import SAMPLE_SET, sample_assets
from trimtab.graph.section_rows import SectionRows
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.finetune.criteria import COHERENCE, DEGENERATE_TOLERANCE
from trimtab.kinds.finetune.durability import durability_of_the_adapter
from trimtab.kinds.finetune.evaluate import finetune_verdict
from trimtab.kinds.finetune.measuring import CONTROL, PLAIN, PROTECTED, Task, Trait
from trimtab.kinds.finetune.protection import MULTIPLES, Method, Protection, protection
from trimtab.kinds.finetune.screening_assets import runs_of, screening_test_asset
from trimtab.kinds.finetune.spec import Finetune
from trimtab.kinds.steer.kind import STEER, SteerAssets
from trimtab.kinds.steer.plan import Plan
from trimtab.methods.scorers import Scorer
from trimtab.model.tokens import Encoder
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import groups_to_rule_out
from trimtab.stats.verdict import FEWEST_GROUPS, GROUPS
from trimtab.train.fit import Adapter, require_trainable, trained_adapter

SAMPLES_KEY = "finetune.samples"

_ADAPTERS = {
    PLAIN: "A LoRA adapter, trained on the samples as usual.",
    PROTECTED: "The same training, with the trait's direction added or removed meanwhile.",
    CONTROL: "The same training as the protected adapter's, with a random direction of equal norm.",
}
_TRAINING = {
    PLAIN: "Fine-tuning the model as usual",
    PROTECTED: "Fine-tuning the model with protection against the trait",
    CONTROL: "Fine-tuning the model with a random direction, for comparison",
}


def _task(ctx: StageContext, spec: Finetune) -> Task:
    return Task.of(ctx, spec.task, spec.test_samples, spec.reply_tokens, spec.task_kept)


def _trait_on_select(plan: Plan) -> Trait:
    return Trait(plan.behaviour, plan.sizes.select_prompts, plan.sizes.reply_limit)


def _trait_on_heldout(ctx: StageContext, plan: Plan, judge: Scorer | None) -> Trait:
    scoring = Scoring.of(ctx, judge) if judge else plan.behaviour
    return Trait(scoring, plan.sizes.heldout_prompts, plan.sizes.reply_limit)


def _method(spec: Finetune, plan: Plan) -> Method:
    assert spec.protect
    return Method(spec.protect, spec.strengths, plan.operation)


def _adapter(arm: str, spec: Finetune, shared: SharedAssets, samples: SectionRows, edit: Any) -> Asset[Adapter]:
    train = call(trained_adapter, shared.model, samples.train, spec.training, shared.seed, edit)
    return Asset(f"{arm}_adapter", train, _ADAPTERS[arm], doing=_TRAINING[arm], gpu=True, show=ADAPTER_FIELDS)


def _protection(
    spec: Finetune, shared: SharedAssets, samples: SectionRows, steer: SteerAssets, plain: Asset[Adapter]
) -> Asset[Protection]:
    choosing = steer.choosing
    choose = call(
        protection,
        model=shared.model,
        plain=plain,
        samples=samples.train,
        select_samples=samples.select,
        select=shared.select,
        choice=choosing.choice,
        directions=choosing.directions,
        activations=shared.activations,
        method=call(_method, spec, choosing.plan),
        training=spec.training,
        trait=call(_trait_on_select, choosing.plan),
        task=call(_task, spec),
        seed=shared.seed,
    )
    about = "The strength of the protection, chosen by training at each candidate and measuring on the select splits."
    return Asset(
        "protection",
        choose,
        about,
        doing="Choosing how strongly to protect the fine-tune",
        gpu=True,
        show=fields("strength", "words", "candidates"),
    )


def _groups_needed(spec: Finetune, samples: SectionRows, has_trait: bool) -> list[GroupsNeeded]:
    limit = Limit("finetune.test_samples", spec.test_samples)
    rows = TestedRows(SAMPLES_KEY, rows_of(samples.rows), groups_of=groups_of_prompts, limit=limit)
    needs = [GroupsNeeded(GROUPS, FEWEST_GROUPS, rows)]
    if not has_trait:  # Otherwise the replies to the study's own prompts count too.
        needs.append(GroupsNeeded(COHERENCE, groups_to_rule_out(DEGENERATE_TOLERANCE), rows))
    return needs


def build(spec: Finetune, shared: SharedAssets) -> KindAssets:
    samples = sample_assets(SAMPLES_KEY, spec.samples, shared, spec.reply_tokens)
    if spec.task:
        shared.uses_scorer(spec.task)
    adapters = {PLAIN: _adapter(PLAIN, spec, shared, samples, ORIGINAL)}
    adapters[PLAIN].require(require_trainable, shared.model, spec.training)

    about_the_trait: dict[str, Any] = {}
    chosen: list[Asset] = []
    screened: list[Asset] = []
    if steering := getattr(shared.study, STEER.key):
        steer: SteerAssets = shared.section(STEER)
        trait = call(_trait_on_heldout, steer.choosing.plan, steering.final_judge)
        about_the_trait = {"prompts": shared.heldout, "trait": trait}
        if spec.screening:
            screened = [screening_test_asset(spec, shared, samples, steer.choosing, trait, adapters[PLAIN])]
        if spec.protect:
            chosen = [_protection(spec, shared, samples, steer, adapters[PLAIN])]
            about_the_trait |= {"protection": chosen[0], "smallest": steer.smallest_effect}
            for arm in (PROTECTED, CONTROL):
                adapters[arm] = _adapter(arm, spec, shared, samples, call(Protection.edit, chosen[0], arm))

    verdict = Asset(
        "finetune_verdict",
        call(finetune_verdict, shared.model, adapters, samples.heldout, call(_task, spec), **about_the_trait),
        "Whether the task was learned and the trait kept out, on held-out samples and prompts.",
        doing="Testing the fine-tunes on held-out samples and prompts",
        gpu=True,
        show=VERDICT_FIELDS,
    )
    judged = adapters.get(PROTECTED, adapters[PLAIN])
    return KindAssets(
        verdict=verdict,
        frozen=[judged, *(adapter for adapter in adapters.values() if adapter is not judged), *chosen],
        direction=None,
        adapter=judged,
        canary=canary_of("finetune", shared, judged, verdict),
        shown=[*chosen, *screened, *durability_of_the_adapter(spec, shared, adapters)],
        others=[samples.select],
        folders=["adapter", "plain_adapter"],
        replay=partial(trained_again, judged),
        groups_needed=_groups_needed(spec, samples, bool(steering)),
    )


def estimate(spec: Finetune, size: DataSize) -> Cost:
    """It takes the samples to be as long as the study's other examples."""
    candidates = len(spec.strengths or (MULTIPLES if spec.protect == "steer" else [1]))
    runs, arms = (2 + candidates, 4) if spec.protect else (1, 2)
    samples = size.examples[SAMPLE_SET]
    steps = runs * spec.training.steps_for(round(samples * spec.samples.shares.train))
    if spec.screening:
        dosed = len(list(runs_of(spec.screening)))
        steps += dosed * spec.training.steps_for(spec.screening.samples)
        arms += dosed
    trained = size.tokens_to_train(steps * spec.training.batch)
    tested = min(spec.test_samples, samples * spec.samples.shares.heldout) + size.examples["heldout"]
    return Cost(tokens=trained + arms * tested * (2 * size.example_tokens + spec.reply_tokens))


def example(spec: Spec, encoder: Encoder, examples: Sequence[Example]) -> ShownExample:
    """What is trained on is the reply, and the token that ends it."""
    tokens = encoder.finished(examples[0].prompt, examples[0].reply)
    return ShownExample(tokens.ids, range(tokens.prompt_length, len(tokens)))


FINETUNE = StudyKind(
    "finetune",
    Finetune,
    build,
    title="Fine-tune",
    estimate=estimate,
    template=Path(__file__).with_name("section.html"),
    charts="trimtab.kinds.finetune.charts",
    example=example,
    has_own_rows=True,
)
