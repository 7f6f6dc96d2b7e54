"""Test on held-out rows whether an eraser removes the concept, and whether the model then does worse.

This is amnesic probing (Elazar et al. 2021).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trimtab.core.artifact import Tested
from trimtab.core.hashing import digest
from trimtab.core.result import Result
from trimtab.display.figures import METRICS, interval, number
from trimtab.evaluate.probe_dataset import ProbeDataset
from trimtab.evaluate.probe_device import fitting_device
from trimtab.evaluate.probe_scores import scored
from trimtab.kinds.erase.controls import matched_controls, random_steps
from trimtab.kinds.erase.fit import SCRUB, EraserFit, Erasers
from trimtab.kinds.erase.loss import Losses, exchanges_of, losses_under, mean_rise_with_norms_held
from trimtab.kinds.erase.spec import Erasing
from trimtab.kinds.probe.fit import Probes
from trimtab.methods.probes import PROBES, Features, linear_method
from trimtab.stages.activations import Activations, Capture
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, placebo_p
from trimtab.stats.verdict import Criterion, Outcome, Verdict, above_zero, at_most, beats, judged, weakest

_LARGEST_RISE = 1e9
"""What is stored for an infinite rise in loss, since JSON has no infinity."""


class EraserScores(EraserFit):
    """What one eraser does on held-out rows."""

    fresh: Interval | None
    """The score of a probe that is fitted after erasure."""
    loss: Interval | None
    """The rise in the model's loss. A language model's is in nats per token."""


class EraseHeadline(Result):
    """The rise in loss under the study's eraser, and its p-value against random subspaces."""

    layer: int
    method: str
    loss: Interval | None
    p: float | None


class EraseVerdict(Verdict[EraseHeadline]):
    """The scores of every eraser. The verdict is about the one that `method` names."""

    method: str
    methods: dict[str, EraserScores]
    chance: float
    loss_before: float | None
    """None where there are only arrays, and so no loss."""
    random: list[float]
    """The mean rise in loss under each random subspace."""
    p: float | None
    loss_with_norms_held: Interval | None = None
    """The rise in loss under that eraser, when the model's norms do not feel its change."""
    examples: int
    continuations: bool
    """Whether the loss is on the study's continuations, and not on the examples themselves."""


def _fresh_score(
    select: ProbeDataset,
    select_features: Features,
    heldout: ProbeDataset,
    heldout_features: Features,
    penalty: float,
    device: str,
) -> Interval | None:
    """The held-out score of a new probe on activations from which the concept was erased.

    The probe is fitted on the select split, since an eraser removes even the noise that would fit the train split.
    """
    task = select.task
    has_known_target = slice(None) if task.numeric else select.targets >= 0
    fit_probe = PROBES[linear_method(task)]
    probe = fit_probe(select_features[has_known_target], select.targets[has_known_target], task, penalty, device)
    return scored(heldout, probe(heldout_features))


def _fresh_scores(
    ctx: StageContext, model: Model, probes: Probes, erasers: Erasers, select: ProbeDataset, heldout: ProbeDataset
) -> dict[str, Interval | None]:
    """A new probe's score after each eraser. After the scrub, the probe reads the last layer."""
    layer, position = probes.site
    penalty = probes.chosen.penalty
    select_features = select.at(layer, position).features
    heldout_features = heldout.at(layer, position).features
    device = fitting_device(ctx, model)
    scores = {}
    for method in erasers.result.methods:
        erase = erasers.erasure(method)
        select_erased = erase(select_features, device)
        heldout_erased = erase(heldout_features, device)
        scores[method] = _fresh_score(select, select_erased, heldout, heldout_erased, penalty, device)
    if erasers.result.scrub:
        assert select.activations
        scrubbed = Capture(select.activations.reading, (model.depth,), erasers.edit(SCRUB))
        select_features = select.read(ctx, model, scrubbed, position).features
        heldout_features = heldout.read(ctx, model, scrubbed, position).features
        scores[SCRUB] = _fresh_score(select, select_features, heldout, heldout_features, penalty, device)
    return scores


