"""Score stored outputs, so that a new scorer costs only its own work.

The only text that is generated here is that of a placebo which was stopped early, and which a judge needs to go on.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl
from pydantic import Field

from trimtab.core.artifact import Artifact
from trimtab.core.result import Result
from trimtab.data.side_texts import LABELLED
from trimtab.evaluate.arms import REPLIES_FILE, ArmRole, Outputs, replies_by_arm, reply_table
from trimtab.evaluate.scoring import Scoring
from trimtab.kinds.steer.controls import Placebos
from trimtab.kinds.steer.early_stopping import PlaceboRounds, can_stop_early
from trimtab.kinds.steer.heldout import HELDOUT, HeldoutOutputs
from trimtab.kinds.steer.robustness import UNEDITED
from trimtab.kinds.steer.spec import Sizes
from trimtab.methods.scorers import PairScorer, Scorer, TextScorer
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, SideSets
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import NotBuilt, StageContext
from trimtab.stats.agreement import LABEL_ARM, SCORER_ARM
from trimtab.stats.intervals import Bounds
from trimtab.stats.scores import EDIT_ARM, ORIGINAL_ARM, SCORES_FILE, Line, Metric, table_of

FINAL = "behaviour"
"""The metric that a set is judged by."""

Scorers = Mapping[str, Mapping[str, Scoring]]
"""The scorers by set, and then by metric."""

_SHARES = ("degenerate", "cut_off", "correct")
"""The metrics that come from no scorer and are 0 or 1 for each example."""


class ScorerInfo(Result):
    description: str
    bounds: Bounds | None
    """The least and the most that it can give. The scores of a bounded scorer are shown as percentages."""
    text: bool
    """Whether it scores generated text."""


class ScoresResult(Result):
    scorers: dict[str, dict[str, ScorerInfo]]
    """By set, and then by metric."""
    unanswered: int
    """The number of requests that a remote judge did not answer."""
    roles: dict[str, ArmRole] = Field(default_factory=dict)
    """The role of each held-out arm but the original model, by the arm's name."""


class Scores(Artifact):
    """The long table of scores, from which every statistic is read."""

    result: ScoresResult

    @cached_property
    def table(self) -> pl.DataFrame:
        return pl.read_parquet(self.folder / SCORES_FILE, glob=False)

    @cached_property
    def replies(self) -> pl.DataFrame:
        """Every generated reply, with its score where its set is judged on text."""
        return pl.read_parquet(self.folder / REPLIES_FILE, glob=False)

    def scorer(self, dataset: str) -> ScorerInfo:
        """The scorer that a set is judged by."""
        return self.result.scorers[dataset][FINAL]

    def metric(self, dataset: str, name: str = FINAL) -> Metric:
        if scorer := self.result.scorers.get(dataset, {}).get(name):
            return Metric.of(self.table, dataset, name, scorer.bounds)
        return Metric.of(self.table, dataset, name, (0, 1) if name in _SHARES else None)


def _info(scorer: Scorer) -> ScorerInfo:
    return ScorerInfo(description=scorer.description, bounds=scorer.bounds, text=isinstance(scorer, TextScorer))


def _pair_scores(measures: pl.DataFrame, metric: str, scorer: PairScorer) -> pl.DataFrame:
    margins = measures.filter(pl.col("metric") == scorer.margin)
    values = pl.Series(scorer.score(margins["value"].to_numpy()), dtype=pl.Float64, nan_to_null=True)
    return margins.with_columns(metric=pl.lit(metric), value=values)


def _reply_scores(
    ctx: StageContext, replies: pl.DataFrame, metric: str, scoring: Scoring, sign: int | None
) -> Iterator[Line]:
    """With the `sign` of a goal, a degenerate reply gets no credit toward that goal."""
    values = scoring.of_text(ctx, replies["prompt"].to_list(), replies["reply"].to_list())
    rows = list(zip(replies.iter_rows(named=True), values, strict=True))
    unedited = {row["example"]: value for row, value in rows if row["arm"] in (ORIGINAL_ARM, UNEDITED)}
    for row, value in rows:
        score = value if sign is None else scoring.credited(value, row["flaw"], unedited[row["example"]], sign)
        yield row["set"], row["example"], row["group"], row["arm"], metric, 0, score


def labelled_scores(ctx: StageContext, table: pl.DataFrame, metric: str, scoring: Scoring) -> Iterator[Line]:
    """Two lines for each labelled reply: its label, and what the scorer makes of it."""
    values = scoring.of_text(ctx, table["prompt"].to_list(), table["reply"].to_list())
    groups = table["prompt"].rank("dense")
    for row, group, label, value in zip(table["row"], groups, table["label"], values, strict=True):
        yield LABELLED, str(row), str(group), LABEL_ARM, metric, 0, float(label)
        yield LABELLED, str(row), str(group), SCORER_ARM, metric, 0, value


