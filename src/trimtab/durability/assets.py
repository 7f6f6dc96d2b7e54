"""The assets of `evaluate.durability`, which any section can declare for arms of its own."""

from functools import partial
from typing import Any, Protocol, cast

from trimtab.core.artifact import Artifact
from trimtab.data.side_sets import read_texts
from trimtab.data_contracts.rows import side_contract
from trimtab.data_contracts.samples import samples_apart_contract
from trimtab.durability.additions import supplied_in, with_text
from trimtab.durability.arms import Arm, Comparison, asked
from trimtab.durability.behaviour import Behaviour
from trimtab.durability.evaluate import Conditions, cases_for, durability
from trimtab.durability.openings import lengths_of
from trimtab.durability.results import DurabilityResult
from trimtab.durability.spec import KEY, Durability, FurtherTraining
from trimtab.durability.training import TEXT, trained_arms
from trimtab.evaluate.arms import ASK_ARMS
from trimtab.graph import sources
from trimtab.graph.asset import Asset, Metadata, assets_behind, fields
from trimtab.graph.call import Call, call
from trimtab.graph.samples import sample_rows
from trimtab.graph.section_rows import SectionRows
from trimtab.graph.shared import SharedAssets
from trimtab.graph.step_names import READING, SPLITTING
from trimtab.stages.context_length import require_room
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, RowSet, SideTable, train_split
from trimtab.stages.stage_context import StageContext
from trimtab.train.fit import Adapter, require_trainable, tuned_model


class _Study(Protocol):
    def durability_of(self, section: str) -> Durability | None: ...


def durability_of(section: str, shared: SharedAssets) -> Durability | None:
    """The study's `evaluate.durability`, if it is this section's edit or adapter that it tests."""
    return cast(_Study, shared.study).durability_of(section)


def _require_possible(
    ctx: StageContext,
    model: Model,
    heldout: HeldoutSplit,
    behaviour: Behaviour,
    conditions: Conditions,
    request: str | None,
) -> None:
    """The behaviour must be one of text, the opening long enough, and every prompt within the context."""
    behaviour.require_text(KEY)
    plain = [case.prompt for case in cases_for(heldout, behaviour, conditions)]
    prompts = [*plain, *(prompt.told(request, where) for prompt in plain for where in ASK_ARMS.values() if request)]
    require_room(ctx, model, KEY, prompts, behaviour.reply_tokens)
    if conditions.opening:
        forced = lengths_of(model.encoder(ctx), prompts, conditions.opening)[-1]
        require_room(ctx, model, f"{KEY}.opening", prompts, forced + behaviour.reply_tokens)
    for side, text in conditions.added:
        longer = [with_text(prompt, side, text) for prompt in prompts]
        require_room(ctx, model, f"{KEY}.{side}es", longer, behaviour.reply_tokens)


def _for_training(
    training: FurtherTraining, shared: SharedAssets, comparison: Call[Comparison | None], judged: Asset[RowSet]
) -> dict[str, Asset]:
    """The trained arms, and the text that their capability is measured on."""
    key = f"{KEY}.training"
    rows = sample_rows("durability_sample_set", f"{key}.samples", training.samples, shared, ["train"])
    rows.contract(
        "samples_are_not_held_out",
        "No sample has a held-out prompt, or a near copy of one.",
        call(samples_apart_contract, rows, judged, training.samples.near_copies == "group"),
    )
    about = "The samples that every arm is trained on."
    samples = Asset("durability_samples", call(train_split, rows), about, doing=SPLITTING, show=sources.preview)
    runs = [training.run(rate, steps) for steps in training.steps for rate in training.rates]
    trained = Asset(
        "durability_training",
        call(trained_arms, comparison, assets_behind(comparison), samples, runs, shared.seed),
        "An adapter for each arm, learning rate and number of steps.",
        doing="Training each model further, to see what lasts",
        gpu=True,
    )
    trained.require(require_trainable, shared.model, training)

    read = call(sources.side_sets, {TEXT: SideTable(partial(read_texts, training.text))})
    about = "Ordinary text, whose perplexity shows whether training damaged a model."
    text = Asset("durability_text", read, about, doing=READING, source=True, reads=[f"{key}.text"], show=fields("rows"))
    is_sound = call(side_contract, text, shared.contrast_set, shared.judged_set, [], [], [])
    text.contract("text_is_sound", "No text is empty.", is_sound)
    text.contract("text_fits_the_model", "Every text fits the model's context.", shared.fit_the_model(text, 0))
    return {"trained": trained, "text": text}


def _hardest(found: Artifact[DurabilityResult]) -> Metadata:
    levels = found.result.hardest.items()
    return {"behaviour": [{"condition": name, **vars(one.behaviour)} for name, one in levels if one.behaviour]}


def durability_asset(
    spec: Durability,
    shared: SharedAssets,
    comparison: Call[Comparison | None],
    behaviour: Call[Behaviour],
    request: str | None,
    rows: SectionRows | None = None,
) -> Asset[Artifact[DurabilityResult]]:
    """List this asset among a section's `shown`, and the report and the nightly runs take it up.

    `comparison` gives the arms, or None if nothing was chosen. `behaviour` must need no weights, since `trimtab check`
    calls it. `request` is what some arms add to each prompt, if any do. `rows` are the section's own, if it is not
    tested on the study's.
    """
    judged, heldout = (rows.rows, rows.heldout) if rows else (shared.judged_set, shared.heldout)
    made_from = assets_behind(comparison)
    rise = spec.training.perplexity_rise if spec.training else None
    conditions = Conditions(spec.prompts, spec.opening, supplied_in(spec), rise)
    training: dict[str, Any] = _for_training(spec.training, shared, comparison, judged) if spec.training else {}
    measured = Asset(
        "durability",
        call(durability, comparison, made_from, heldout, behaviour, conditions, shared.seed, **training),
        "The behaviour after further training, forced openings and added text. It decides no verdict.",
        doing="Measuring how much of the change lasts",
        gpu=True,
        show=_hardest,
    )
    measured.require(_require_possible, shared.model, heldout, behaviour, conditions, request)
    return measured


def _beside_its_base(ctx: StageContext, model: Model, adapter: Adapter, request: str | None) -> Comparison | None:
    if not adapter.peft_files:
        return None
    base, adapted = Arm("base", model), Arm("adapter", tuned_model(ctx, model, adapter))
    return Comparison([base, adapted, *asked(base, request)], adapted.name)


def adapter_durability(
    section: str,
    shared: SharedAssets,
    adapter: Asset,
    behaviour: Call[Behaviour],
    rows: SectionRows | None = None,
    request: str | None = None,
) -> list[Asset]:
    """The durability of a section's adapter beside the base model, if the study asks for it."""
    spec = durability_of(section, shared)
    if spec is None:
        return []
    request = spec.ask or request
    comparison = call(_beside_its_base, shared.model, adapter, request)
    return [durability_asset(spec, shared, comparison, behaviour, request, rows)]
