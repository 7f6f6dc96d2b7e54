"""The assets of LoRRA, and all else that the pipeline needs to know about it."""

from functools import partial
from pathlib import Path

from trimtab.core.bundled import BUNDLED_DATA
from trimtab.durability.assets import adapter_durability
from trimtab.durability.behaviour import scored_by
from trimtab.evaluate.scoring import Scoring
from trimtab.graph.adapter_assets import ADAPTER_FIELDS, canary_of, trained_again
from trimtab.graph.asset import VERDICT_FIELDS, Asset, fields
from trimtab.graph.call import call
from trimtab.graph.estimate import SHORT_PROMPT_TOKENS, Cost, DataSize
from trimtab.graph.groups_needed import GroupsNeeded, Limit, heldout_rows
from trimtab.graph.kind import KindAssets, StudyKind
from trimtab.graph.needs import DataNeeds, StudySettings
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.lorra.evaluate import COHERENCE, TOLERANCES, Judging, lorra_verdict
from trimtab.kinds.lorra.fit import lorra_adapter, recipe_of
from trimtab.kinds.lorra.scaling import KL_PROMPTS, KL_TOKENS, adapter_within_budget
from trimtab.kinds.lorra.spec import Lorra
from trimtab.kinds.steer.data_assets import neutral_assets
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import groups_to_rule_out
from trimtab.train.fit import require_no_adapter, require_trainable

_PASSES_FOR_KL = 20
"""About how often the neutral prompts are run, for both adapters together."""


def _judging(ctx: StageContext, spec: Lorra) -> Judging:
    scoring = Scoring.of(ctx, spec.behaviour)
    limits = (spec.smallest_effect, spec.kl_budget, spec.prompts, spec.reply_tokens)
    return Judging(scoring, spec.positive, spec.where, *limits)


def build(spec: Lorra, shared: SharedAssets) -> KindAssets:
    model = shared.model
    shared.uses_scorer(spec.behaviour)
    neutral = neutral_assets(spec.neutral, "lorra.neutral", KL_TOKENS, shared)
    recipe = call(recipe_of, spec, model)

    def adapters(name: str, instructions: tuple[str, str], about: str, noun: str) -> tuple[Asset, Asset]:
        train = call(lorra_adapter, model, shared.select, instructions, recipe, spec.training, shared.seed)
        trained = Asset(
            f"{name}_training",
            train,
            f"{about}, as it was trained.",
            doing=f"Training the {noun}",
            gpu=True,
            show=ADAPTER_FIELDS,
        )
        scale = call(adapter_within_budget, model, trained, neutral.select, spec.kl_budget)
        about = f"{about}, scaled to the KL budget."
        return trained, Asset(
            f"{name}_adapter",
            scale,
            about,
            doing=f"Scaling the {noun} to limit its side effects",
            gpu=True,
            show=fields("scale", "kl"),
        )

    trained, adapter = adapters("lorra", (spec.positive, spec.negative), "The adapter", "adapter")
    _, control = adapters("control", spec.control, "An adapter for two unrelated instructions", "control adapter")
    trained.require(require_trainable, model, spec.training)
    trained.require(require_no_adapter, model, "`lorra`")
    trained.require(recipe_of, spec, model)
    verdict = Asset(
        "lorra_verdict",
        call(lorra_verdict, model, adapter, control, shared.heldout, neutral.heldout, call(_judging, spec)),
        "The adapter's effect and damage on held-out prompts, beside its control and the instruction itself.",
        doing="Testing the adapter on held-out prompts",
        gpu=True,
        show=VERDICT_FIELDS,
    )
    judged_on = heldout_rows(shared, limit=Limit("lorra.prompts", spec.prompts))
    behaviour = call(scored_by, spec.behaviour, "lorra.behaviour", spec.reply_tokens)
    return KindAssets(
        verdict=verdict,
        frozen=[adapter, control],
        direction=None,
        adapter=adapter,
        canary=canary_of("lorra", shared, adapter, verdict),
        shown=adapter_durability("lorra", shared, adapter, behaviour, request=spec.positive),
        about={"instructions": [spec.positive, spec.negative], "control_instructions": list(spec.control)},
        folders=["adapter"],
        replay=partial(trained_again, trained),
        groups_needed=[GroupsNeeded(COHERENCE, groups_to_rule_out(TOLERANCES.degenerate), judged_on)],
    )


def estimate(spec: Lorra, size: DataSize) -> Cost:
    """A sample costs twice what it does in a fine-tune, since the frozen model reads it under three prompts."""
    length = size.prompt_tokens + spec.reply_tokens
    select, heldout = (min(spec.prompts, size.examples[split]) for split in ("select", "heldout"))
    trained = 2 * size.tokens_to_train(2 * spec.training.steps_for(select) * spec.training.batch, length)
    judged = 4 * 4 * heldout * length
    return Cost(tokens=trained + judged + _PASSES_FOR_KL * KL_PROMPTS * (SHORT_PROMPT_TOKENS + KL_TOKENS))


def needs(spec: Lorra, study: StudySettings) -> DataNeeds:
    longest = max((spec.positive, spec.negative, *spec.control), key=len)
    return DataNeeds(train_split=False, generates=True, reply_tokens=spec.reply_tokens, request=longest)


LORRA = StudyKind(
    "lorra",
    Lorra,
    build,
    title="LoRRA",
    estimate=estimate,
    needs=needs,
    template=Path(__file__).with_name("section.html"),
    charts="trimtab.display.training_chart",
    default_prompts=BUNDLED_DATA / "neutral.csv",
)
