"""Score stored outputs. No text is generated here, so a new scorer costs only its own work."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import polars as pl

from trimtab.core.artifact import Artifact
from trimtab.core.files import Record
from trimtab.evaluate.arms import Outputs
from trimtab.evaluate.scoring import Scoring
from trimtab.kinds.steer.heldout import HELDOUT
from trimtab.kinds.steer.side_outputs import LABELLED
from trimtab.methods.coherence import credited
from trimtab.methods.scorers import PairScorer, TextScorer
from trimtab.stages.sets import SideSets
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import NotBuilt, StageContext
from trimtab.stats.agreement import LABEL_ARM, SCORER_ARM
from trimtab.stats.scores import EDIT_ARM, ORIGINAL_ARM, SCORES_FILE, Line, Metric, table_of

FINAL = "behaviour"
"""The metric that a set is judged by."""

Scorers = Mapping[str, Mapping[str, Scoring]]
"""By set, and then by metric."""


class Scores(Artifact):
    @cached_property
    def table(self) -> pl.DataFrame:
        return pl.read_parquet(self.folder / SCORES_FILE, glob=False)

    @cached_property
    def replies(self) -> pl.DataFrame:
        """Every generated reply, with its score where its set is judged on text."""
        return pl.read_parquet(self.folder / "replies.parquet", glob=False)

    def scorer(self, dataset: str, metric: str = FINAL) -> Record:
        return self.facts["scorers"][dataset][metric]

    def metric(self, dataset: str, name: str = FINAL) -> Metric:
        if name in self.facts["scorers"].get(dataset, {}):
            bounds = self.scorer(dataset, name)["bounds"]
            return Metric.of(self.table, dataset, name, bounds and tuple(bounds))
        return Metric.of(self.table, dataset, name, (0, 1) if name in ("degenerate", "correct") else None)


def _of_replies(
    ctx: StageContext, replies: pl.DataFrame, metric: str, scoring: Scoring, sign: int | None
) -> Iterator[Line]:
    values = scoring.of_text(ctx, replies["prompt"].to_list(), replies["reply"].to_list())
    for row, value in zip(replies.iter_rows(named=True), values, strict=True):
        score = value if sign is None else credited(value, row["flaw"], sign)
        yield row["set"], row["example"], row["group"], row["arm"], metric, 0, score


def labelled_scores(ctx: StageContext, table: pl.DataFrame, metric: str, scoring: Scoring) -> Iterator[Line]:
    values = scoring.of_text(ctx, table["prompt"].to_list(), table["reply"].to_list())
    groups = table["prompt"].rank("dense")
    for row, group, label, value in zip(table["row"], groups, table["label"], values, strict=True):
        yield LABELLED, str(row), str(group), LABEL_ARM, metric, 0, float(label)
        yield LABELLED, str(row), str(group), SCORER_ARM, metric, 0, value


# TODO(redesign) @stage(Scores, version=0)
def scores(
    ctx: StageContext,
    folder: Path,
    heldout: Outputs,
    dose: Outputs,
    side: Outputs,
    sets: SideSets,
    scorers: Scorers,
    sign: int,
    attempt: int,
) -> Record:
    unanswered = ctx.progress.unanswered
    replies = pl.concat([outputs.replies for outputs in (heldout, dose, side)])
    measures = pl.concat([outputs.measures for outputs in (heldout, dose, side)])
    tables = [measures]
    for dataset, metrics in sorted(scorers.items()):
        for metric, scoring in sorted(metrics.items()):
            own, scorer = pl.col("set") == dataset, scoring.scorer
            if dataset == HELDOUT and metric != FINAL:
                own &= pl.col("arm").is_in([ORIGINAL_ARM, EDIT_ARM])
            if isinstance(scorer, PairScorer):
                margins = measures.filter(own, pl.col("metric") == scorer.margin)
                values = pl.Series(scorer.score(margins["value"].to_numpy()), dtype=pl.Float64, nan_to_null=True)
                tables.append(margins.with_columns(metric=pl.lit(metric), value=values))
            elif dataset == LABELLED:
                tables.append(table_of(labelled_scores(ctx, sets.table(LABELLED), metric, scoring)))
            else:
                # A regression set has no goal for a degenerate reply to miss, so its scores stand as given.
                goal = None if dataset.startswith("regression.") else sign
                tables.append(table_of(_of_replies(ctx, replies.filter(own), metric, scoring, goal)))
    table = pl.concat(tables)
    table.write_parquet(folder / SCORES_FILE)
    final = table.filter(pl.col("metric") == FINAL).select("set", "example", "arm", score="value")
    replies.join(final, on=["set", "example", "arm"], how="left", maintain_order="left").write_parquet(
        folder / "replies.parquet"
    )
    described = {
        dataset: {
            metric: {
                "description": s.scorer.description,
                "bounds": s.scorer.bounds,
                "text": isinstance(s.scorer, TextScorer),
            }
            for metric, s in sorted(metrics.items())
        }
        for dataset, metrics in sorted(scorers.items())
    }
    return {"scorers": described, "unanswered": ctx.progress.unanswered - unanswered}


def latest_scores(ctx: StageContext, attempt: Callable[[int], Scores]) -> Scores:
    """Scores with gaps from a judge's outage are used, and the next run tries to fill them."""
    held, number = None, 0
    with suppress(NotBuilt), ctx.building(False):
        while (held := attempt(number)).facts["unanswered"]:
            number += 1
    return held if held and not (held.facts["unanswered"] and ctx.may_build) else attempt(number)
