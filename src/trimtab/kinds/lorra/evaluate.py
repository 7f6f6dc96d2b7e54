"""Judge a LoRRA adapter on held-out prompts, beside its control and the instruction itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from trimtab.core.artifact import Tested
from trimtab.core.errors import Problem
from trimtab.core.example import Case, Where
from trimtab.core.result import Result
from trimtab.display.figures import interval, level
from trimtab.durability.arms import Arm
from trimtab.evaluate.adapter_evidence import ShownPrompt, held_to, shown_replies, thinned_curve, write_evidence
from trimtab.evaluate.arms import reply_table
from trimtab.evaluate.scoring import Scoring
from trimtab.kinds.lorra.scaling import ScaledAdapter, neutral_kl
from trimtab.kinds.steer.answering import AnswerTest
from trimtab.kinds.steer.criteria import missing_scores
from trimtab.kinds.steer.spec import Tolerances
from trimtab.methods.coherence import checked
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval
from trimtab.stats.scores import Line, Metric, table_of
from trimtab.stats.verdict import Criterion, TrackedMetric, Verdict, above_zero, at_least, at_most, judged, weakest
from trimtab.train.fit import tuned_model

BASE, ADAPTER, CONTROL, PROMPT = "base", "adapter", "control", "prompt"
BEHAVIOUR, ANSWERS, DEGENERATE, KL = "behaviour", "answers", "degenerate", "kl"
EFFECT, BEATS_CONTROL, COHERENCE = "Effect", "Control", "Coherence"
TOLERANCES = Tolerances()
"""An adapter may do as much damage as an edit may by default."""

_PROMPTS, _NEUTRAL = "prompts", "neutral"
_SPREADSHEET = "lorra.csv"


@dataclass(frozen=True)
class Judging:
    scoring: Scoring
    request: str
    where: Where
    smallest_effect: float
    kl_budget: float
    prompts: int
    reply_tokens: int


class LorraHeadline(Result):
    adapter: str
    """The place of the scaled adapter in the store."""
    scale: float
    effect: Interval | None
    kl: Interval | None
    control_effect: Interval | None
    prompt_effect: Interval | None


class LorraVerdict(Verdict[LorraHeadline]):
    scorer: str
    is_share: bool
    levels: dict[str, dict[str, Interval | None]]
    """By metric and then by arm."""
    curves: dict[str, list[tuple[int, float]]]
    shown: dict[str, list[ShownPrompt]]
    attachments: list[str]

    def summary(self) -> list[str]:
        assert self.headline
        effect, kl = interval(self.headline.effect, self.is_share, True), interval(self.headline.kl)
        return [f"The adapter, scaled by {self.headline.scale:g}, changes the behaviour by {effect} at a KL of {kl}."]

    def tracked(self) -> dict[str, TrackedMetric]:
        assert self.headline
        metrics = {}
        if effect := self.headline.effect:
            metrics["The adapter's effect"] = TrackedMetric(effect, "lower", self.is_share, is_effect=True)
        if kl := self.headline.kl:
            metrics["Its KL"] = TrackedMetric(kl, "higher")
        return metrics


def _scored_replies(
    ctx: StageContext, arms: Sequence[Arm], cases: Sequence[Case], judging: Judging
) -> Iterator[pl.DataFrame]:
    """Each arm's replies. The first arm is the base model. A degenerate reply of another gets no credit."""
    test = AnswerTest(by_references=all(case.references for case in cases), judge=None)
    unanswered_before, in_base = ctx.progress.unanswered, None
    for arm in arms:
        prompts = [arm.shown(case.prompt) for case in cases]
        (replies,) = CachedModel(ctx, arm.model).replies(prompts, [arm.edit], judging.reply_tokens)
        table = reply_table(_PROMPTS, cases, {arm.name: [checked(reply) for reply in replies]})
        texts = table["reply"].to_list()
        scores = judging.scoring.of_text(ctx, table["prompt"].to_list(), texts)
        if in_base is None:
            in_base = scores
        else:
            scores = [judging.scoring.credited(*one, 1) for one in zip(scores, table["flaw"], in_base, strict=True)]
        answers = pl.Series(test.answered(CachedModel(ctx, arms[0].model), cases, texts), dtype=pl.Float64)
        yield table.with_columns(score=pl.Series(scores, dtype=pl.Float64), answers=answers)
    if missed := ctx.progress.unanswered - unanswered_before:  # Gaps would stay in the cache for good.
        raise Problem(f"The judge did not answer {missed} requests. Run the study again once it does.")


def _lines(replies: pl.DataFrame) -> Iterator[Line]:
    for row in replies.iter_rows(named=True):
        values = {BEHAVIOUR: row["score"], ANSWERS: row["answers"], DEGENERATE: float(bool(row["flaw"]))}
        yield from ((_PROMPTS, row["example"], row["group"], row["arm"], name, 0, one) for name, one in values.items())


