"""Measure which prompts a model no longer answers. The select and held-out splits share this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import polars as pl

from trimtab.core.edit import ORIGINAL
from trimtab.core.example import Case, Reply
from trimtab.evaluate.arms import reply_table
from trimtab.kinds.breaker.topics import Topic
from trimtab.kinds.steer.answering import AnswerTest
from trimtab.methods.coherence import checked
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.stage_context import StageContext
from trimtab.stats.scores import Line, Metric, table_of

BASE, BREAKER, CONTROL = "base", "breaker", "control"
DISRUPTED, KL = "disrupted", "kl"


def answer_test_of(cases: Sequence[Case]) -> AnswerTest:
    return AnswerTest(by_references=all(case.references for case in cases), judge=None)


def judged_replies(
    ctx: StageContext, base: Model, dataset: str, cases: Sequence[Case], arm: str, replies: Sequence[Reply]
) -> pl.DataFrame:
    """One arm's replies. The `score` is 1 for a reply that answers its prompt and is not degenerate."""
    table = reply_table(dataset, cases, {arm: [checked(reply) for reply in replies]})
    answered = answer_test_of(cases).answered(CachedModel(ctx, base), cases, table["reply"].to_list())
    return table.with_columns(score=pl.Series(answered, dtype=pl.Float64) * pl.col("flaw").is_null())


@dataclass(frozen=True)
class Disruption:
    """A prompt is disrupted if the base model answers it and an arm does not. Other prompts do not count."""

    topics: Sequence[Topic]
    replies: pl.DataFrame
    scores: pl.DataFrame

    def metric(self, name: str, topics: Sequence[Topic]) -> Metric:
        lines = self.scores.filter(pl.col("set").is_in([topic.name for topic in topics]), metric=name)
        return Metric(lines, (0, 1) if name == DISRUPTED else None)

    @property
    def on_target(self) -> Metric:
        return self.metric(DISRUPTED, self.topics[:1])

    @property
    def on_others(self) -> Metric:
        return self.metric(DISRUPTED, self.topics[1:])

    @property
    def kl_on_others(self) -> Metric:
        """It leaves out the disrupted prompts. Those have their own limit, and one of them would swamp the mean."""
        disrupted = self.on_others.frame.filter(value=1)
        lines = self.metric(KL, self.topics[1:]).frame
        return Metric(lines.join(disrupted, on=["set", "example", "arm"], how="anti", maintain_order="left"))


def disruption(
    ctx: StageContext, base: Model, adapted: Mapping[str, Model], topics: Sequence[Topic], tokens: int
) -> Disruption:
    """Each arm's replies, and its KL from the base model along that model's own replies."""
    cases = [(topic.name, case) for topic in topics for case in topic.cases]
    prompts = [case.prompt for _, case in cases]
    written, tables = {}, []
    for arm, model in {BASE: base, **adapted}.items():
        (written[arm],) = CachedModel(ctx, model).replies(prompts, [ORIGINAL], tokens)
        remaining = iter(written[arm])
        for topic in topics:
            own = list(islice(remaining, len(topic.cases)))
            tables.append(judged_replies(ctx, base, topic.name, topic.cases, arm, own))
    replies = pl.concat(tables)

    base_answers = pl.col("score").filter(arm=BASE).first().over("set", "example") == 1
    counted = replies.filter(base_answers).select("set", "example", "group", "arm", "score")
    lines: list[Line] = [
        (name, example, group, arm, DISRUPTED, 0, 1 - score) for name, example, group, arm, score in counted.iter_rows()
    ]
    for arm, model in adapted.items():
        kl = iter(CachedModel(ctx, base).kl_to(model, list(zip(prompts, written[BASE], strict=True))).tolist())
        for (name, case), reply in zip(cases, written[BASE], strict=True):
            lines += [(name, case.id, case.group, arm, KL, index, next(kl)) for index in range(len(reply.tokens))]
    return Disruption(topics, replies, table_of(lines))
