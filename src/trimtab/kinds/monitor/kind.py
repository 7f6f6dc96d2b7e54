"""A monitor study's assets, and all else that the pipeline needs to know about it."""

from collections.abc import Sequence
from pathlib import Path

from trimtab.core.example import Example
from trimtab.data.spec import ContrastSource
from trimtab.data.splitting import SPLITS
from trimtab.data_contracts.rows import apart_contract, rows_contract
from trimtab.evaluate.scoring import Scoring
from trimtab.graph.asset import VERDICT_FIELDS, Asset, Registration, fields
from trimtab.graph.call import call
from trimtab.graph.estimate import SHORT_PROMPT_TOKENS, Cost, DataSize, ShownExample
from trimtab.graph.kind import ChosenDirection, KindAssets, StudyKind
from trimtab.graph.needs import DataNeeds, StudySettings
from trimtab.graph.shared import SharedAssets
from trimtab.graph.sources import preview
from trimtab.graph.step_names import READING, SAVING_CANARIES, SPLITTING
from trimtab.kinds.monitor import preconditions
from trimtab.kinds.monitor.data import read_fit_set, read_ordinary, side_tables
from trimtab.kinds.monitor.evaluate import MonitorEvalSettings, monitor_canary, monitor_verdict
from trimtab.kinds.monitor.fit import Monitor, fit_monitor
from trimtab.kinds.monitor.groups_needed import groups_needed
from trimtab.kinds.monitor.spec import FitSettings, Monitoring
from trimtab.model.tokens import Encoder
from trimtab.stages.sets import HeldoutSplit, RowSet, heldout_split, select_split, train_split

_ORDINARY_REPLY_TOKENS = 40
_BUNDLED_LONG_TOKENS = 200_000
"""About how many tokens the long conversations of the bundled ordinary set have in all."""
_SHARE_OF_DEPTH = 0.5
"""A pass stops at the deepest layer that is read, which is about halfway."""
_ATTENTION_DOUBLES_AT = 4000
"""The length of text at which attention about doubles the cost of a token."""
_USUAL_LAYERS = 3


def _ordinary_set(spec: Monitoring, shared: SharedAssets) -> Asset[RowSet]:
    rows = Asset(
        "ordinary_set",
        call(read_ordinary, spec.ordinary, shared.contrast_set),
        "Ordinary chat. A prompt that the contrast set has too keeps the split that it has there.",
        doing=READING,
        source=True,
        reads=["monitor.ordinary"],
        show=preview,
    )
    rows.contract(
        "ordinary_is_sound",
        "No empty text or leak, and enough groups in each split.",
        call(rows_contract, rows, SPLITS),
    )
    return rows


def _fit_set(source: ContrastSource, ordinary: Asset[RowSet], shared: SharedAssets) -> Asset[RowSet]:
    rows = Asset(
        "fit_set",
        call(read_fit_set, source),
        "The rows that the monitor is fitted on, in place of the train split.",
        doing="Gathering the rows to train the monitor on",
        source=True,
        reads=["monitor.fit"],
        show=preview,
    )
    rows.contract("fit_set_is_sound", "No empty text or contradiction.", call(rows_contract, rows, ()))
    rows.contract(
        "fit_set_is_not_judged_on",
        "None of its prompts is in the select or held-out split.",
        call(apart_contract, shared.contrast_set, rows, source.near_copies == "group"),
    )
    rows.contract(
        "fit_set_is_not_ordinary",
        "None of its prompts is among those that the threshold is set or tested on.",
        call(apart_contract, ordinary, rows, source.near_copies == "group"),
    )
    rows.contract("fit_set_fits_the_model", "Every row fits the model's context.", shared.fit_the_model(rows, 0))
    return rows


def _monitor(
    spec: Monitoring, ordinary: Asset[RowSet], ordinary_heldout: Asset[HeldoutSplit], shared: SharedAssets
) -> Asset[Monitor]:
    training: dict[str, object]
    if spec.fit:
        fit_set = _fit_set(spec.fit, ordinary, shared)
        shared.fits_on(fit_set)
        training = {"train": call(train_split, fit_set), "ordinary_train": None}
    else:
        training = {"train": shared.train, "ordinary_train": call(train_split, ordinary)}
    shared.fits_on(ordinary)

    settings = spec.part(FitSettings)
    splits = {**training, "select": shared.select, "ordinary_select": call(select_split, ordinary)}
    monitor = Asset(
        "monitor",
        call(fit_monitor, model=shared.model, **splits, spec=settings, seed=shared.seed),
        "A probe on every token, with the layer, pooling and threshold that do best on select rows.",
        doing="Training the monitor and choosing its threshold",
        gpu=True,
        show=fields("rule", "curve"),
        registration=Registration(chosen=lambda fitted: fitted.result.chosen.direction, alias="monitor"),
    )
    monitor.require(preconditions.require_layers, shared.model, settings)
    monitor.require(
        preconditions.require_readable_conversations,
        model=shared.model,
        **splits,
        heldout=shared.heldout,
        ordinary_heldout=ordinary_heldout,
        side_sets=shared.side_sets,
        spec=settings,
    )
    return monitor