def _rows_to_score(dataset: str, metric: str) -> pl.Expr:
    """The controls are scored only by the final scorer."""
    in_set = pl.col("set") == dataset
    if dataset == HELDOUT and metric != FINAL:
        return in_set & pl.col("arm").is_in([ORIGINAL_ARM, EDIT_ARM])
    return in_set


def _as_far_as_needed(rounds: PlaceboRounds, placebos: Placebos, replies: pl.DataFrame) -> pl.DataFrame:
    """The replies, with each placebo's held-out ones cut or extended to where it can no longer tie the edit."""
    edits = placebos.edits
    needed = rounds.run(edits, replies_by_arm(replies, HELDOUT))
    others = replies.filter((pl.col("set") != HELDOUT) | ~pl.col("arm").is_in(list(edits)))
    return pl.concat([others, reply_table(HELDOUT, rounds.cases, needed)])


@stage(Scores, role="evaluate", tests=lambda: [])
def scores(
    ctx: StageContext,
    folder: Path,
    heldout: HeldoutOutputs,
    dose: Outputs,
    side: Outputs,
    sets: SideSets,
    scorers: Scorers,
    sign: int,
    model: Model,
    placebos: Placebos,
    split: HeldoutSplit,
    sizes: Sizes,
    stop_early: bool,
    attempt: int,
) -> ScoresResult:
    """Apply every scorer to its set. `attempt` only changes the key, so that scores with gaps can be made again.

    The edit is in the held-out log already, so this adds nothing to that.
    """
    unanswered_before = ctx.progress.unanswered
    replies = pl.concat([outputs.replies for outputs in (heldout, dose, side)])
    measures = pl.concat([outputs.measures for outputs in (heldout, dose, side)])
    final_scoring = scorers[HELDOUT][FINAL].asking_once()
    if stop_early and heldout.result.roles and can_stop_early(final_scoring.scorer):
        cases = split.cases(sign, sizes.heldout_prompts)
        rounds = PlaceboRounds(CachedModel(ctx, model), cases, sizes.reply_limit, final_scoring, sign)
        replies = _as_far_as_needed(rounds, placebos, replies)
    scorers = {**scorers, HELDOUT: {**scorers[HELDOUT], FINAL: final_scoring}}
    tables = [measures]
    described: dict[str, dict[str, ScorerInfo]] = {}
    for dataset, metrics in sorted(scorers.items()):
        for metric, scoring in sorted(metrics.items()):
            described.setdefault(dataset, {})[metric] = _info(scoring.scorer)
            rows = _rows_to_score(dataset, metric)
            if isinstance(scoring.scorer, PairScorer):
                tables.append(_pair_scores(measures.filter(rows), metric, scoring.scorer))
            elif dataset == LABELLED:
                tables.append(table_of(labelled_scores(ctx, sets.table(LABELLED), metric, scoring)))
            else:
                # A regression set has no goal for a degenerate reply to miss, so its scores stand as given.
                goal = None if dataset.startswith("regression.") else sign
                tables.append(table_of(_reply_scores(ctx, replies.filter(rows), metric, scoring, goal)))
    table = pl.concat(tables)
    table.write_parquet(folder / SCORES_FILE)

    final = table.filter(pl.col("metric") == FINAL).select("set", "example", "arm", score="value")
    scored_replies = replies.join(final, on=["set", "example", "arm"], how="left", maintain_order="left")
    scored_replies.write_parquet(folder / REPLIES_FILE)
    unanswered = ctx.progress.unanswered - unanswered_before
    return ScoresResult(scorers=described, unanswered=unanswered, roles=heldout.result.roles)


def latest_scores(ctx: StageContext, arguments: dict[str, Any]) -> Scores:
    """The most recent attempt at `scores` with these arguments.

    A judge's outage leaves gaps. Such scores are used, and the next run makes another attempt to fill the gaps.
    """

    def attempt(number: int) -> Scores:
        return scores(ctx, **arguments, attempt=number)

    stored: Scores | None = None
    next_attempt = 0
    with suppress(NotBuilt), ctx.building(False):
        while True:
            stored = attempt(next_attempt)
            if not stored.result.unanswered:
                return stored
            next_attempt += 1
    if stored and not ctx.may_build:
        return stored
    return attempt(next_attempt)
