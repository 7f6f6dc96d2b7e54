"""The long table of scores, and the paired comparisons that are read from it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from trimtab.stats.intervals import Bounds, Interval, mean_interval

SCHEMA = {
    "set": pl.String,
    "example": pl.String,
    "group": pl.String,
    "arm": pl.String,
    "metric": pl.String,
    "position": pl.Int32,  # The reply token that a per-token metric is for; otherwise 0.
    "value": pl.Float64,  # Null where a judge's answer could not be parsed, or the model's output was not finite.
}
SCORES_FILE = "scores.parquet"
ORIGINAL_ARM, EDIT_ARM = "original", "edit"
_PAIRED_BY = ["example", "group", "position"]

Line = tuple[str, str, str, str, str, int, float | None]
"""One row of the table, in the order of SCHEMA."""


def table_of(lines: Iterable[Line]) -> pl.DataFrame:
    """The table of these lines. A value that is not finite becomes null."""
    frame = pl.DataFrame(list(lines), schema=SCHEMA, orient="row")
    return frame.with_columns(value=pl.when(pl.col("value").is_finite()).then("value"))


@dataclass(frozen=True)
class Change:
    """An arm against the original model, on the examples where both have a score."""

    before: float
    after: float
    change: Interval
    examples: int
    groups: int
    unscored: int
    """The number of values that were left out because either arm lacked a score."""


@dataclass(frozen=True)
class Metric:
    """One metric on one set, in every arm."""

    frame: pl.DataFrame
    bounds: Bounds | None = None

    @classmethod
    def of(cls, scores: pl.DataFrame, dataset: str, metric: str, bounds: Bounds | None = None) -> "Metric":
        return cls(scores.filter(pl.col("set") == dataset, pl.col("metric") == metric), bounds)

    def where(self, condition: pl.Expr) -> "Metric":
        return Metric(self.frame.filter(condition), self.bounds)

    @property
    def arms(self) -> Sequence[str]:
        return self.frame["arm"].unique(maintain_order=True).to_list()

    def level(self, arm: str) -> Interval | None:
        """An arm's mean, or None unless every one of its values was measured."""
        own = self.frame.filter(pl.col("arm") == arm)
        if own.is_empty() or own["value"].has_nulls():
            return None
        return mean_interval(own["value"].to_numpy(), own["group"].to_list(), self.bounds)

    def mean(self, arm: str) -> float | None:
        """An arm's mean over the values that were measured."""
        return self.frame.filter(arm=arm).select(pl.col("value").mean()).item()

    def _values_of(self, arm: str, column: str) -> pl.DataFrame:
        return self.frame.filter(pl.col("arm") == arm).select(*_PAIRED_BY, pl.col("value").alias(column))

    def paired(self, arm: str = EDIT_ARM, against: str = ORIGINAL_ARM) -> pl.DataFrame:
        """Two arms side by side. The columns are example, group, position, before, after and difference."""
        before = self._values_of(against, "before")
        after = self._values_of(arm, "after")
        joined = before.join(after, on=_PAIRED_BY, maintain_order="left")
        return joined.with_columns(difference=pl.col("after") - pl.col("before"))

    def change(self, arm: str = EDIT_ARM, against: str = ORIGINAL_ARM) -> Change | None:
        """The paired change from one arm to another, or None if no example has a score in both."""
        everything = self.paired(arm, against)
        pairs = everything.drop_nulls()
        if pairs.is_empty():
            return None
        largest_change = self.bounds[1] - self.bounds[0] if self.bounds else None
        change_bounds = (-largest_change, largest_change) if largest_change else None
        return Change(
            before=float(np.mean(pairs["before"].to_numpy())),
            after=float(np.mean(pairs["after"].to_numpy())),
            change=mean_interval(pairs["difference"].to_numpy(), pairs["group"].to_list(), change_bounds),
            examples=pairs["example"].n_unique(),
            groups=pairs["group"].n_unique(),
            unscored=everything.height - pairs.height,
        )
