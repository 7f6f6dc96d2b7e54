"""A monitor, and the ordinary chat that its threshold is set on."""

from dataclasses import replace
from typing import Any

from trimtab.assets import metadata
from trimtab.assets.data import fits, preview
from trimtab.assets.fitting import aliased
from trimtab.assets.graph import Run, step
from trimtab.core.artifact import Artifact
from trimtab.data.examples import examples_of
from trimtab.data.rows import read_chat, read_contrast
from trimtab.data.spec import TRAIN_ONLY, Shares
from trimtab.data.splitting import SPLITS, aligned
from trimtab.data_contracts.rows import apart_contract, rows_contract
from trimtab.data_contracts.validation import Validation
from trimtab.kinds.monitor import evaluate as testing
from trimtab.kinds.monitor import fit as fitting
from trimtab.kinds.monitor.contexts import some_of_each
from trimtab.kinds.monitor.fit import Monitor
from trimtab.kinds.monitor.spec import Monitoring, Watching
from trimtab.stages import sets
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.plan import Scoring
from trimtab.stages.sets import MENTIONS, SHIFTED, HeldoutSplit, RowSet, SelectSplit, SideSets, TrainSplit
from trimtab.study.schema import Study

_ORDINARY_SHARES = Shares(train=0.2, select=0.4, heldout=0.4)


def _monitored(study: Study) -> bool:
    return study.monitor is not None


def _spec(run: Run) -> Monitoring:
    assert run.study.monitor
    return run.study.monitor


@step(source=True, show=preview, wanted=_monitored)
def ordinary_set(run: Run, contrast_set: RowSet | None) -> RowSet:
    """Ordinary chat. A prompt that the contrast set has too keeps the split that it has there."""
    rows = read_chat(_spec(run).ordinary, _ORDINARY_SHARES)
    return sets.row_set(run.ctx, replace(rows, frame=aligned(rows.frame, contrast_set.rows)) if contrast_set else rows)


@ordinary_set.contract
def ordinary_is_sound(run: Run, ordinary_set: RowSet) -> Validation:
    """No empty text or leak, and enough groups in each split."""
    return rows_contract(run.ctx, ordinary_set, SPLITS)


@step(source=True, show=preview, wanted=lambda study: bool(study.monitor and study.monitor.fit))
def fit_set(run: Run) -> RowSet:
    """The rows that the monitor is fitted on, in place of the train split."""
    source = _spec(run).fit
    assert source
    return sets.row_set(run.ctx, read_contrast(source, TRAIN_ONLY))


@fit_set.contract
def fit_set_is_sound(run: Run, fit_set: RowSet) -> Validation:
    """No empty text or contradiction."""
    return rows_contract(run.ctx, fit_set, ())


@fit_set.contract
def fit_set_is_not_judged_on(run: Run, fit_set: RowSet, contrast_set: RowSet) -> Validation:
    """None of its prompts is in the select or held-out split."""
    return apart_contract(run.ctx, contrast_set, fit_set)


@fit_set.contract
def fit_set_is_not_ordinary(run: Run, fit_set: RowSet, ordinary_set: RowSet) -> Validation:
    """None of its prompts is among those that the threshold is set or tested on."""
    return apart_contract(run.ctx, ordinary_set, fit_set)


@fit_set.contract
def fit_set_fits_the_model(run: Run, fit_set: RowSet, model: Model) -> Validation:
    """Every row fits the model's context."""
    return fits(run, model, fit_set, None)


def _training(
    run: Run, train_split: TrainSplit, ordinary_set: RowSet, fit_set: RowSet | None
) -> tuple[TrainSplit, TrainSplit | None]:
    """The labelled rows that the monitor is fitted on, and the ordinary chat that joins its negatives."""
    if fit_set:
        return sets.train_split(run.ctx, fit_set, False), None
    return train_split, sets.train_split(run.ctx, ordinary_set, False)


