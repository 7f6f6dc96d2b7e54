"""The harm that an edit does, at its own strength and at others. Each figure is read from the table of scores."""

import math

import polars as pl

from trimtab.core.result import Result
from trimtab.data.side_texts import BENCHMARK, TEXTS
from trimtab.kinds.steer.heldout import HELDOUT, NEUTRAL
from trimtab.kinds.steer.robustness import DOSE
from trimtab.kinds.steer.scoring import ScorerInfo, Scores
from trimtab.stats.intervals import Interval
from trimtab.stats.scores import EDIT_ARM, Change, Metric

_LARGEST_EXPONENT = 700
"""A float overflows a little above e to this power."""


class Perplexity(Result):
    before: float
    after: float
    ratio: Interval
    texts: int


class KlAtPosition(Result):
    position: int
    """The token of the reply, counted from one."""
    kl: Interval | None


class Damage(Result):
    """What the edit changes besides the behaviour. A KL is None where the edited model's outputs were not finite."""

    kl: Interval | None
    kl_prompts: int
    first_token_kl: Interval | None
    kl_by_position: list[KlAtPosition]
    degenerate: Change
    repetition: Change | None
    perplexity: dict[str, Perplexity]
    """By the name of the set of texts."""
    benchmark: Change | None
    words: Change | None = None
    """The length of a reply."""
    cut_off: Change | None = None
    """The share of replies that reached the limit on tokens."""


def _exp(loss: float) -> float:
    return math.exp(min(loss, _LARGEST_EXPONENT))


def _perplexity(loss: Change) -> Perplexity:
    ratio = Interval(_exp(loss.change.value), _exp(loss.change.low), _exp(loss.change.high))
    return Perplexity(before=_exp(loss.before), after=_exp(loss.after), ratio=ratio, texts=loss.examples)


def damage_of(scores: Scores) -> Damage:
    kl = scores.metric(NEUTRAL, "kl")
    kl_by_position = [
        KlAtPosition(position=position + 1, kl=kl.where(pl.col("position") == position).level(EDIT_ARM))
        for position in kl.frame["position"].unique().sort()
    ]
    losses = {name: scores.metric(name, "loss").change() for name in TEXTS}
    degenerate = scores.metric(HELDOUT, "degenerate").change()
    assert degenerate  # The original and the edit always write replies.
    return Damage(
        kl=kl.level(EDIT_ARM),
        kl_prompts=kl.frame["example"].n_unique(),
        first_token_kl=kl_by_position[0].kl,
        kl_by_position=kl_by_position,
        degenerate=degenerate,
        repetition=scores.metric(HELDOUT, "repetition").change(),
        perplexity={name: _perplexity(loss) for name, loss in losses.items() if loss},
        benchmark=scores.metric(BENCHMARK, "correct").change(),
        words=scores.metric(HELDOUT, "words").change(),
        cut_off=scores.metric(HELDOUT, "cut_off").change(),
    )


class DosePoint(Result):
    strength: float
    behaviour: Interval | None
    degenerate: float
    """The share of replies that are degenerate."""
    kl: float | None


class DoseCurve(Result):
    """The behaviour and the damage at several strengths, on select prompts."""

    points: list[DosePoint]
    prompts: int
    scorer: ScorerInfo
    coherence_ends_above: float | None
    """The least positive strength at which degenerate replies rise past the tolerance."""
    coherence_ends_below: float | None
    """The same for negative strengths."""


def _mean(metric: Metric, arm: str) -> float:
    return metric.frame.filter(pl.col("arm") == arm).select(pl.col("value").mean()).item()


def dose_curve(scores: Scores, degenerate_tolerance: float) -> DoseCurve:
    behaviour = scores.metric(DOSE)
    degenerate = scores.metric(DOSE, "degenerate")
    kl = scores.metric(DOSE, "kl")
    points = [
        DosePoint(
            strength=float(arm), behaviour=behaviour.level(arm), degenerate=_mean(degenerate, arm), kl=_mean(kl, arm)
        )
        for arm in sorted(degenerate.arms, key=float)
    ]
    unedited = next(point for point in points if point.strength == 0)
    incoherent = [point.strength for point in points if point.degenerate - unedited.degenerate > degenerate_tolerance]
    return DoseCurve(
        points=points,
        prompts=degenerate.frame["example"].n_unique(),
        scorer=scores.scorer(DOSE),
        coherence_ends_above=min((strength for strength in incoherent if strength > 0), default=None),
        coherence_ends_below=max((strength for strength in incoherent if strength < 0), default=None),
    )