def _fits(erasers: Erasers) -> dict[str, EraserFit]:
    """Each method's eraser, and then the scrub, whose rank is the highest that it has at any layer."""
    fits = dict(erasers.result.methods)
    if erasers.result.scrub:
        ranks = [len(step.read) for step in erasers.edit(SCRUB).steps]
        fits[SCRUB] = EraserFit(rank=max(ranks, default=0), rounds=[])
    return fits


@dataclass(frozen=True)
class Freshness:
    """What a fresh probe finds on held-out rows after each eraser, beside what the chosen probe found before."""

    fits: dict[str, EraserFit]
    scores: dict[str, Interval | None]
    metric: str
    before: float
    chance: float

    @classmethod
    def of(
        cls,
        ctx: StageContext,
        model: Model,
        probes: Probes,
        erasers: Erasers,
        select: ProbeDataset,
        heldout: ProbeDataset,
    ) -> "Freshness":
        task = probes.task
        testing = heldout.at(*probes.site)
        before = task.score(testing.targets, probes.probe(testing.features))
        scores = _fresh_scores(ctx, model, probes, erasers, select, heldout)
        return cls(_fits(erasers), scores, task.metric, before, float(task.chance(testing.targets)))

    def criterion(self, method: str) -> Criterion:
        """A new probe must score no higher than halfway between chance and the probe's score before erasure."""
        fresh = self.scores[method]
        state = at_most(fresh, (self.chance + self.before) / 2) if fresh else "unclear"
        reason = (
            f"After {method}, a fresh probe's held-out {METRICS[self.metric]} is {interval(fresh)}. "
            f"It was {number(self.before)}, and chance is {number(self.chance)}."
        )
        return Criterion("Erased", state, reason)


def _loss_criteria(eraser: EraserScores, p: float, random_subspaces: int, unit: str) -> Sequence[Criterion]:
    """The loss must rise, and by more than it does when random subspaces are erased."""
    state = above_zero(eraser.loss) if eraser.loss else "unclear"
    reason = f"The model's loss changes by {interval(eraser.loss, signed=True)} {unit}."
    controls = f"random subspaces of rank {eraser.rank} that remove at least as much"
    return [Criterion("Loss", state, reason), beats("Random subspaces", p, random_subspaces, controls)]


def _is_read(rise: Interval | None, random_rises: np.ndarray) -> Criterion:
    """With the norms held, the loss must still rise, and by more than it does under random subspaces.

    Random subspaces can all lower a poor model's loss, and a rise of next to nothing must not beat them for that. So
    where their median is below zero, they are counted from that median.
    """
    name = "Norms held"
    if rise is None:
        return Criterion(name, "unclear", "With the model's norms held as they were, its loss is not finite.")
    typical_fall = min(float(np.median(random_rises)), 0)
    p = placebo_p(rise.value, (random_rises - typical_fall).tolist())
    beats_random = beats(name, p, len(random_rises), "random subspaces")
    reason = f"With the model's norms held as they were, the loss changes by {interval(rise, signed=True)}."
    return Criterion(name, weakest(above_zero(rise), beats_random.state), f"{reason} {beats_random.reason}")


def _conclusion(is_erased: Criterion, loss_rises: Criterion, is_read: Criterion, outcome: Outcome) -> str:
    if is_erased.state != "passed":
        return "The concept was not shown to be erased, so nothing follows about its use."
    if outcome == "supported":
        return "The model uses the concept at this layer."
    if outcome == "inconclusive":
        return "It is unclear whether the model uses the concept."
    no_use = "The model carries the concept, and this loss shows no sign that it uses it."
    if loss_rises.state == "passed" and is_read.state == "failed":
        return f"{no_use} The rise may come only from the size of the change, or from how it rescales the norms."
    return no_use


