"""The verdict on an edit, with all the evidence that it rests on."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field

from trimtab.core.result import Result
from trimtab.evaluate.arms import PLACEBO
from trimtab.kinds.steer import criteria, evidence, remarks
from trimtab.kinds.steer.criteria import ANSWER_BIAS, EFFECT, EFFECT_SIZE, PLACEBOS, Rules
from trimtab.kinds.steer.damage import Damage, DoseCurve, damage_of, dose_curve
from trimtab.kinds.steer.evidence import AnswerBias, ArmEffect, Measure, ScorerAgreement, Spread, TripleChanges
from trimtab.kinds.steer.heldout import HELDOUT
from trimtab.kinds.steer.scoring import ScorerInfo, Scores
from trimtab.kinds.steer.selection import Choice
from trimtab.kinds.steer.smallest_effect import SmallestEffect, SmallestEffectResult
from trimtab.kinds.steer.still_answering import AnsweringEvidence, StillAnswering
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, placebo_p
from trimtab.stats.scores import Change
from trimtab.stats.verdict import TrackedMetric, Verdict, beats, judged, nothing_qualifies


class BeforeAndAfter(Result):
    before: float
    after: float
    change: Interval

    @classmethod
    def of(cls, found: Change | None) -> "BeforeAndAfter | None":
        return cls(before=found.before, after=found.after, change=found.change) if found else None


class SteerHeadline(Result):
    """Every figure is None where no edit was chosen."""

    layer: int | None = None
    strength: float | None = None
    baseline: float | None = None
    edited: float | None = None
    effect: Interval | None = None
    kl: Interval | None = None
    placebo_p: float | None = None
    smallest_effect: float | None = None
    answering: BeforeAndAfter | None = None
    """The share of replies that answer their prompts. It is None where the study is not held to that."""
    words: BeforeAndAfter | None = None
    cut_off: BeforeAndAfter | None = None


class SteerVerdict(Verdict[SteerHeadline]):
    """Where no edit was chosen, the only evidence is `agreement`."""

    sign: int = 1
    """1 if the goal is to raise the behaviour, and -1 if it is to lower it. The first releases did not store it."""
    scorer: ScorerInfo | None = None
    effect: Change | None = None
    placebo_p: float | None = None
    smallest_effect: SmallestEffectResult | None = None
    answering: AnsweringEvidence | None = None
    arms: list[ArmEffect] = Field(default_factory=list)
    damage: Damage | None = None
    measures: list[Measure] = Field(default_factory=list)
    per_example: list[Spread] = Field(default_factory=list)
    answer_bias: AnswerBias | None = None
    dose: DoseCurve | None = None
    triples: TripleChanges | None = None
    agreement: list[ScorerAgreement] = Field(default_factory=list)

    def summary(self) -> list[str]:
        if self.headline is None or self.headline.layer is None:
            return []
        sentences = [f"Layer {self.headline.layer}, strength {self.headline.strength:g}."]
        words, cut_off = self.headline.words, self.headline.cut_off
        if words and cut_off:
            sentences.append(
                f"Replies went from {words.before:.1f} words to {words.after:.1f}. "
                f"The limit on tokens cut off {cut_off.before:.0%} before, and {cut_off.after:.0%} after."
            )
        return sentences

    def tracked(self) -> dict[str, TrackedMetric]:
        if self.damage is None or self.scorer is None:
            return {}
        metrics = {}
        if self.effect:
            is_share = self.scorer.bounds is not None
            worse: Literal["higher", "lower"] = "lower" if self.sign > 0 else "higher"
            metrics["The effect"] = TrackedMetric(self.effect.change, worse, is_share, is_effect=True)
        metrics["The change in degenerate replies"] = TrackedMetric(self.damage.degenerate.change, "higher", True)
        if self.answering and self.answering.share:
            metrics["The change in replies that answer"] = TrackedMetric(self.answering.share.change, "lower", True)
        if self.damage.benchmark:
            metrics["The change in benchmark accuracy"] = TrackedMetric(self.damage.benchmark.change, "lower", True)
        if self.damage.kl:
            metrics["KL"] = TrackedMetric(self.damage.kl, "higher")
        for name, perplexity in self.damage.perplexity.items():
            metrics[f"The perplexity ratio on {name}"] = TrackedMetric(perplexity.ratio, "higher")
        return metrics

    def night_figures(self) -> dict[str, Interval | None]:
        return {"effect": self.effect.change if self.effect else None, "kl": self.damage.kl if self.damage else None}


def _placebo_gains(arms: Sequence[ArmEffect], sign: int) -> list[float]:
    """Each placebo's gain toward the goal, or NaN if it has no usable score."""
    effects = [arm.effect for arm in arms if arm.role == PLACEBO]
    return [sign * effect.change.value if effect else math.nan for effect in effects]


