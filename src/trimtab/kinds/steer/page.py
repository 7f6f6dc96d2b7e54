"""What a steering study adds to its report: the content that its templates read, and a CSV file of every reply."""

from pathlib import Path

import polars as pl
from pydantic import Field

from trimtab.core.artifact import Artifact
from trimtab.core.result import Result
from trimtab.display.spreadsheet import write_csv
from trimtab.evaluate.arms import ASK
from trimtab.graph.asset import Image, Metadata
from trimtab.kinds.probe.fit import ChosenProbe, Probes
from trimtab.kinds.steer.controls import Placebos
from trimtab.kinds.steer.heldout import HeldoutOutputs, HeldoutResult
from trimtab.kinds.steer.learning import TrainedEdits, TrainingSummary
from trimtab.kinds.steer.robustness import DOSE, Stability
from trimtab.kinds.steer.scoring import Scores
from trimtab.kinds.steer.selection import Choice, ChoiceResult
from trimtab.kinds.steer.sweep import Sweep, SweepSummary
from trimtab.kinds.steer.verdict import SteerVerdict
from trimtab.stages.directions import DirectionInfo, Directions
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval
from trimtab.stats.scores import EDIT_ARM, ORIGINAL_ARM

_REPLIES_CSV = "replies.csv"


class Chart(Result):
    uri: str


@stage(role="report", cache=True)
def trade_off_chart(ctx: StageContext, folder: Path, sweep: Sweep, choice: Choice) -> Chart:
    """The chart is stored, so that a cached run can show it in Dagster without importing matplotlib."""
    from trimtab.kinds.steer import charts

    return Chart(uri=charts.trade_off(sweep.facts, choice.facts))


def trade_off_image(ctx: StageContext, sweep: Sweep, choice: Choice) -> Metadata:
    return {"trade_off": Image("Behaviour against KL", trade_off_chart(ctx, sweep, choice).result.uri)}


class NotMeasured(Result):
    """A check that the study left out, and the key that adds it."""

    what: str
    key: str


class DirectionOnPage(DirectionInfo):
    cosine: Interval | None
    """Between the direction and its refits on resampled groups."""


class SweepOnPage(SweepSummary):
    method: str
    dropped: list[str]
    placed: bool


class ReplyPair(Result):
    """The original model's reply to a prompt, beside the edited model's."""

    dataset: str = Field(alias="set")
    example: str
    group: str
    prompt: str
    reply: str
    flaw: str | None
    score: float | None
    reply_after: str
    flaw_after: str | None
    score_after: float | None


class SteeringPage(Result):
    """Each field but `attachments` becomes a key of the report's content."""

    evidence: SteerVerdict
    not_measured: list[NotMeasured]
    heldout: HeldoutResult
    direction: DirectionOnPage | None
    dropped_directions: list[str]
    head_accuracy: list[list[float]] | None
    gate: ChosenProbe | None
    sweep: SweepOnPage
    choice: ChoiceResult
    placebo_search: str | None
    training: TrainingSummary | None = None
    replies: list[ReplyPair]
    attachments: list[str]


def _side_by_side(replies: pl.DataFrame) -> list[ReplyPair]:
    shown = replies.filter(pl.col("set") != DOSE)
    before = shown.filter(pl.col("arm") == ORIGINAL_ARM).drop("arm")
    after = shown.filter(pl.col("arm") == EDIT_ARM).select("set", "example", "reply", "flaw", "score")
    joined = before.join(after, on=["set", "example"], suffix="_after", maintain_order="left")
    return [ReplyPair.model_validate(row) for row in joined.iter_rows(named=True)]


def _not_measured(evidence: SteerVerdict, has_judge: bool) -> list[NotMeasured]:
    damage = evidence.damage
    if damage is None:
        return []
    sorts_of_set = {measure.dataset.partition(".")[0] for measure in evidence.measures}
    was_asked = any(arm.role == ASK for arm in evidence.arms)
    checks: list[tuple[object, str, str]] = [
        (has_judge, "The behaviour, as a language-model judge reads it", "steer.judge"),
        (evidence.agreement, "Whether the scorer agrees with labelled replies", "evaluate.labelled_replies"),
        (was_asked, "Whether simply asking does as well", "steer.ask"),
        (damage.benchmark, "Accuracy on a benchmark", "evaluate.benchmark"),
        ("regression" in sorts_of_set, "Side effects on other behaviours, such as refusal", "evaluate.regressions"),
        ("prose" in damage.perplexity, "Perplexity on ordinary text", "evaluate.prose"),
        ("on_topic" in damage.perplexity, "Perplexity on text about the topic", "evaluate.on_topic"),
        ("transfer" in sorts_of_set, "Transfer to other sets of prompts", "evaluate.transfer"),
        ("reworded" in sorts_of_set, "Transfer to reworded prompts", "evaluate.rewordings"),
        (evidence.triples, "Whether the edit moves the behaviour or only its topic", "evaluate.triples"),
    ]
    return [NotMeasured(what=what, key=key) for was_measured, what, key in checks if not was_measured]


def _direction(choice: Choice, stability: Artifact[Stability] | None) -> DirectionOnPage | None:
    if choice.chosen is None:
        return None
    (info,) = choice.result.directions
    return DirectionOnPage(**dict(info), cosine=stability.result.cosine if stability else None)


@stage(role="report")
def steering_page(
    ctx: StageContext,
    folder: Path,
    verdict: Artifact[SteerVerdict],
    directions: Directions,
    sweep: Sweep,
    choice: Choice,
    stability: Artifact[Stability] | None,
    gate: Probes | None,
    placebos: Placebos,
    heldout: HeldoutOutputs,
    scores: Scores,
    has_judge: bool,
    trained: TrainedEdits | None = None,
) -> SteeringPage:
    trade_off_chart(ctx, sweep, choice)  # Dagster shows this chart, and calling it here lets audits cover it.
    write_csv(folder / _REPLIES_CSV, scores.replies.columns, scores.replies.iter_rows())
    return SteeringPage(
        evidence=verdict.result,
        not_measured=_not_measured(verdict.result, has_judge),
        heldout=heldout.result,
        direction=_direction(choice, stability),
        dropped_directions=directions.result.dropped,
        head_accuracy=directions.result.head_accuracy,
        gate=gate.result.chosen if gate else None,
        sweep=SweepOnPage(**{name: getattr(sweep.result, name) for name in SweepOnPage.model_fields}),
        choice=choice.result,
        placebo_search=placebos.result.search,
        training=trained.result.training if trained else None,
        replies=_side_by_side(scores.replies),
        attachments=[_REPLIES_CSV],
    )