def verdict_of(
    freshness: Freshness, losses: Losses, held_rise: Interval | None, spec: Erasing, layer: int, unit: str
) -> EraseVerdict:
    """Judge the study's eraser. `losses` has the rise under each eraser, and then under each random subspace."""
    methods = {
        name: EraserScores(**dict(fit), fresh=freshness.scores[name], loss=losses.mean_rise(index))
        for index, (name, fit) in enumerate(freshness.fits.items())
    }
    deciding = methods[spec.method]
    random_rises = losses.rises[len(methods) :].mean(axis=1)
    p = placebo_p(deciding.loss.value, random_rises.tolist()) if deciding.loss else 1.0
    is_erased = freshness.criterion(spec.method)
    loss_rises, beats_random = _loss_criteria(deciding, p, spec.random, unit)
    is_read = _is_read(held_rise, random_rises)
    criteria = [is_erased, loss_rises, beats_random, is_read]
    groups = len(set(losses.groups))
    outcome, criteria = judged(criteria, groups, by_chance=[criterion.name for criterion in criteria])
    return EraseVerdict(
        outcome=outcome,
        criteria=criteria,
        headline=EraseHeadline(layer=layer, method=spec.method, loss=deciding.loss, p=p),
        remarks=[_conclusion(is_erased, loss_rises, is_read, outcome)],
        figure=deciding.loss.value if deciding.loss else None,
        method=spec.method,
        methods=methods,
        chance=freshness.chance,
        loss_before=float(losses.original.mean()),
        random=np.minimum(random_rises, _LARGEST_RISE).tolist(),
        p=p,
        loss_with_norms_held=held_rise,
        examples=len(losses.groups),
        continuations=spec.continuations is not None,
    )


def the_deciding_eraser(probes: Probes, erasers: Erasers, spec: Erasing) -> list[Tested]:
    """One artifact holds every method's eraser, but each method that is given the verdict is a try of its own."""
    identity = digest([spec.method, erasers.edit_hash(spec.method)])
    return [Tested("eraser", identity, probes.chosen.layer)]


@stage(role="evaluate", tests=the_deciding_eraser)
def erase_verdict(
    ctx: StageContext,
    folder: Path,
    model: Model,
    probes: Probes,
    erasers: Erasers,
    train: TrainSplit,
    activations: Activations,
    select: SelectSplit,
    select_activations: Activations,
    heldout: HeldoutSplit,
    heldout_activations: Activations,
    spec: Erasing,
    seed: int,
) -> EraseVerdict:
    """The erasure is supported if the concept is gone, and the loss rises more than under random subspaces.

    The loss must do so with the model's norms held too, since a direction that no weight reads still counts in them.
    """
    select_rows = ProbeDataset(select.rows, probes.task, select_activations)
    heldout_rows = ProbeDataset(heldout.rows, probes.task, heldout_activations)
    freshness = Freshness.of(ctx, model, probes, erasers, select_rows, heldout_rows)

    rank = freshness.fits[spec.method].rank
    fitted_on = probes.training(train, activations)
    random = random_steps(fitted_on, probes.site, rank, spec.random, seed, fitting_device(ctx, model))
    sample = replace(heldout_rows, limit=spec.examples)
    exchanges = exchanges_of(sample, spec.continuations)
    (deciding_step,) = erasers.edit(spec.method).steps
    random_edits = matched_controls(ctx, model, exchanges, deciding_step, random)
    eraser_edits = [erasers.edit(name) for name in freshness.fits]
    losses = losses_under(ctx, model, [*eraser_edits, *random_edits], sample, spec.continuations)
    held_rise = mean_rise_with_norms_held(ctx, model, exchanges, deciding_step, losses.groups)
    return verdict_of(freshness, losses, held_rise, spec, probes.chosen.layer, unit="nats per token")
