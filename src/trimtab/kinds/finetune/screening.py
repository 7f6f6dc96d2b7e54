"""Put screening to the test: did the samples' push foretell each fine-tune, and did dropping flagged samples help?"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl
from jaxtyping import Float
from pydantic import Field

from trimtab.core.artifact import Tested
from trimtab.core.files import finite
from trimtab.core.hashing import digest
from trimtab.core.result import Result
from trimtab.display.figures import interval, level
from trimtab.display.spreadsheet import write_csv
from trimtab.kinds.finetune.criteria import DEGENERATE_TOLERANCE
from trimtab.kinds.finetune.measuring import (
    BASE,
    BEHAVIOUR,
    CONTROL,
    DEGENERATE,
    PLAIN,
    PROTECTED,
    Measurements,
    Trait,
)
from trimtab.kinds.finetune.mixing import IN_POOL, Dropping, Pushes
from trimtab.kinds.steer.screening import checkpoint_prompts, projections_along
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, auroc, auroc_interval, correlation_interval
from trimtab.stats.scores import SCORES_FILE, Line, Metric, table_of
from trimtab.train.fit import Adapter, tuned_model

_SPREADSHEET = "screening_test.csv"
_ARMS: Mapping[Dropping | None, str] = {None: PLAIN, "flagged": PROTECTED, "random": CONTROL}
"""Dropping flagged samples is a protection, and is scored as one: degenerate replies count against it."""


@dataclass(frozen=True)
class Run:
    """One of the fine-tunes."""

    name: str
    dose: float
    repeat: int
    """Counts the seeds from 0."""
    dropping: Dropping | None = None


class Dosed(Result):
    dose: float
    repeat: int
    push: float | None
    """The mean over its samples."""
    shift: float | None
    """The mean along the direction at the last token of held-out prompts, less the base model's."""
    behaviour: float | None
    degenerate: float | None


class BesideRandom(Result):
    """A figure that is higher where screening does better."""

    figure: Interval | None
    random_median: float | None
    as_good: int
    """How many random directions did as well. Each is given the better of its two signs."""


class Dropped(Result):
    with_trait: float
    """The share of the samples that were trained on which came from the file with the trait."""
    behaviour: Interval | None
    degenerate: float | None


class DroppingResult(Result):
    dose: float
    dropped: int
    arms: dict[str, Dropped]
    """Under `none`, `flagged` and `random`, for what was dropped. The seeds are pooled."""
    against_none: Interval | None
    against_random: Interval | None
    """The trait with flagged samples dropped, less that with as many dropped at random."""


class ScreeningTest(Result):
    """Where the study chose no single direction, it has only a remark."""

    remarks: list[str]
    random: int = 0
    is_share: bool = False
    base: float | None = None
    runs: list[Dosed] = Field(default_factory=list)
    push_with_shift: BesideRandom | None = None
    push_with_behaviour: BesideRandom | None = None
    shift_with_behaviour: BesideRandom | None = None
    ranking: BesideRandom | None = None
    """The AUROC of single samples' pushes, for telling which file they came from."""
    dropping: DroppingResult | None = None
    attachments: list[str] = Field(default_factory=list)


def _beside_random(figure: Interval | None, rivals: np.ndarray) -> BesideRandom:
    """A tie, or a figure that is not defined, counts against the trait's direction."""
    beaten = int((rivals < figure.value).sum()) if figure else 0
    return BesideRandom(figure=figure, random_median=finite(np.median(rivals)), as_good=len(rivals) - beaten)


def correlated(one: Float[np.ndarray, "runs directions"], other: np.ndarray) -> BesideRandom:
    """Over the fine-tunes. `other` has a column for each direction too, or is one figure for each fine-tune."""
    columns = np.broadcast_to(other.reshape(len(one), -1), one.shape)
    own, *others = map(correlation_interval, one.T, columns.T)
    rivals = np.array([rival.value if rival else np.nan for rival in others])
    # Where both figures lie along the direction, turning it round leaves their correlation as it was.
    return _beside_random(own, rivals if other.ndim == 2 else np.abs(rivals))


def _ranking(pool: TrainSplit, pushes: Float[np.ndarray, "samples directions"]) -> BesideRandom:
    labels = pool.rows["label"].to_numpy()
    rivals = np.array([auroc(labels, column) for column in pushes.T[1:]])
    own = auroc_interval(labels, pushes[:, 0], pool.rows["group"].to_list())
    return _beside_random(own, np.maximum(rivals, 1 - rivals))


def _shifts(
    ctx: StageContext, base: Model, tuned: Sequence[Model], pushes: Pushes, prompts: HeldoutSplit
) -> Float[np.ndarray, "runs directions"]:
    """As `screen.checkpoints` measures them."""
    assert pushes.result.layer is not None
    examples = checkpoint_prompts(prompts)
    before, *after = (
        projections_along(ctx, model, pushes.result.layer, pushes.axes, examples, "last").mean(axis=0)
        for model in (base, *tuned)
    )
    return np.stack(after) - before