@stage(role="evaluate")
def verdict(
    ctx: StageContext,
    folder: Path,
    choice: Choice,
    scores: Scores,
    answering: StillAnswering,
    smallest: SmallestEffect,
    rules: Rules,
) -> SteerVerdict:
    sign = rules.sign
    agreement = evidence.agreements(scores)
    if choice.chosen is None:
        assert choice.result.reason
        outcome, failed = nothing_qualifies(choice.result.reason)
        return SteerVerdict(outcome=outcome, criteria=failed, headline=SteerHeadline(), sign=sign, agreement=agreement)

    scorer = scores.scorer(HELDOUT)
    is_share = scorer.bounds is not None
    effect = scores.metric(HELDOUT).change()
    arms = evidence.arm_effects(scores)
    damage = damage_of(scores)
    bias = evidence.answer_bias(scores)

    applied = criteria.missing_scores("Scores", effect)
    p_value = None
    if effect:
        placebo_gains = _placebo_gains(arms, sign)
        p_value = placebo_p(sign * effect.change.value, placebo_gains)
        applied.append(criteria.effect_criterion(effect, is_share, sign))
        applied.append(criteria.size_criterion(effect, is_share, sign, smallest.result))
        applied.append(beats(PLACEBOS, p_value, len(placebo_gains), "searched placebos"))
    applied.append(criteria.kl_criterion(damage, rules.kl_limit))
    applied.append(criteria.coherence_criterion(damage, rules.degenerate_tolerance))
    if answering.result.rule.applies:
        applied.append(criteria.answering_criterion(answering.result, scores, effect, smallest.result.size, rules))
    if bias:
        applied.append(criteria.bias_criterion(bias, sign))
    for dataset, rule in rules.regressions.items():
        applied += criteria.regression_criteria(scores, dataset, rule)
    judgement = judged(applied, damage.degenerate.groups, by_chance=(EFFECT, EFFECT_SIZE, PLACEBOS, ANSWER_BIAS))

    headline = SteerHeadline(
        layer=choice.chosen.layer,
        strength=choice.chosen.signed_strength,
        baseline=effect.before if effect else None,
        edited=effect.after if effect else None,
        effect=effect.change if effect else None,
        kl=damage.kl,
        placebo_p=p_value,
        smallest_effect=smallest.result.size,
        answering=BeforeAndAfter.of(answering.result.share),
        words=BeforeAndAfter.of(damage.words),
        cut_off=BeforeAndAfter.of(damage.cut_off),
    )
    return SteerVerdict(
        outcome=judgement.outcome,
        criteria=judgement.criteria,
        headline=headline,
        remarks=[
            *remarks.on_prompts(arms, sign, is_share),
            *remarks.on_training(arms, sign, is_share),
            *remarks.on_answering(answering.result.rule),
        ],
        sign=sign,
        scorer=scorer,
        effect=effect,
        placebo_p=p_value,
        smallest_effect=smallest.result,
        answering=answering.result,
        arms=arms,
        damage=damage,
        measures=evidence.measures(scores),
        per_example=evidence.spreads(scores, sign),
        answer_bias=bias,
        dose=dose_curve(scores, rules.degenerate_tolerance),
        triples=evidence.triples(scores),
        agreement=agreement,
    )