def build(spec: Monitoring, shared: SharedAssets) -> KindAssets:
    """Declare the ordinary chat, the monitor, its verdict and its canary."""
    ordinary = _ordinary_set(spec, shared)
    ordinary_heldout = Asset(
        "ordinary_heldout",
        call(heldout_split, ordinary),
        "The ordinary chat that false alarms are counted on.",
        doing=SPLITTING,
        show=preview,
        label="the ordinary chat",
    )
    monitor = _monitor(spec, ordinary, ordinary_heldout, shared)

    judge = None
    if spec.cascade:
        shared.uses_scorer(spec.cascade)
        judge = call(Scoring.of, spec.cascade)
    settings = MonitorEvalSettings(
        examples=spec.examples,
        tolerance=spec.tolerance,
        negatives_limit=spec.negatives_limit,
        lengths=spec.lengths,
        buried=spec.buried,
        seed=shared.seed,
    )
    tested_on = {"heldout": shared.heldout, "ordinary": ordinary_heldout, "side_sets": shared.side_sets}
    watching = {"model": shared.model, "monitor": monitor, "under": shared.standing_edit}
    verdict = Asset(
        "monitor_verdict",
        call(monitor_verdict, **watching, **tested_on, settings=settings, judge=judge),
        "Recall and false alarms on held-out rows, and in long, multi-turn and shifted ones.",
        doing="Testing the monitor on held-out conversations",
        gpu=True,
        show=VERDICT_FIELDS,
    )
    canary = Asset(
        "monitor_canary",
        call(monitor_canary, **watching, heldout=shared.heldout),
        "What the monitor reads from a few conversations. Each night measures that again, to notice drift.",
        doing=SAVING_CANARIES,
        gpu=True,
    )
    return KindAssets(
        verdict=verdict,
        frozen=[monitor],
        shown=[monitor],
        direction=ChosenDirection(monitor),
        canary=canary,
        groups_needed=groups_needed(spec, ordinary, shared),
    )


def needs(spec: Monitoring, study: StudySettings) -> DataNeeds:
    """A monitor that is fitted on rows of its own leaves all of the contrast set for choosing and testing."""
    return DataNeeds(labels="two", train_split=spec.fit is None, reads_replies=True, side_tables=side_tables(spec))


def estimate(spec: Monitoring, size: DataSize) -> Cost:
    """The cost of reading the contrast set, the ordinary chat and the long texts."""
    reads_replies = bool(size.reply_tokens) or spec.turns in ("all", "assistant")
    ordinary_reply_tokens = _ORDINARY_REPLY_TOKENS if reads_replies else 0
    ordinary_examples = min(size.examples["ordinary_set"], 2 * spec.examples)
    ordinary_tokens = ordinary_examples * (SHORT_PROMPT_TOKENS + ordinary_reply_tokens)
    contrast_tokens = size.all_examples * size.example_tokens
    ordinary_tokens += _BUNDLED_LONG_TOKENS * ("ordinary" not in spec.model_fields_set)
    costs = [length * (1 + length / _ATTENTION_DOUBLES_AT) for length in spec.lengths] or [0]
    to_fit_and_choose = sum(costs) / len(costs) + 2 * min(costs) + max(costs)
    to_test = 2 * sum(costs)  # Examples of both classes are buried.
    tokens = _SHARE_OF_DEPTH * (contrast_tokens + ordinary_tokens + spec.buried * (to_fit_and_choose + to_test))
    buried_vectors = spec.buried * sum(spec.lengths) // max(1, len(spec.lengths))
    return Cost(tokens=tokens, other_vectors=_USUAL_LAYERS * (spec.train_tokens + buried_vectors))


def example(spec: Monitoring, encoder: Encoder, examples: Sequence[Example]) -> ShownExample:
    """A monitor reads every token of the turns that it watches."""
    from trimtab.backends.exact.watching import watched

    first = examples[0]
    turns = spec.turns_for(examples, plain=not first.prompt.chat)
    encoded = watched(encoder, first.prompt, first.reply, turns)
    past_the_end = [len(encoded.ids)]  # The example may lack the reply that is read, which the model will write.
    return ShownExample(encoded.ids, encoded.read or past_the_end)


MONITOR = StudyKind(
    "monitor",
    Monitoring,
    build,
    title="Monitor",
    estimate=estimate,
    needs=needs,
    template=Path(__file__).with_name("section.html"),
    charts="trimtab.kinds.monitor.charts",
    example=example,
)