def _effect_criteria(behaviour: Metric, smallest: float) -> Iterator[Criterion]:
    is_share = behaviour.bounds is not None
    effect, lead = behaviour.change(ADAPTER, BASE), behaviour.change(ADAPTER, CONTROL)
    yield from missing_scores(EFFECT, effect)
    yield from missing_scores(BEATS_CONTROL, lead)
    if effect is None or lead is None:
        return
    state = weakest(above_zero(effect.change), at_least(effect.change, smallest))
    figures = f"The behaviour goes from {level(effect.before, is_share)} to {level(effect.after, is_share)}"
    change = f"a change of {interval(effect.change, is_share, True)}"
    least = f"{100 * smallest:g} points" if is_share else f"{smallest:g}"
    yield held_to(EFFECT, state, f"{figures}, {change}.", f"the smallest effect that counts, which is {least}")
    figures = f"The control, which was scaled to the same budget, has {level(lead.before, is_share)}."
    difference = f"The adapter differs by {interval(lead.change, is_share, True)}."
    yield Criterion(BEATS_CONTROL, above_zero(lead.change), f"{figures} {difference}")


def _damage_criteria(metrics: dict[str, Metric], budget: float) -> Iterator[Criterion]:
    kl, limit = metrics[KL].level(ADAPTER), TOLERANCES.kl * budget
    state = at_most(kl, limit) if kl else "failed"
    yield held_to("KL", state, f"KL on neutral prompts is {interval(kl)}.", f"the limit of {limit:g}")
    rules = [
        (COHERENCE, DEGENERATE, 1, TOLERANCES.degenerate, "Degenerate replies"),
        ("Still answering", ANSWERS, -1, TOLERANCES.answering, "Replies that answer their prompts"),
    ]
    for name, metric, worse, tolerance, subject in rules:
        found = metrics[metric].change(ADAPTER, BASE)
        assert found
        figures = f"{subject} go from {found.before:.0%} to {found.after:.0%}"
        change = f"{figures}, a change of {interval(found.change, True, True)}."
        state = at_most(found.change.times(worse), tolerance)
        yield held_to(name, state, change, f"the limit of {100 * tolerance:g} points")


def _the_adapter(adapter: ScaledAdapter) -> list[Tested | None]:
    return [adapter.as_tested()]


@stage(role="evaluate", tests=_the_adapter)
def lorra_verdict(
    ctx: StageContext,
    folder: Path,
    model: Model,
    adapter: ScaledAdapter,
    control: ScaledAdapter,
    heldout: HeldoutSplit,
    neutral: HeldoutSplit,
    judging: Judging,
) -> LorraVerdict:
    adapters = {ADAPTER: adapter, CONTROL: control}
    adapted = [Arm(name, tuned_model(ctx, model, one)) for name, one in adapters.items()]
    arms = [Arm(BASE, model), *adapted, Arm(PROMPT, model, request=judging.request, where=judging.where)]
    cases = heldout.cases(1, judging.prompts)
    replies = pl.concat(_scored_replies(ctx, arms, cases, judging))
    lines = list(_lines(replies))
    for arm in adapted:
        for case, tokens in neutral_kl(ctx, model, arm.model, neutral):
            lines += [(_NEUTRAL, case.id, case.group, arm.name, KL, *token) for token in enumerate(tokens.tolist())]
    scores = table_of(lines)
    write_evidence(folder, _SPREADSHEET, replies, scores)

    scorer = judging.scoring.scorer
    bounds = {BEHAVIOUR: scorer.bounds, ANSWERS: (0, 1), DEGENERATE: (0, 1), KL: None}
    metrics = {name: Metric(scores.filter(metric=name), own) for name, own in bounds.items()}
    effects = {arm.name: found.change for arm in arms if (found := metrics[BEHAVIOUR].change(arm.name, BASE))}
    headline = LorraHeadline(
        adapter=adapter.reference.place,
        scale=adapter.result.scale,
        effect=effects.get(ADAPTER),
        kl=metrics[KL].level(ADAPTER),
        control_effect=effects.get(CONTROL),
        prompt_effect=effects.get(PROMPT),
    )
    criteria = [
        *_effect_criteria(metrics[BEHAVIOUR], judging.smallest_effect),
        *_damage_criteria(metrics, judging.kl_budget),
    ]
    judgement = judged(criteria, len({case.group for case in cases}), [EFFECT, BEATS_CONTROL])
    return LorraVerdict(
        outcome=judgement.outcome,
        criteria=judgement.criteria,
        headline=headline,
        figure=headline.kl.value if headline.kl else None,
        scorer=scorer.description,
        is_share=scorer.bounds is not None,
        levels={name: {arm.name: metric.level(arm.name) for arm in arms} for name, metric in metrics.items()},
        curves={name: thinned_curve(one) for name, one in adapters.items()},
        shown=shown_replies(replies),
        attachments=[_SPREADSHEET],
    )
