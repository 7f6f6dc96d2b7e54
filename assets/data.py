"""The model, the data, and the splits."""

from typing import Any

from trimtab.assets import metadata
from trimtab.assets.graph import Run, steered, step
from trimtab.core.errors import BadInput
from trimtab.core.hashing import digest
from trimtab.data.layouts import Labels
from trimtab.data.rows import Rows, read_chat, read_contrast, read_prompts
from trimtab.data.side_sets import read_benchmark, read_replies, read_texts, read_triples
from trimtab.data.spec import NO_TRAIN, TRAIN_ONLY, ContrastSource, Shares
from trimtab.data.splitting import SPLITS
from trimtab.data_contracts.rows import apart_contract, context_contract, neutral_contract, rows_contract, side_contract
from trimtab.data_contracts.validation import Validation
from trimtab.kinds.probe.transfer import PREFIX
from trimtab.kinds.steer.side_outputs import BENCHMARK, LABELLED, TRIPLES
from trimtab.stages import model as model_stage
from trimtab.stages import sets
from trimtab.stages.lengths import lengths
from trimtab.stages.model import Model
from trimtab.stages.plan import WRITTEN_PAIRS, Layout, behaviour_for, reading_for
from trimtab.stages.sets import (
    MENTIONS,
    SAMPLES,
    SHIFTED,
    HeldoutSplit,
    RowSet,
    SelectSplit,
    SideSets,
    Tabular,
    TrainSplit,
)
from trimtab.stages.stage_context import Facts
from trimtab.study.schema import Study

_JUDGED = ("select", "heldout")


def _fitted_elsewhere(study: Study) -> bool:
    return bool(study.sections == ["monitor"] and study.monitor and study.monitor.fit)


def judged_on(contrast_set: RowSet | None, prompt_set: RowSet | None) -> RowSet:
    rows = prompt_set or contrast_set
    assert rows
    return rows


def judged_layout(contrast_set: RowSet | None, prompt_set: RowSet | None) -> Layout:
    """The layout of the rows that edits are judged on, also where a persona study has yet to write them."""
    rows = prompt_set or contrast_set
    return rows.facts if rows else WRITTEN_PAIRS


def data_summary(contrast_set: RowSet | None, prompt_set: RowSet | None) -> Facts:
    fingerprints = [rows.facts["fingerprint"] for rows in (contrast_set, prompt_set) if rows]
    train = contrast_set.facts["rows"]["train"] if contrast_set else 0
    return {
        "fingerprint": digest(fingerprints) if len(fingerprints) > 1 else fingerprints[0],
        "rows": judged_on(contrast_set, prompt_set).facts["rows"] | {"train": train},
    }


def preview(artifact: Tabular) -> dict[str, Any]:
    rows = artifact.rows.drop("subject", "id", "opening", strict=False)
    counts = {name: artifact.facts[name] for name in ("rows", "groups")}
    return {"dagster/row_count": rows.height, **counts, "preview": metadata.table(rows.head(8).to_dicts())}


def fits(run: Run, model: Model, rows: RowSet | SideSets, size: str | None = "reply_tokens") -> Validation:
    """`size` names the tokens that steering will generate after each prompt."""
    steer = run.study.steer
    new_tokens = getattr(steer.sizes, size) if steer and size else 0
    counted = lengths(run.ctx, model, rows, new_tokens, steer.ask if steer else None)
    return context_contract(run.ctx, counted, model.facts["context"])


@step(source=True, gpu=True)
def model(run: Run) -> Model:
    """The model's files, fingerprinted, and the device and precision that it runs at."""
    machine = ["cluster"] if run.resources.home.settings.celery else model_stage.this_machine()
    return model_stage.model(run.ctx, run.ctx.locate(run.study.model), machine)


@model.publish
def describe_model(run: Run, model: Model) -> dict[str, Any]:
    shown = {
        name: model.facts[name] for name in ("family", "depth", "width", "context", "device", "dtype", "fingerprint")
    }
    return {"model": run.study.model.id, "revision": run.ctx.locate(run.study.model).revision or "local", **shown}


