"""Healing's assets, and all else that the pipeline needs to know about it."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

from trimtab.core.edit import ORIGINAL, Edit
from trimtab.durability.arms import Arm, Comparison
from trimtab.durability.assets import durability_asset, durability_of
from trimtab.durability.behaviour import Behaviour
from trimtab.evaluate.adapter_evidence import adapter_canary
from trimtab.graph.adapter_assets import ADAPTER_FIELDS, trained_again
from trimtab.graph.asset import VERDICT_FIELDS, Asset
from trimtab.graph.call import call
from trimtab.graph.estimate import SHORT_PROMPT_TOKENS, Cost, DataSize
from trimtab.graph.groups_needed import GroupsNeeded, Limit, TestedRows, rows_of
from trimtab.graph.kind import KindAssets, Retesting, StudyKind
from trimtab.graph.samples import SAMPLE_SET, sample_assets
from trimtab.graph.section_rows import SectionRows
from trimtab.graph.shared import SharedAssets
from trimtab.graph.step_names import SAVING_CANARIES
from trimtab.kinds.heal.criteria import RECOVERY, Limits
from trimtab.kinds.heal.damage import CONTROL, HEALED
from trimtab.kinds.heal.evaluate import HeldoutSizes, heal_verdict
from trimtab.kinds.heal.fit import adapter_toward_the_original, edit_for_the_healed_model
from trimtab.kinds.heal.spec import Heal
from trimtab.kinds.steer.durability import behaviour_of, edit_beside_the_original
from trimtab.kinds.steer.kind import STEER, SteerAssets
from trimtab.kinds.steer.selection import Choice
from trimtab.kinds.steer.settings import SteeringStudy
from trimtab.stages.context_length import require_room
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit
from trimtab.stages.stage_context import StageContext
from trimtab.stats.verdict import FEWEST_GROUPS
from trimtab.train.fit import Adapter, require_trainable, trained_adapter, tuned_model
from trimtab.train.spec import Training

HEALED_ADAPTER, HEALED_EDIT = f"{HEALED}_adapter", "healed_edit"
"""The two assets that make up the healed model."""

_SAMPLES_KEY = "heal.samples"
_ARMS = 4
_ADAPTERS = {
    HEALED: "A LoRA adapter that was trained while the ablation acted, to repair its damage.",
    CONTROL: "The same training, of the unedited model.",
}
_TRAINING = {
    HEALED: "Training an adapter to repair the edit's damage",
    CONTROL: "Training the unedited model in the same way, for comparison",
}


def _ablation(choice: Choice) -> Edit:
    return choice.edit if choice.chosen else ORIGINAL


def _training(training: Training, choice: Choice) -> Training:
    """Where no ablation was chosen the adapters are never used, so they get a single step."""
    return training if choice.chosen else training.model_copy(update={"steps": 1})


def _require_text(behaviour: Behaviour) -> None:
    behaviour.require_text("heal")


def _require_room_to_reply(ctx: StageContext, model: Model, neutral: SelectSplit, tokens: int) -> None:
    require_room(ctx, model, "heal.reply_tokens", [case.prompt for case in neutral.cases(1)], tokens)


def _adapter(
    arm: str, spec: Heal, shared: SharedAssets, steer: SteerAssets, samples: SectionRows | None
) -> Asset[Adapter]:
    choice, neutral = steer.choosing.choice, steer.neutral.select
    edit = call(_ablation, choice) if arm == HEALED else ORIGINAL
    settings = (call(_training, spec.training, choice), shared.seed, edit)
    if samples:
        train = call(trained_adapter, shared.model, samples.train, *settings)
    else:
        train = call(adapter_toward_the_original, shared.model, neutral, spec.reply_tokens, *settings)
    adapter = Asset(f"{arm}_adapter", train, _ADAPTERS[arm], doing=_TRAINING[arm], gpu=True, show=ADAPTER_FIELDS)
    if arm == HEALED:
        adapter.require(require_trainable, shared.model, spec.training)
    if arm == HEALED and not samples:
        adapter.require(_require_room_to_reply, shared.model, neutral, spec.reply_tokens)
    return adapter


def _beside_the_ablation(
    ctx: StageContext, model: Model, choice: Choice, adapter: Adapter, request: str | None
) -> Comparison | None:
    of_the_edit = edit_beside_the_original(model, choice, request)
    if of_the_edit is None:
        return None
    original, edited, *asking = of_the_edit.arms
    healed = Arm(HEALED, tuned_model(ctx, model, adapter), edited.edit)
    return replace(of_the_edit, arms=[original, edited, healed, *asking], tested=HEALED)


def _durability(study: SteeringStudy, shared: SharedAssets, steer: SteerAssets, adapter: Asset[Adapter]) -> list[Asset]:
    spec = durability_of("heal", shared)
    if spec is None:
        return []
    request = spec.ask or study.steering.ask
    comparison = call(_beside_the_ablation, shared.model, steer.choosing.choice, adapter, request)
    return [durability_asset(spec, shared, comparison, behaviour_of(study, steer.choosing), request)]


def _groups_needed(spec: Heal, steer: SteerAssets, samples: SectionRows | None) -> list[GroupsNeeded]:
    key, rows = (_SAMPLES_KEY, samples.rows) if samples else ("neutral", steer.neutral.rows)
    tested = TestedRows(key, rows_of(rows), limit=Limit("heal.test_prompts", spec.test_prompts))
    return [GroupsNeeded(RECOVERY, FEWEST_GROUPS, tested)]


def build(spec: Heal, shared: SharedAssets) -> KindAssets:
    study = cast(SteeringStudy, shared.study)
    steer: SteerAssets = shared.section(STEER)
    choosing, sizes = steer.choosing, study.steering.sizes
    samples = sample_assets(_SAMPLES_KEY, spec.samples, shared) if spec.samples else None
    adapters = {arm: _adapter(arm, spec, shared, steer, samples) for arm in (HEALED, CONTROL)}
    behaviour = behaviour_of(study, choosing)

    judge = call(
        heal_verdict,
        model=shared.model,
        choice=choosing.choice,
        adapters=adapters,
        heldout=shared.heldout,
        neutral=steer.neutral.heldout,
        samples=samples.heldout if samples else None,
        behaviour=behaviour,
        sizes=HeldoutSizes(sizes.heldout_prompts, spec.test_prompts, sizes.kl_tokens),
        limits=Limits(spec.recovered, spec.effect_kept, study.steering.tolerances),
        smallest=steer.smallest_effect,
        answering=choosing.answering,
        answer_test=choosing.answer_test,
    )
    about = "Whether healing recovered the ablation's damage and kept its effect, on held-out rows."
    verdict = Asset(
        "heal_verdict",
        judge,
        about,
        doing="Testing the repaired model on held-out prompts",
        gpu=True,
        show=VERDICT_FIELDS,
    )
    verdict.require(_require_text, behaviour)
    canary = Asset(
        "heal_canary",
        call(adapter_canary, shared.model, adapters[HEALED], verdict, call(_ablation, choosing.choice)),
        "The healed model's log-probabilities of a few replies. Each nightly run measures them again, to notice drift.",
        doing=SAVING_CANARIES,
        gpu=True,
    )
    tie = call(edit_for_the_healed_model, shared.model, adapters[HEALED], choosing.choice)
    about = "The ablation, in a file that applies only to the model with the healing adapter. Exports are made from it."
    healed_edit = Asset(HEALED_EDIT, tie, about, doing="Saving the edit for the repaired model", gpu=True)
    return KindAssets(
        verdict=verdict,
        frozen=list(adapters.values()),
        direction=None,
        canary=canary,
        shown=_durability(study, shared, steer, adapters[HEALED]),
        others=[healed_edit, *([samples.select] if samples else [])],
        folders=["adapter"],
        replay=partial(trained_again, adapters[HEALED]),
        retesting=Retesting(carried_over={healed_edit: lambda _: tie}),
        groups_needed=_groups_needed(spec, steer, samples),
    )


def estimate(spec: Heal, size: DataSize) -> Cost:
    """Two adapters are trained. To match the original model, each step also runs that."""
    if spec.samples:
        samples, tokens = round(size.examples[SAMPLE_SET] * spec.samples.shares.train), size.example_tokens
    else:
        samples, tokens = size.examples["neutral_set"] // 2, SHORT_PROMPT_TOKENS + spec.reply_tokens
    trained = size.tokens_to_train(2 * spec.training.steps_for(samples) * spec.training.batch, tokens)
    tested = _ARMS * (size.examples["heldout"] + min(samples, spec.test_prompts)) * tokens
    return Cost(tokens=trained * (1 if spec.samples else 4 / 3) + tested)


HEAL = StudyKind(
    "heal", Heal, build, title="Healing", estimate=estimate, template=Path(__file__).with_name("section.html")
)
