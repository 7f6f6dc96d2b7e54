"""Test the order of the labels in the chosen plane, on held-out texts."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from trimtab.core.artifact import Artifact, Tested
from trimtab.core.hashing import digest
from trimtab.core.result import Result
from trimtab.display.figures import interval
from trimtab.kinds.circle.fit import Planes
from trimtab.kinds.circle.labels import places_of
from trimtab.kinds.circle.length import PlacesByLength
from trimtab.kinds.circle.spec import Circle
from trimtab.kinds.circle.turn_scores import TurnScores, turn_criteria
from trimtab.kinds.circle.unordered import UnorderedPlanes, read_spans, with_words
from trimtab.methods.orders import LabelledPoints, Orders
from trimtab.stages.activations import Activations
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, statistic_interval
from trimtab.stats.verdict import (
    Criterion,
    TrackedMetric,
    Verdict,
    above_zero,
    at_least,
    judged,
    weakest,
)

_BEST_SHARE = 0.01
"""The share of the orders that the given one must be among.

It is below the usual 5%, because more texts cannot correct an order that fits by chance: they hold the same labels.
"""
_POINTS_SHOWN = 400
_CURVE_POINTS = 120
_HISTOGRAM_BINS = 50


class OrderScore(Result):
    """How one list of labels, in the order that it is given, fits the plane that was found for it."""

    layer: int
    fit: Interval
    rank: int
    """Its rank among the orders that were tried, of which it is one."""
    p: float
    ordered: bool
    """Whether that rank is good enough to show the order."""
    best_order: list[str]
    best_fit: float


class UnorderedScore(OrderScore):
    gap: Interval
    """How much better the study's own labels fit."""


class TurnHeadline(Result):
    answered: Interval
    followed: Interval | None
    best_placebo: float | None
    kl: Interval | None


class CircleHeadline(OrderScore):
    orders: int
    """The number of orders that were tried."""
    found: list[str]
    """The order that fits the train split best. It was found without the given one."""
    unordered: dict[str, UnorderedScore]
    turn: TurnHeadline | None


class LayerScore(Result):
    layer: int
    fit: float
    rank: int


class Picture(Result):
    """The chosen plane, for the report."""

    labels: list[str]
    means: list[tuple[float, float]]
    points: list[tuple[float, float]]
    places: list[int]
    """The place of each point's label."""
    curve: list[tuple[float, float]]
    """The shape as it was fitted to the means."""


class CircleVerdict(Verdict[CircleHeadline]):
    shape: str
    examples: int
    tried_every_order: bool
    other_fits: list[int]
    """How many of the other orders have a fit in each of some equal bins from 0 to 1."""
    layers: list[LayerScore]
    picture: Picture

    def summary(self) -> list[str]:
        assert self.headline
        layer, found = self.headline.layer, ", ".join(self.headline.found)
        if not self.headline.ordered:
            return [f"The labels do not lie on a {self.shape} in the given order, in the plane at layer {layer}."]
        return [f"At layer {layer}, the order that was found without the given one is {found}."]

    def tracked(self) -> dict[str, TrackedMetric]:
        assert self.headline
        figures = {"The order's fit": TrackedMetric(self.headline.fit, worse="lower", is_effect=True)}
        turn = self.headline.turn
        if turn and turn.followed:
            figures["The share of answers that follow the turn"] = TrackedMetric(turn.followed, "lower", is_effect=True)
        if turn and turn.kl:
            figures["The turn's KL"] = TrackedMetric(turn.kl, worse="higher")
        return figures


def _last_passing_rank(orders: int) -> int:
    return max(1, int(_BEST_SHARE * orders))


def _order_score(
    examples: LabelledPoints, names: Sequence[str], layer: int, others: Orders, groups: Sequence[str]
) -> OrderScore:
    fit = statistic_interval(examples.fit_of, groups)
    assert fit
    rank = examples.rank_among(others)
    # A search among many orders can miss the given one.
    contenders = np.stack([np.arange(len(names)), examples.shape.best_order(examples.means)])
    fits = examples.fits(contenders)
    return OrderScore(
        layer=layer,
        fit=fit,
        rank=rank,
        p=rank / (len(others) + 1),
        ordered=rank <= _last_passing_rank(len(others) + 1),
        best_order=[names[place] for place in contenders[fits.argmax()]],
        best_fit=float(fits.max()),
    )


def _gap(labels: LabelledPoints, words: LabelledPoints, groups: Sequence[str]) -> Interval:
    gap = statistic_interval(lambda rows: labels.fit_of(rows) - words.fit_of(rows), groups)
    assert gap
    return gap


def _picture(examples: LabelledPoints, order: Sequence[str]) -> Picture:
    shape, means = examples.shape, examples.means
    shown = np.random.default_rng(0).permutation(len(examples.labels))[:_POINTS_SHOWN]
    positions = np.linspace(0, shape.labels if shape.cyclic else shape.labels - 1, _CURVE_POINTS)
    curve = shape.at(positions) @ shape.stretch(means) + means.mean(axis=0)
    return Picture(
        labels=list(order),
        means=means.round(5).tolist(),
        points=examples.points[shown].round(5).tolist(),
        places=examples.labels[shown].tolist(),
        curve=curve.round(5).tolist(),
    )


