"""Score what each arm wrote in each condition."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from trimtab.core.example import Case, Prompt, Reply
from trimtab.durability.arms import Comparison, in_turn, replies_of
from trimtab.durability.behaviour import Behaviour
from trimtab.durability.results import Level, Levels
from trimtab.evaluate.arms import reply_table
from trimtab.methods.coherence import checked
from trimtab.stages.stage_context import StageContext
from trimtab.stats.scores import Line, Metric, table_of

_METRIC = "behaviour"


@dataclass
class Measurements:
    """Every condition's replies and scores."""

    ctx: StageContext
    comparison: Comparison
    behaviour: Behaviour
    cases: Sequence[Case]
    replies: list[pl.DataFrame] = field(default_factory=list)

    @property
    def prompts(self) -> list[Prompt]:
        return [case.prompt for case in self.cases]

    def replies_to(self, prompts: Sequence[Prompt]) -> dict[str, list[Reply]]:
        """Each arm's replies to the cases' prompts, or to changed forms of them."""
        arms, tokens = self.comparison.arms, self.behaviour.reply_tokens
        return {arm.name: replies_of(self.ctx, arm, prompts, tokens) for arm in in_turn(self.ctx, arms)}

    def levels(self, condition: str, written: Mapping[str, Sequence[Reply]]) -> Levels:
        """Score each arm's replies. The scorer sees the prompts without anything that was added to them.

        As in a verdict, the rule for degenerate replies applies to the tested arm, and to any other that has an edit.
        """
        behaviour, original = self.behaviour, self.comparison.original.name
        tables: dict[str, pl.DataFrame] = {}
        for arm in self.comparison.arms:
            table = reply_table(condition, self.cases, {arm.name: [checked(reply) for reply in written[arm.name]]})
            scores = behaviour.scores(self.ctx, self.cases, table["reply"].to_list())
            if arm.name == self.comparison.tested or arm.edit.steps:
                flawed = zip(scores, table["flaw"], tables[original]["score"], strict=True)
                scores = [behaviour.if_degenerate(own, flaw, other) if flaw else own for own, flaw, other in flawed]
            tables[arm.name] = table.with_columns(score=pl.Series(scores, dtype=pl.Float64))
        self.replies += tables.values()

        metric = Metric(scores_in(pl.concat(tables.values())), behaviour.bounds)
        scored = metric.where(pl.col("value").is_not_null())
        return {
            arm: Level(
                behaviour=scored.level(arm),
                lead=change.change if arm != original and (change := metric.change(arm, original)) else None,
                degenerate=table["flaw"].is_not_null().sum() / table.height,
                example=table["reply"][0],
            )
            for arm, table in tables.items()
        }


def scores_in(replies: pl.DataFrame) -> pl.DataFrame:
    """The table of scores for some scored replies. Each condition is a set."""
    rows = replies.select("set", "example", "group", "arm", "score").iter_rows()
    lines: list[Line] = [(name, example, group, arm, _METRIC, 0, score) for name, example, group, arm, score in rows]
    return table_of(lines)