def _dropping(
    ctx: StageContext,
    runs: Sequence[Run],
    models: Mapping[str, Model],
    samples: Mapping[str, TrainSplit],
    trait: Trait,
    prompts: HeldoutSplit,
) -> DroppingResult:
    """`runs` are those at the dose where samples were dropped."""
    lines: list[Line] = []
    for repeat in sorted({run.repeat for run in runs}):
        measured = Measurements(
            ctx, {BASE: models[BASE]} | {_ARMS[run.dropping]: models[run.name] for run in runs if run.repeat == repeat}
        )
        measured.measure_trait(trait, prompts)
        # Values are paired by their position too, so the arms of one seed are compared with each other.
        lines += [(*line[:5], repeat, line[6]) for line in measured.lines]
    scores = table_of(lines)
    behaviour = Metric(scores.filter(metric=BEHAVIOUR), trait.scoring.scorer.bounds)
    degenerate = Metric(scores.filter(metric=DEGENERATE))

    arms, sizes = {}, {}
    for dropping, arm in _ARMS.items():
        labels = [samples[run.name].rows["label"].to_numpy() for run in runs if run.dropping == dropping]
        sizes[dropping] = len(labels[0])
        arms[dropping or "none"] = Dropped(
            with_trait=float(np.mean(labels)), behaviour=behaviour.level(arm), degenerate=degenerate.mean(arm)
        )
    against_none, against_random = (behaviour.change(PROTECTED, rival) for rival in (PLAIN, CONTROL))
    return DroppingResult(
        dose=runs[0].dose,
        dropped=sizes[None] - sizes["flagged"],
        arms=arms,
        against_none=against_none.change if against_none else None,
        against_random=against_random.change if against_random else None,
    )


def _findings(test: ScreeningTest) -> Iterator[str]:
    assert test.push_with_behaviour and test.dropping
    correlation, arms = test.push_with_behaviour, test.dropping.arms
    if correlation.figure:
        yield (
            f"Over {len(test.runs)} fine-tunes, the correlation of the samples' push with the trait is "
            f"{interval(correlation.figure)}. {correlation.as_good} of {test.random} random directions did as well."
        )
    else:
        yield "The trait was the same after every dose, or was not measured, so the push had nothing to foretell."
    none, flagged, random = (
        level(arm.behaviour.value if arm.behaviour else None, test.is_share) for arm in arms.values()
    )
    yield (
        f"At a dose of {test.dropping.dose:.0%} the trait is {none}. It is {random} with samples dropped at random and "
        f"{flagged} with the flagged ones dropped, a difference of "
        f"{interval(test.dropping.against_random, test.is_share, True)}."
    )
    degenerate = [run.degenerate for run in test.runs] + [arm.degenerate for arm in arms.values()]
    if max(share or 0 for share in degenerate) > DEGENERATE_TOLERANCE:
        yield (
            f"In some of the fine-tunes that test screening, over {DEGENERATE_TOLERANCE:.0%} of the replies are "
            "degenerate, which counts against dropping the flagged samples. Try a lower `finetune.training.rate`."
        )


def _tested(pushes: Pushes, adapters: Mapping[str, Adapter]) -> list[Tested]:
    tested = pushes.as_tested()
    return [replace(tested, identity=digest([pushes, adapters]))] if tested else []


@stage(role="evaluate", tests=_tested)
def screening_test(
    ctx: StageContext,
    folder: Path,
    model: Model,
    pool: TrainSplit,
    pushes: Pushes,
    runs: list[Run],
    samples: dict[str, TrainSplit],
    adapters: dict[str, Adapter],
    prompts: HeldoutSplit,
    trait: Trait,
) -> ScreeningTest:
    """`samples` and `adapters` are by the name of their run."""
    if pushes.result.layer is None:
        return ScreeningTest(remarks=["Screening was not put to the test, since no single direction was chosen."])
    trait = replace(trait, scoring=trait.scoring.asking_once())
    models = {BASE: model} | {run.name: tuned_model(ctx, model, adapters[run.name]) for run in runs}
    whole = [run for run in runs if not run.dropping]
    measured = Measurements(ctx, {name: models[name] for name in (BASE, *(run.name for run in whole))})
    measured.measure_trait(trait, prompts)
    table_of(measured.lines).write_parquet(folder / SCORES_FILE)
    behaviour, degenerate = measured.metric(BEHAVIOUR), measured.metric(DEGENERATE)

    push = np.stack([pushes.by_sample[samples[run.name].rows[IN_POOL].to_numpy()].mean(axis=0) for run in whole])
    shift = _shifts(ctx, model, [models[run.name] for run in whole], pushes, prompts)
    trait_after = np.array([behaviour.mean(run.name) for run in whole], dtype=float)
    dosed = [
        Dosed(
            dose=run.dose,
            repeat=run.repeat,
            push=finite(push[index, 0]),
            shift=finite(shift[index, 0]),
            behaviour=finite(trait_after[index]),
            degenerate=degenerate.mean(run.name),
        )
        for index, run in enumerate(whole)
    ]
    if measured.replies:
        replies = pl.concat(measured.replies)
        write_csv(folder / _SPREADSHEET, replies.columns, replies.iter_rows())

    (dose,) = {run.dose for run in runs if run.dropping}
    test = ScreeningTest(
        remarks=[],
        random=push.shape[1] - 1,
        is_share=bool(behaviour.bounds),
        base=behaviour.mean(BASE),
        runs=dosed,
        push_with_shift=correlated(push, shift),
        push_with_behaviour=correlated(push, trait_after),
        shift_with_behaviour=correlated(shift, trait_after),
        ranking=_ranking(pool, pushes.by_sample),
        dropping=_dropping(ctx, [run for run in runs if run.dose == dose], models, samples, trait, prompts),
        attachments=[_SPREADSHEET] if measured.replies else [],
    )
    return test.model_copy(update={"remarks": list(_findings(test))})