def contrast_from(run: Run, source: ContrastSource) -> RowSet:
    study = run.study
    shares = source.shares or (TRAIN_ONLY if study.prompts else NO_TRAIN if _fitted_elsewhere(study) else Shares())
    labels: Labels = "two" if study.steer or study.monitor or study.features else "any" if study.probed else "none"
    made = sets.row_set(run.ctx, rows := read_contrast(source, shares, labels))
    run.roles["data"] = rows.roles
    if study.monitor and (column := rows.unread_replies):
        raise BadInput(
            f"{source.name} has the column {column!r}. Say `text: {column}` to watch it too, or `text: null`."
        )
    reading_for(run.study.read, made.facts)
    if run.study.steer and not run.study.prompts:
        behaviour_for(run.study.steer.behaviour, made.facts)
    return made


@step(source=True, show=preview, wanted=lambda study: bool(study.data))
def contrast_set(run: Run) -> RowSet:
    """The examples that directions are fitted on, each row assigned to a split by its group."""
    return contrast_from(run, run.study.contrast)


@contrast_set.contract
def contrast_is_sound(run: Run, contrast_set: RowSet) -> Validation:
    """No empty text, leak or contradiction, and both classes and enough groups in each split."""
    return rows_contract(
        run.ctx,
        contrast_set,
        ("train",) if run.study.prompts else _JUDGED if _fitted_elsewhere(run.study) else SPLITS,
    )


@contrast_set.contract
def contrast_fits_the_model(run: Run, contrast_set: RowSet, model: Model) -> Validation:
    """Every row fits the model's context, and the two sides of a pair differ in their tokens."""
    return fits(run, model, contrast_set, None if run.study.prompts else "reply_tokens")


@step(source=True, show=preview, wanted=lambda study: study.prompts is not None)
def prompt_set(run: Run) -> RowSet:
    """The prompts that are chosen and judged on, where those are not a contrast set's own."""
    assert run.study.prompts
    made = sets.row_set(run.ctx, rows := read_prompts(run.study.prompts, NO_TRAIN))
    run.roles["prompts"] = rows.roles
    if run.study.steer and not run.study.persona:
        behaviour_for(run.study.steer.behaviour, made.facts)
    return made


@prompt_set.contract
def prompts_are_sound(run: Run, prompt_set: RowSet) -> Validation:
    """No empty text or leak, and enough groups in each split."""
    return rows_contract(run.ctx, prompt_set, _JUDGED)


@prompt_set.contract
def prompts_are_not_training_rows(run: Run, prompt_set: RowSet, contrast_set: RowSet | None) -> Validation:
    """No prompt also stands in the train split."""
    return apart_contract(run.ctx, prompt_set, contrast_set)


@prompt_set.contract
def prompts_fit_the_model(run: Run, prompt_set: RowSet, model: Model) -> Validation:
    """Every prompt and its reply fit the model's context."""
    return fits(run, model, prompt_set)


@step(source=True, show=preview, wanted=steered)
def neutral_set(run: Run) -> RowSet:
    """Ordinary prompts, on which an edit should change little. KL is measured on them."""
    return sets.row_set(run.ctx, read_prompts(run.study.neutral, NO_TRAIN))


@neutral_set.contract
def neutral_is_sound(run: Run, neutral_set: RowSet) -> Validation:
    """No empty text or leak, and enough groups in each split."""
    return rows_contract(run.ctx, neutral_set, _JUDGED)


@neutral_set.contract
def neutral_is_not_held_out(
    run: Run, neutral_set: RowSet, contrast_set: RowSet | None, prompt_set: RowSet | None
) -> Validation:
    """No held-out prompt is among the neutral ones that the KL budget is applied on."""
    return neutral_contract(run.ctx, neutral_set, judged_on(contrast_set, prompt_set))


@neutral_set.contract
def neutral_fits_the_model(run: Run, neutral_set: RowSet, model: Model) -> Validation:
    """Every prompt and its reply fit the model's context."""
    return fits(run, model, neutral_set, "kl_tokens")


