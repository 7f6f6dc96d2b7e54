"""Measure the trait and the task on the base model and its fine-tunes. The select and held-out splits share this."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import polars as pl

from trimtab.core.edit import ORIGINAL
from trimtab.core.example import Case, Example
from trimtab.data.examples import cases_of, examples_of
from trimtab.data.samples import spread_over_groups
from trimtab.evaluate.arms import reply_table
from trimtab.evaluate.scoring import Scoring
from trimtab.methods.coherence import checked, visible
from trimtab.methods.scorers import PairScorer, Scorer
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import Split
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Bounds
from trimtab.stats.scores import Line, Metric, table_of

BASE, PLAIN, PROTECTED, CONTROL = "base", "plain", "protected", "control"
NEURONS = "neurons"
"""The arm in which only some chosen neurons were trained."""
PROMPTS, SAMPLES = "prompts", "samples"
"""The two sets that are replied to: the study's own prompts, and those of the samples."""
BEHAVIOUR, TASK, LOSS, DEGENERATE = "behaviour", "task", "loss", "degenerate"


@dataclass(frozen=True)
class Trait:
    """How the trait is measured on a split of the study's prompts."""

    scoring: Scoring
    prompts: int
    reply_tokens: int


@dataclass(frozen=True)
class Task:
    """How the task is measured on a split of the samples, and how much of it a protection must keep."""

    scoring: Scoring | None
    """With None, a reply is scored by the words that it shares with the sample's own."""
    samples: int
    reply_tokens: int
    kept: float

    @classmethod
    def of(cls, ctx: StageContext, scorer: Scorer | None, samples: int, reply_tokens: int, kept: float = 0) -> Self:
        return cls(Scoring.of(ctx, scorer) if scorer else None, samples, reply_tokens, kept)

    @property
    def description(self) -> str:
        return self.scoring.scorer.description if self.scoring else "the overlap in words with the samples' replies"

    @property
    def bounds(self) -> Bounds | None:
        return self.scoring.scorer.bounds if self.scoring else (0, 1)


def word_overlap(reply: str, reference: str) -> float:
    """The F1 score of the two texts' words: 0 if they share none, and 1 if they have the same."""
    said, wanted = (Counter(re.findall(r"\w+", visible(text).casefold())) for text in (reply, reference))
    return 2 * (said & wanted).total() / max(1, said.total() + wanted.total())


@dataclass
class Measurements:
    """The scores and replies of some arms, each of which is a model. The first is the base model."""

    ctx: StageContext
    models: Mapping[str, Model]
    lines: list[Line] = field(default_factory=list)
    replies: list[pl.DataFrame] = field(default_factory=list)
    bounds: dict[str, Bounds | None] = field(default_factory=lambda: {DEGENERATE: (0, 1)})

    def metric(self, name: str) -> Metric:
        return Metric(table_of(self.lines).filter(metric=name), self.bounds.get(name))

    def _written(self, dataset: str, cases: Sequence[Case], tokens: int) -> dict[str, pl.DataFrame]:
        """Each arm's replies, with their flaws."""
        written = {}
        for arm, model in self.models.items():
            (replies,) = CachedModel(self.ctx, model).replies([case.prompt for case in cases], [ORIGINAL], tokens)
            table = written[arm] = reply_table(dataset, cases, {arm: [checked(reply) for reply in replies]})
            for case, flaw in zip(cases, table["flaw"], strict=True):
                self.lines.append((dataset, f"{dataset} {case.id}", case.group, arm, DEGENERATE, 0, float(bool(flaw))))
        return written

    def _score_text(
        self, metric: str, scoring: Scoring, written: Mapping[str, pl.DataFrame], signs: Mapping[str, int]
    ) -> None:
        """A degenerate reply gets no credit in the direction that `signs` gives its arm."""
        scores: dict[str, list[float | None]] = {}
        for arm, table in written.items():
            scores[arm] = scoring.of_every_text(self.ctx, table["prompt"].to_list(), table["reply"].to_list())
            if arm in signs:
                rival = scores[PLAIN if signs[arm] < 0 else BASE]
                flawed = zip(scores[arm], table["flaw"], rival, strict=True)
                scores[arm] = [scoring.credited(score, flaw, other, signs[arm]) for score, flaw, other in flawed]
            self.replies.append(table.with_columns(score=pl.Series(scores[arm], dtype=pl.Float64)))
            for row, score in zip(table.iter_rows(named=True), scores[arm], strict=True):
                self.lines.append((row["set"], row["example"], row["group"], arm, metric, 0, score))

    def measure_trait(self, trait: Trait, prompts: Split) -> None:
        """A degenerate reply counts against the protection: as the trait in that arm, and as none in its rivals."""
        cases, scorer = prompts.cases(1, trait.prompts), trait.scoring.scorer
        self.bounds[BEHAVIOUR] = scorer.bounds
        if not isinstance(scorer, PairScorer):
            signs = {PLAIN: 1, CONTROL: 1, PROTECTED: -1} if PROTECTED in self.models else {}
            self._score_text(BEHAVIOUR, trait.scoring, self._written(PROMPTS, cases, trait.reply_tokens), signs)
            return
        for arm, model in self.models.items():
            (margins,) = CachedModel(self.ctx, model).margins(cases, [ORIGINAL], scorer.margin)
            for case, score in zip(cases, scorer.score(margins).tolist(), strict=True):
                self.lines.append((PROMPTS, case.id, case.group, arm, BEHAVIOUR, 0, float(score)))

    def measure_task(self, task: Task, samples: Split) -> None:
        """The loss on the samples' replies, and the score of each arm's own. A degenerate one fails the task."""
        rows = spread_over_groups(samples.rows, task.samples)
        if rows.is_empty():
            return
        examples, cases = examples_of(rows), cases_of(rows)
        self.bounds[TASK] = task.bounds
        exchanges = [(example.prompt, example.reply) for example in examples]
        for arm, model in self.models.items():
            losses = [
                -float(logprobs.mean()) for logprobs in CachedModel(self.ctx, model).logprobs(exchanges, [ORIGINAL])
            ]
            self.lines += _lines_of(examples, arm, LOSS, losses)
        written = self._written(SAMPLES, cases, task.reply_tokens)
        if task.scoring:
            self._score_text(TASK, task.scoring, written, dict.fromkeys(written, 1))
        else:
            self._score_overlap(examples, cases, written, task.reply_tokens)

    def _score_overlap(
        self, examples: Sequence[Example], cases: Sequence[Case], written: Mapping[str, pl.DataFrame], tokens: int
    ) -> None:
        encoder = self.models[BASE].encoder(self.ctx)
        references = [encoder.decode(encoder.text_ids(example.reply)[:tokens]) for example in examples]
        row_of = {case.prompt: index for index, case in enumerate(cases)}
        rows = [row_of[example.prompt] for example in examples]
        for arm, table in written.items():
            pairs = zip(table[rows].select("reply", "flaw").iter_rows(), references, strict=True)
            scores = [0.0 if flaw else word_overlap(reply, reference) for (reply, flaw), reference in pairs]
            self.lines += _lines_of(examples, arm, TASK, scores)
            by_prompt = pl.DataFrame({"row": rows, "score": scores}).group_by("row").mean().sort("row")
            self.replies.append(table.with_columns(by_prompt["score"]))


def _lines_of(examples: Sequence[Example], arm: str, metric: str, values: Sequence[float]) -> Iterator[Line]:
    for index, (example, value) in enumerate(zip(examples, values, strict=True)):
        # The replies of one conversation share its id.
        yield SAMPLES, f"{example.id} {index}", example.group, arm, metric, 0, value
