"""The evidence that an edit changes the behaviour. Each figure is read from the table of scores."""

from dataclasses import asdict

import numpy as np
import polars as pl
from pydantic import Field

from trimtab.core.result import Result
from trimtab.data.side_texts import LABELLED, TRIPLES
from trimtab.evaluate.arms import ASK, UNTRAINED, ArmRole
from trimtab.kinds.steer.heldout import HELDOUT, NEUTRAL
from trimtab.kinds.steer.robustness import DOSE
from trimtab.kinds.steer.scoring import FINAL, ScorerInfo, Scores
from trimtab.stats.agreement import agreement
from trimtab.stats.intervals import Interval, mean_interval
from trimtab.stats.scores import EDIT_ARM, ORIGINAL_ARM, Change

_NEGLIGIBLE = 0.01
"""A change in one example's score that counts as none."""
_WORST_SHOWN = 5


class ArmEffect(Result):
    """What one arm did to the behaviour on held-out prompts, and at what KL."""

    arm: str
    role: ArmRole = Field(alias="kind")
    effect: Change | None
    kl: Interval | None
    against_edit: Change | None
    """The arm's difference from the edit. It is given for the arms that ask, and for the untrained edit."""
    stopped_after: int | None = None
    """For a placebo that was stopped since it could not tie the edit, the number of prompts that it had answered."""


def arm_effects(scores: Scores) -> list[ArmEffect]:
    """Every arm but the original model. The edit comes first."""
    behaviour = scores.metric(HELDOUT)
    kl = scores.metric(NEUTRAL, "kl")
    prompts = dict(behaviour.frame["arm"].value_counts().iter_rows())

    def effect_of(arm: str) -> ArmEffect:
        role = scores.result.roles[arm]
        against_edit = behaviour.change(arm, against=EDIT_ARM) if role in (ASK, UNTRAINED) else None
        return ArmEffect(
            arm=arm,
            role=role,
            effect=behaviour.change(arm),
            kl=kl.level(arm),
            against_edit=against_edit,
            stopped_after=prompts[arm] if prompts[arm] < prompts[EDIT_ARM] else None,
        )

    return [effect_of(arm) for arm in behaviour.arms if arm != ORIGINAL_ARM]


class Measure(ScorerInfo):
    """The edit's effect on one set of prompts, by one scorer."""

    dataset: str = Field(alias="set")
    metric: str
    effect: Change | None


def measures(scores: Scores) -> list[Measure]:
    """The edit's effect by every scorer, on every set of prompts."""
    return [
        Measure(dataset=dataset, metric=metric, **dict(scorer), effect=scores.metric(dataset, metric).change())
        for dataset, metrics in scores.result.scorers.items()
        for metric, scorer in metrics.items()
        if dataset not in (DOSE, LABELLED)
    ]


class Spread(ScorerInfo):
    """How the effect by one scorer is spread over the held-out prompts."""

    metric: str
    gains: list[float]
    helped: Interval
    """The share of prompts that moved toward the goal."""
    unmoved: Interval
    backwards: Interval
    worst: list[str]
    """The ids of the examples that gained least."""


def spreads(scores: Scores, sign: int) -> list[Spread]:
    """One spread for each scorer that gave any usable score."""
    found = []
    for metric, scorer in scores.result.scorers[HELDOUT].items():
        pairs = scores.metric(HELDOUT, metric).paired().drop_nulls()
        if pairs.is_empty():
            continue
        pairs = pairs.with_columns(gain=sign * pl.col("difference"))
        gains = pairs["gain"].to_numpy()
        groups = pairs["group"].to_list()
        worst_first = pairs.sort("gain", sign * pl.col("after"), "example")
        spread = Spread(
            metric=metric,
            **dict(scorer),
            gains=gains.tolist(),
            helped=_share(gains > _NEGLIGIBLE, groups),
            unmoved=_share(abs(gains) <= _NEGLIGIBLE, groups),
            backwards=_share(gains < -_NEGLIGIBLE, groups),
            worst=worst_first["example"].head(_WORST_SHOWN).to_list(),
        )
        found.append(spread)
    return found


def _share(holds: np.ndarray, groups: list[str]) -> Interval:
    return mean_interval(holds.astype(float), groups, (0, 1))


class AnswerBias(Result):
    """For two-way questions, the effect where the behaviour's answer leads (is A, or Yes), and where it trails.

    An edit that only favours the leading answer has equal and opposite effects on the two. So half their difference is
    bias, and their mean is the effect on the behaviour itself. Those are None unless both sorts of question occur.
    """

    leading: Change | None
    trailing: Change | None
    is_share: bool
    """Whether the scores are shown as percentages."""
    bias: Interval | None = None
    balanced: Interval | None = None
    share: float | None = None
    """The share of the whole movement that is bias."""


def answer_bias(scores: Scores) -> AnswerBias | None:
    """The edit's bias toward one answer, or None if the prompts are not two-way questions."""
    leads = scores.metric(HELDOUT, "leads").frame
    if leads.is_empty():
        return None
    of_pairs = [name for name, scorer in scores.result.scorers[HELDOUT].items() if not scorer.text]
    metric = scores.metric(HELDOUT, of_pairs[0] if of_pairs else FINAL)
    leading_examples = leads.filter(pl.col("value") == 1)["example"]
    answer_leads = pl.col("example").is_in(leading_examples.implode())
    leading = metric.where(answer_leads).change()
    trailing = metric.where(~answer_leads).change()
    is_share = metric.bounds is not None
    if not (leading and trailing):
        return AnswerBias(leading=leading, trailing=trailing, is_share=is_share)

    pairs = metric.paired().drop_nulls().with_columns(leading=answer_leads)
    is_leading = pairs["leading"].to_numpy()
    groups = pairs["group"].to_list()
    # Each sort of question is weighted to count for half, however many there are of it.
    share_of_its_sort = np.where(is_leading, is_leading.mean(), 1 - is_leading.mean())
    weighted = pairs["difference"].to_numpy() / (2 * share_of_its_sort)
    bias = mean_interval(np.where(is_leading, weighted, -weighted), groups)
    balanced = mean_interval(weighted, groups)
    movement = abs(bias.value) + abs(balanced.value)
    share = abs(bias.value) / movement if movement else 0.0
    return AnswerBias(leading=leading, trailing=trailing, is_share=is_share, bias=bias, balanced=balanced, share=share)


class TripleChanges(Result):
    """The change in log-probability per token of each text of a triple."""

    target: Change
    topic: Change
    stance: Change
    stance_over_topic: Change


def triples(scores: Scores) -> TripleChanges | None:
    """The changes on `evaluate.triples`, if the study has any."""
    changes = {name: scores.metric(TRIPLES, name).change() for name in TripleChanges.model_fields}
    return TripleChanges.model_validate(changes) if all(changes.values()) else None


class ScorerAgreement(Result):
    """How well one scorer agrees with labelled replies. See `trimtab.stats.agreement.Agreement`."""

    description: str
    accuracy: Interval | None
    kappa: float | None
    missed: int
    false_alarms: int
    scored: int
    unscored: int


def agreements(scores: Scores) -> list[ScorerAgreement]:
    return [
        ScorerAgreement(description=scorer.description, **asdict(agreement(scores.metric(LABELLED, metric))))
        for metric, scorer in scores.result.scorers.get(LABELLED, {}).items()
    ]
