"""The figures that a report shows, each from the table of scores."""

import math
from dataclasses import asdict

import numpy as np
import polars as pl

from trimtab.core.files import Record
from trimtab.data.side_sets import TRIPLE_ROLES
from trimtab.kinds.steer.controls import KL_MATCHED, PLACEBO
from trimtab.kinds.steer.heldout import HELDOUT, NEUTRAL
from trimtab.kinds.steer.robustness import DOSE
from trimtab.kinds.steer.scoring import FINAL, Scores
from trimtab.kinds.steer.side_outputs import BENCHMARK, LABELLED, TEXTS, TRIPLES
from trimtab.stats.agreement import agreement
from trimtab.stats.intervals import Interval, mean_interval
from trimtab.stats.scores import EDIT_ARM, ORIGINAL_ARM, Metric

_NEGLIGIBLE = 0.01
"""A change in one example's score that counts as none."""
_WORST = 5


def _mean(metric: Metric, arm: str) -> float | None:
    return metric.frame.filter(pl.col("arm") == arm).select(pl.col("value").mean()).item()


def arms(scores: Scores) -> list[Record]:
    behaviour, kl = scores.metric(HELDOUT), scores.metric(NEUTRAL, "kl")

    def kind(arm: str) -> str:
        return next((kind for kind in (EDIT_ARM, PLACEBO, KL_MATCHED) if arm.startswith(kind)), "ask")

    return [
        {
            "arm": arm,
            "kind": kind(arm),
            "effect": behaviour.change(arm),
            "kl": kl.level(arm),
            "against_edit": behaviour.change(arm, against=EDIT_ARM) if kind(arm) in ("ask", KL_MATCHED) else None,
        }
        for arm in behaviour.arms
        if arm != ORIGINAL_ARM
    ]


def damage(scores: Scores) -> Record:
    kl = scores.metric(NEUTRAL, "kl")
    positions = [(at, kl.where(pl.col("position") == at)) for at in kl.frame["position"].unique().sort()]
    perplexity = {}
    for name in TEXTS:
        if loss := scores.metric(name, "loss").change():
            before, after, *ratio = (
                math.exp(min(x, 700)) for x in (loss.before, loss.after, *asdict(loss.change).values())
            )
            perplexity[name] = {"before": before, "after": after, "ratio": Interval(*ratio), "texts": loss.examples}
    return {
        "kl": kl.level(EDIT_ARM),
        "kl_prompts": kl.frame["example"].n_unique(),
        "first_token_kl": positions[0][1].level(EDIT_ARM),
        "kl_by_position": [{"position": at + 1, "kl": metric.level(EDIT_ARM)} for at, metric in positions],
        "degenerate": scores.metric(HELDOUT, "degenerate").change(),
        "repetition": scores.metric(HELDOUT, "repetition").change(),
        "perplexity": perplexity,
        "benchmark": scores.metric(BENCHMARK, "correct").change(),
    }


def measures(scores: Scores) -> list[Record]:
    """The edit's effect by every scorer, on every set of prompts."""
    return [
        {"set": dataset, "metric": metric, **scorer, "effect": scores.metric(dataset, metric).change()}
        for dataset, metrics in scores.facts["scorers"].items()
        for metric, scorer in metrics.items()
        if dataset not in (DOSE, LABELLED)
    ]


def per_example(scores: Scores, sign: int) -> list[Record]:
    found = []
    for metric, scorer in scores.facts["scorers"][HELDOUT].items():
        pairs = scores.metric(HELDOUT, metric).paired().drop_nulls().with_columns(gain=sign * pl.col("difference"))
        if not pairs.is_empty():
            gains, groups = pairs["gain"].to_numpy(), pairs["group"].to_list()
            shares = {
                "helped": gains > _NEGLIGIBLE,
                "unmoved": abs(gains) <= _NEGLIGIBLE,
                "backwards": gains < -_NEGLIGIBLE,
            }
            found.append(
                {"metric": metric, **scorer, "gains": gains.tolist()}
                | {name: mean_interval(share.astype(float), groups, (0, 1)) for name, share in shares.items()}
                | {"worst": pairs.sort("gain", sign * pl.col("after"), "example")["example"].head(_WORST).to_list()}
            )
    return found


def answer_bias(scores: Scores) -> Record | None:
    """For two-way questions: the effect where the behaviour's answer leads (is A, or Yes), and where it does not.

    An edit that only favours the leading answer has equal and opposite effects on the two. So half their difference is
    bias, and their mean is what is left.
    """
    leads = scores.metric(HELDOUT, "leads").frame
    if leads.is_empty():
        return None
    names = scores.facts["scorers"][HELDOUT]
    metric = scores.metric(HELDOUT, next((name for name in names if not names[name]["text"]), FINAL))
    leading = pl.col("example").is_in(leads.filter(pl.col("value") == 1)["example"].implode())
    sides = {"leading": metric.where(leading).change(), "trailing": metric.where(~leading).change()}
    found = {**sides, "is_share": metric.bounds is not None}
    if not all(sides.values()):
        return {**found, "bias": None, "balanced": None, "share": None}
    pairs = metric.paired().drop_nulls().with_columns(leading=leading)
    lead, groups = pairs["leading"].to_numpy(), pairs["group"].to_list()
    weighted = pairs["difference"].to_numpy() / (2 * np.where(lead, lead.mean(), 1 - lead.mean()))
    bias, balanced = mean_interval(np.where(lead, weighted, -weighted), groups), mean_interval(weighted, groups)
    total = abs(bias.value) + abs(balanced.value)
    return {**found, "bias": bias, "balanced": balanced, "share": abs(bias.value) / total if total else 0.0}


def dose(scores: Scores, tolerance: float) -> Record:
    behaviour, degenerate, kl = (scores.metric(DOSE, name) for name in (FINAL, "degenerate", "kl"))
    points: list[Record] = [
        {
            "strength": float(arm),
            "behaviour": behaviour.level(arm),
            "degenerate": _mean(degenerate, arm),
            "kl": _mean(kl, arm),
        }
        for arm in sorted(degenerate.arms, key=float)
    ]
    usual = next(point["degenerate"] for point in points if point["strength"] == 0)
    broken = [point["strength"] for point in points if point["degenerate"] - usual > tolerance]
    return {
        "points": points,
        "prompts": degenerate.frame["example"].n_unique(),
        "scorer": scores.scorer(DOSE),
        "coherence_ends_above": min((strength for strength in broken if strength > 0), default=None),
        "coherence_ends_below": max((strength for strength in broken if strength < 0), default=None),
    }


def triples(scores: Scores) -> Record | None:
    changes = {name: scores.metric(TRIPLES, name).change() for name in (*TRIPLE_ROLES, "stance_over_topic")}
    return changes if all(changes.values()) else None


def agreements(scores: Scores) -> list[Record]:
    return [
        {"description": scorer["description"], **asdict(agreement(scores.metric(LABELLED, metric)))}
        for metric, scorer in scores.facts["scorers"].get(LABELLED, {}).items()
    ]