@step(
    source=True,
    show=metadata.facts("rows"),
    wanted=lambda study: bool(study.steer or study.probing.transfer or study.monitor or study.features),
)
def side_sets(run: Run) -> SideSets:
    """What side effects and transfer are measured on: ordinary text, a benchmark, regression sets and more."""
    evaluate = run.study.evaluate
    tables: dict[str, Rows] = {name: read_prompts(source, NO_TRAIN) for name, source in evaluate.prompt_sets.items()}
    tables |= {
        PREFIX + name: read_contrast(source, Shares(), "any") for name, source in run.study.probing.transfer.items()
    }
    monitor, screen = run.study.monitor, run.study.screen
    tables |= {SHIFTED + name: read_contrast(source, Shares()) for name, source in run.study.shifted.items()}
    readers: list[tuple[str, Any, Any]] = [
        (MENTIONS, monitor and monitor.mentions, lambda source: read_chat([source], NO_TRAIN)),
        (SAMPLES, screen and screen.samples, lambda source: read_chat([source], NO_TRAIN)),
        ("prose", run.study.steer and evaluate.prose, read_texts),
        ("on_topic", evaluate.on_topic, read_texts),
        (BENCHMARK, evaluate.benchmark, read_benchmark),
        (TRIPLES, evaluate.triples, read_triples),
        (LABELLED, evaluate.labelled_replies, read_replies),
    ]
    return sets.side_sets(run.ctx, tables | {name: read(source) for name, source, read in readers if source})


@side_sets.contract
def side_sets_are_sound(
    run: Run,
    side_sets: SideSets,
    contrast_set: RowSet | None,
    prompt_set: RowSet | None,
    fit_set: RowSet | None,
    ordinary_set: RowSet | None,
) -> Validation:
    """No empty text, and no transfer prompt that was fitted or chosen on."""
    others = [one for one in (fit_set, ordinary_set) if one]
    return side_contract(run.ctx, side_sets, contrast_set, judged_on(contrast_set, prompt_set), others)


@side_sets.contract
def side_sets_fit_the_model(run: Run, side_sets: SideSets, model: Model) -> Validation:
    """Every text fits the model's context."""
    return fits(run, model, side_sets)


@step(show=preview, wanted=lambda study: study.has_contrast)
def train_split(run: Run, contrast_set: RowSet) -> TrainSplit:
    """The rows that directions are fitted on."""
    return sets.train_split(run.ctx, contrast_set, run.study.balanced)


def _judging(run: Run, contrast_set: RowSet | None, prompt_set: RowSet | None) -> tuple[RowSet, bool, bool]:
    """The select and held-out splits must be cut alike: the rows, whether to balance them, and whether they steer."""
    balance = run.study.prompts.balance if run.study.prompts else run.study.balanced
    return judged_on(contrast_set, prompt_set), balance, steered(run.study)


@step(show=preview)
def select_split(run: Run, contrast_set: RowSet | None, prompt_set: RowSet | None) -> SelectSplit:
    """The prompts that the layer and strength are chosen on."""
    return sets.select_split(run.ctx, *_judging(run, contrast_set, prompt_set))


@step(show=preview)
def heldout_split(run: Run, contrast_set: RowSet | None, prompt_set: RowSet | None) -> HeldoutSplit:
    """The prompts that only the frozen choice is evaluated on. No path leads from here to `choice`."""
    return sets.heldout_split(run.ctx, *_judging(run, contrast_set, prompt_set))


@step(show=preview, wanted=steered)
def neutral_select(run: Run, neutral_set: RowSet) -> SelectSplit:
    """The neutral prompts that the KL budget is applied on."""
    return sets.select_split(run.ctx, neutral_set, False)


@step(show=preview, wanted=steered)
def neutral_heldout(run: Run, neutral_set: RowSet) -> HeldoutSplit:
    """The neutral prompts that the reported KL is measured on."""
    return sets.heldout_split(run.ctx, neutral_set, False)