def _order_criteria(own: OrderScore, others: int, spec: Circle) -> list[Criterion]:
    last = _last_passing_rank(others + 1)
    ranks = (
        f"The given order ranks {own.rank:,} of {others + 1:,} (p = {own.p:.2g}), and it must be "
        f"{'the best' if last == 1 else f'among the best {last}'}."
    )
    explains = (
        f"The {spec.shape.name} explains {interval(own.fit, share=True)} of the held-out examples' variance in the "
        f"plane. It must explain at least {spec.smallest_fit:.0%}."
    )
    return [
        Criterion("Order", "passed" if own.ordered else "failed", ranks),
        Criterion("Fit", at_least(own.fit, spec.smallest_fit), explains),
    ]


def _unordered_criterion(unordered: dict[str, UnorderedScore]) -> Criterion:
    name, closest = min(unordered.items(), key=lambda item: item[1].gap.low)
    state = weakest(*(above_zero(one.gap) for one in unordered.values()))
    reason = f"Against the closest control, {name}, its fit differs by {interval(closest.gap, True, signed=True)}."
    return Criterion("Unordered words", state, reason)


def _length_criterion(examples: LabelledPoints, by_length: np.ndarray, groups: Sequence[str]) -> Criterion:
    """Labels that only go with the length of their texts lie in order too, since a model can count tokens."""
    lead = statistic_interval(partial(examples.lead_over, by_length), groups)
    assert lead
    reason = (
        f"Length and position alone explain {examples.share_explained_by(by_length):.0%} of that variance. "
        f"The order's gain over that is {interval(lead, True, signed=True)}, and must be above zero."
    )
    return Criterion("Text length", above_zero(lead), reason)


def _remarks(
    own: OrderScore, unordered: dict[str, UnorderedScore], layers: Sequence[LayerScore], order: Sequence[str]
) -> list[str]:
    if not own.ordered:
        return []
    remarks = [
        f"The control words {name} also lie in the order that they are listed in, so the texts may carry that order."
        for name, words in unordered.items()
        if words.ordered
    ]
    if own.best_order != list(order):
        remarks.append(f"Another order fits the held-out examples better: {', '.join(own.best_order)}.")
    if layers[0].rank <= own.rank:
        remarks.append("The order ranks as well at layer 0, so it is already in the embeddings of the tokens.")
    return remarks


def _turn_headline(scores: TurnScores) -> TurnHeadline:
    best_placebo = max(scores.placebos, default=None)
    return TurnHeadline(answered=scores.answered, followed=scores.followed, best_placebo=best_placebo, kl=scores.kl)


def _tested(planes: Planes, spec: Circle) -> list[Tested]:
    """A plane does not depend on the order, so each order that is tried in it is counted too."""
    return [planes.as_tested(), Tested("order", digest([spec.order, spec.cyclic]))]


@stage(role="evaluate", tests=_tested)
def circle_verdict(
    ctx: StageContext,
    folder: Path,
    model: Model,
    planes: Planes,
    by_length: PlacesByLength,
    controls: UnorderedPlanes | None,
    turned: Artifact[TurnScores] | None,
    heldout: HeldoutSplit,
    activations: Activations,
    spec: Circle,
    seed: int,
) -> CircleVerdict:
    shape, order, chosen = spec.shape, spec.order, planes.result.chosen
    places, groups = places_of(heldout, order), heldout.rows["group"].to_list()
    others = shape.other_orders(spec.permutations, seed)
    by_layer = [
        LabelledPoints(planes.at(layer).coordinates(activations.at(layer, planes.result.position)), places, shape)
        for layer in range(model.depth + 1)
    ]
    layers = [LayerScore(layer=at, fit=one.fit, rank=one.rank_among(others)) for at, one in enumerate(by_layer)]
    examples = by_layer[chosen.layer]
    own = _order_score(examples, order, chosen.layer, others, groups)

    unordered = {}
    for name, words in spec.unordered.items():
        assert controls
        layer = controls.result.layers[name]
        (read,) = read_spans(ctx, model, with_words(heldout, order, words), [layer])
        control = LabelledPoints(controls.of(name).coordinates(read), places, shape)
        score = _order_score(control, words, layer, others, groups)
        unordered[name] = UnorderedScore(**dict(score), gap=_gap(examples, control, groups))

    criteria = _order_criteria(own, len(others), spec)
    criteria.append(_length_criterion(examples, by_length.predicted(model.encoder(ctx), heldout), groups))
    if unordered:
        criteria.append(_unordered_criterion(unordered))
    fewest_groups = len(set(groups))
    if turned and spec.turn:
        criteria += turn_criteria(turned.result, len(order), spec.turn.kl_budget)
        fewest_groups = turned.result.groups_answered or fewest_groups
    outcome, criteria = judged(criteria, fewest_groups, by_chance=["Text length", "Turn", "Random planes"])

    found = shape.standard_form(np.array([order.index(label) for label in chosen.order]))
    headline = CircleHeadline(
        **dict(own),
        orders=len(others) + 1,
        found=[order[place] for place in found],
        unordered=unordered,
        turn=_turn_headline(turned.result) if turned else None,
    )
    return CircleVerdict(
        outcome=outcome,
        criteria=criteria,
        headline=headline,
        figure=own.fit.value,
        remarks=_remarks(own, unordered, layers, order),
        shape=shape.name,
        examples=len(places),
        tried_every_order=len(others) + 1 == shape.distinct_orders,
        other_fits=np.histogram(examples.fits(others).clip(0, 1), _HISTOGRAM_BINS, range=(0, 1))[0].tolist(),
        layers=layers,
        picture=_picture(examples, order),
    )