@step(gpu=True, frozen=True, wanted=_monitored, show=metadata.facts("rule", tables=["curve"]))
def monitor(
    run: Run,
    model: Model,
    train_split: TrainSplit,
    select_split: SelectSplit,
    ordinary_set: RowSet,
    fit_set: RowSet | None,
) -> Monitor:
    """A probe on every token, with the layer, pooling and threshold that do best on select rows."""
    train, usual = _training(run, train_split, ordinary_set, fit_set)
    choosing = (select_split, sets.select_split(run.ctx, ordinary_set, False))
    return fitting.monitor(run.ctx, model, train, usual, *choosing, _spec(run).part(Watching), run.study.seed)


@monitor.precondition
def the_watched_layers_exist(run: Run, model: Model) -> None:
    fitting.watched_layers(_spec(run), model.depth)


@monitor.precondition
def the_conversations_can_be_read(
    run: Run,
    model: Model,
    train_split: TrainSplit,
    select_split: SelectSplit,
    heldout_split: HeldoutSplit,
    ordinary_set: RowSet,
    fit_set: RowSet | None,
    side_sets: SideSets,
) -> None:
    spec = _spec(run)
    train, usual = _training(run, train_split, ordinary_set, fit_set)
    reader = fitting.reader_for(CachedModel(run.ctx, model), spec, train, select_split)
    ordinary_select = sets.select_split(run.ctx, ordinary_set, False).examples[: spec.examples]
    ordinary_heldout = sets.heldout_split(run.ctx, ordinary_set, False).examples[: spec.examples]
    watched = [side_sets.table(name) for name in side_sets.names if name.startswith((SHIFTED, MENTIONS))]
    groups = [
        *fitting.fitted_examples(train, usual, spec),
        *(select_split.examples, heldout_split.examples, ordinary_select, ordinary_heldout),
        *map(examples_of, watched),
    ]
    reader.require_readable([example for group in groups for example in group])
    # The multi-turn test has the model reply to some prompts, even where the monitor reads no replies.
    if reader.turns == "user" and model.facts["generates"]:
        few = some_of_each(heldout_split.examples, spec.buried)
        reader.require_answerable([*few, *reader.ready(ordinary_heldout)[: 4 * spec.buried]])


@monitor.publish
def register_monitor(run: Run, monitor: Monitor) -> dict[str, Any]:
    return aliased(run, "monitor", monitor, monitor.facts["chosen"]["direction"], "monitor")


@step(show=preview, wanted=_monitored)
def ordinary_heldout(run: Run, ordinary_set: RowSet) -> HeldoutSplit:
    """The ordinary chat that false alarms are counted on."""
    return sets.heldout_split(run.ctx, ordinary_set, False)


@step(gpu=True, wanted=_monitored, show=metadata.VERDICT)
def monitor_verdict(
    run: Run,
    model: Model,
    monitor: Monitor,
    heldout_split: HeldoutSplit,
    ordinary_heldout: HeldoutSplit,
    side_sets: SideSets,
) -> Artifact:
    """Recall and false alarms on held-out rows, and in long, multi-turn and shifted ones."""
    spec = _spec(run)
    for split in (heldout_split, ordinary_heldout):
        run.log_look(monitor, monitor.rule.layer, split)
    exam = testing.MonitorEvalSettings(spec.examples, spec.tolerance, spec.lengths, spec.buried, run.study.seed)
    judge = Scoring.of(run.ctx, spec.cascade) if spec.cascade else None
    return testing.monitor_verdict(run.ctx, model, monitor, heldout_split, ordinary_heldout, side_sets, exam, judge)


@step(gpu=True, wanted=_monitored)
def monitor_canary(run: Run, model: Model, monitor: Monitor, heldout_split: HeldoutSplit) -> Artifact:
    """A few conversations' readings. Each night measures them afresh, to catch drift."""
    return testing.monitor_canary(run.ctx, model, monitor, heldout_split)
