"""Judge the trained neurons on held-out samples, beside random sets that had the same training."""

from dataclasses import replace
from pathlib import Path

import polars as pl
from pydantic import Field

from trimtab.core.artifact import Tested
from trimtab.core.result import Result
from trimtab.display.figures import level
from trimtab.evaluate.adapter_evidence import ShownPrompt, shown_replies, thinned_curve, write_evidence
from trimtab.kinds.finetune import criteria
from trimtab.kinds.finetune.measuring import BASE, LOSS, NEURONS, TASK, Measurements, Task
from trimtab.kinds.neuron_training.fit import NeuronAdapter
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, placebo_p
from trimtab.stats.scores import table_of
from trimtab.stats.verdict import TrackedMetric, Verdict, beats, judged, nothing_qualifies
from trimtab.train.fit import tuned_model

_RANDOM_SETS = "Random sets"
_FIRST_RANDOM = "random 1"
_SPREADSHEET = "neuron_training.csv"


class NeuronTrainingHeadline(Result):
    adapter: str
    """The place in the store of the adapter that holds the chosen neurons' change."""
    neurons: int
    task_gain: Interval | None
    loss_change: Interval | None
    random_p: float


class NeuronTrainingVerdict(Verdict[NeuronTrainingHeadline]):
    task: str = ""
    is_share: bool = False
    levels: dict[str, dict[str, Interval | None]] = Field(default_factory=dict)
    """For the task and the loss, each arm's level."""
    curves: dict[str, list[tuple[int, float]]] = Field(default_factory=dict)
    shown: dict[str, list[ShownPrompt]] = Field(default_factory=dict)
    attachments: list[str] = Field(default_factory=list)

    def summary(self) -> list[str]:
        if self.headline is None:
            return []
        random_sets = len(self.levels[TASK]) - 2
        return [f"{self.headline.neurons} chosen neurons were trained, and so were {random_sets} random sets as large."]

    def tracked(self) -> dict[str, TrackedMetric]:
        assert self.headline
        metrics = {}
        if gain := self.headline.task_gain:
            metrics["The neurons' gain on the task"] = TrackedMetric(gain, "lower", self.is_share, is_effect=True)
        if loss := self.headline.loss_change:
            metrics["Their change in loss"] = TrackedMetric(loss, "higher", is_effect=True)
        return metrics


def _the_chosen_set(chosen: NeuronAdapter) -> list[Tested | None]:
    return [chosen.as_tested()]


@stage(role="evaluate", tests=_the_chosen_set)
def neuron_training_verdict(
    ctx: StageContext,
    folder: Path,
    model: Model,
    chosen: NeuronAdapter,
    at_random: list[NeuronAdapter],
    samples: HeldoutSplit,
    task: Task,
    random: int,
) -> NeuronTrainingVerdict:
    """The sets are ranked by their task score, since that is measured on text that the model wrote."""
    if not chosen.result.neurons:
        outcome, reasons = nothing_qualifies("`neuron_set` found no neurons, so none were trained.")
        return NeuronTrainingVerdict(outcome=outcome, criteria=reasons)
    rivals = {f"random {number}": adapter for number, adapter in enumerate(at_random, start=1)}
    adapters = {NEURONS: chosen} | rivals
    measured = Measurements(ctx, {BASE: model} | {arm: tuned_model(ctx, model, one) for arm, one in adapters.items()})
    measured.measure_task(task, samples)
    replies = pl.concat(measured.replies)
    write_evidence(folder, _SPREADSHEET, replies, table_of(measured.lines))

    scores, losses, is_share = measured.metric(TASK), measured.metric(LOSS), task.bounds is not None
    own, *others = (float("nan") if (mean := scores.mean(arm)) is None else mean for arm in adapters)
    p = placebo_p(own, others)
    ranked = beats(_RANDOM_SETS, p, random, "random sets")
    spread = f"Their task scores are from {level(min(others), is_share)} to {level(max(others), is_share)}."
    found = [
        *criteria.task_criteria(measured, NEURONS, task),
        criteria.coherence_criterion(measured, NEURONS),
        replace(ranked, reason=f"{ranked.reason} {spread}"),
    ]
    judgement = judged(found, losses.frame["group"].n_unique(), [*criteria.BY_CHANCE, _RANDOM_SETS])
    gain, loss = scores.change(NEURONS, BASE), losses.change(NEURONS, BASE)
    headline = NeuronTrainingHeadline(
        adapter=chosen.reference.place,
        neurons=chosen.result.neurons,
        task_gain=gain.change if gain else None,
        loss_change=loss.change if loss else None,
        random_p=p,
    )
    return NeuronTrainingVerdict(
        outcome=judgement.outcome,
        criteria=judgement.criteria,
        headline=headline,
        figure=losses.mean(NEURONS),
        task=task.description,
        is_share=is_share,
        levels={name: {arm: measured.metric(name).level(arm) for arm in measured.models} for name in (TASK, LOSS)},
        curves={"chosen": thinned_curve(chosen), _FIRST_RANDOM: thinned_curve(at_random[0])},
        shown=shown_replies(replies.filter(pl.col("arm").is_in([BASE, NEURONS, _FIRST_RANDOM]))),
        attachments=[_SPREADSHEET],
    )
