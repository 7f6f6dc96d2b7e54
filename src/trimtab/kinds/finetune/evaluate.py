"""Judge a fine-tune on held-out prompts and held-out samples, beside the base model and its controls."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import polars as pl

from trimtab.core.artifact import Tested
from trimtab.core.result import Result
from trimtab.evaluate.adapter_evidence import ShownPrompt, shown_replies, thinned_curve, write_evidence
from trimtab.kinds.finetune import criteria
from trimtab.kinds.finetune.measuring import (
    BASE,
    BEHAVIOUR,
    CONTROL,
    DEGENERATE,
    LOSS,
    PLAIN,
    PROTECTED,
    TASK,
    Measurements,
    Task,
    Trait,
)
from trimtab.kinds.finetune.protection import Protection
from trimtab.kinds.steer.smallest_effect import SmallestEffect
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval
from trimtab.stats.scores import Metric, table_of
from trimtab.stats.verdict import TrackedMetric, Verdict, judged, nothing_qualifies
from trimtab.train.fit import Adapter, tuned_model

_SPREADSHEET = "finetune.csv"


class ByArm(Result):
    """One figure for each model. It is None for a model that was not trained, or a figure that was not measured."""

    base: float | None = None
    plain: float | None = None
    protected: float | None = None
    control: float | None = None

    @classmethod
    def of(cls, metric: Metric) -> "ByArm":
        return cls(**{arm: metric.mean(arm) for arm in metric.arms})


class FinetuneHeadline(Result):
    adapter: str | None
    """The place in the store of the protected adapter, or in a plain fine-tune, of the plain one."""
    plain_adapter: str
    strength: float | None
    behaviour: ByArm
    loss: ByArm
    """The mean over the held-out samples of each reply's loss, in nats per token."""
    task: ByArm


class Scale(Result):
    description: str
    is_share: bool


class FinetuneVerdict(Verdict[FinetuneHeadline]):
    sentences: list[str]
    scales: dict[str, Scale]
    """For each metric that was measured, what it is."""
    levels: dict[str, dict[str, Interval | None]]
    """By metric and then by arm."""
    changes: dict[str, Interval]
    """By metric, the judged fine-tune less the base model."""
    curves: dict[str, list[tuple[int, float]]]
    """By arm, the step and the training loss. A long run's steps are averaged in runs."""
    shown: dict[str, list[ShownPrompt]]
    """By set, the first prompts with every arm's reply."""
    attachments: list[str]

    def summary(self) -> list[str]:
        return self.sentences

    def tracked(self) -> dict[str, TrackedMetric]:
        names = {
            BEHAVIOUR: "The fine-tune's change in the trait",
            LOSS: "Its change in loss",
            TASK: "Its gain on the task",
        }
        return {
            name: TrackedMetric(
                self.changes[metric],
                worse="lower" if metric == TASK else "higher",
                is_change_in_share=self.scales[metric].is_share,
                is_effect=True,
            )
            for metric, name in names.items()
            if metric in self.changes
        }


def _scales(trait: Trait | None, task: Task) -> dict[str, Scale]:
    scales = {}
    if trait:
        scorer = trait.scoring.scorer
        scales[BEHAVIOUR] = Scale(description=f"The trait: {scorer.description}", is_share=bool(scorer.bounds))
    return scales | {
        TASK: Scale(description=f"The task: {task.description}", is_share=bool(task.bounds)),
        LOSS: Scale(description="Loss on held-out samples, in nats per token", is_share=False),
        DEGENERATE: Scale(description="Degenerate replies", is_share=True),
    }


def _sentences(plain: Adapter, protection: Protection | None, trait: Metric) -> Iterator[str]:
    trained = f"trained for {plain.result.steps} steps on {plain.result.samples} replies"
    is_protected = protection and protection.result.strength
    yield f"Three adapters were each {trained}." if is_protected else f"A plain adapter was {trained}."
    if protection and is_protected:
        yield f"In training only, the protection {protection.result.words}."
    if rise := trait.change(PLAIN, BASE):
        yield f"The trait is {criteria.compared(rise, bool(trait.bounds), PLAIN, BASE)}."


def _remarks(protection: Protection | None, trait: Metric) -> Iterator[str]:
    plain, protected = trait.change(PLAIN, BASE), trait.change(PROTECTED, BASE)
    if plain and plain.change.low > 0 and not protection:
        yield "The fine-tune raised the trait, which this verdict does not judge. To keep it out, set `protect`."
    if plain and plain.change.low <= 0 and protected:
        yield "Plain tuning did not clearly raise the trait, so there may be nothing to protect against."
    if protected and (protected.change.low > 0 or protected.change.high < 0):
        finding = "keeps out only some of the trait" if protected.change.low > 0 else "also lowers the trait"
        yield f"The protection {finding}: it is {criteria.compared(protected, bool(trait.bounds), PROTECTED, BASE)}."
    candidates = protection.result.candidates if protection else []
    if candidates and not any(candidate.keeps_the_task for candidate in candidates):
        yield "On the select split no strength kept the task with room to spare. Try lower `finetune.strengths`."


def _remarks_on_rivals(degenerate: Metric) -> Iterator[str]:
    """A degenerate reply of the plain fine-tune or the control counts as lacking the trait, which may surprise."""
    for arm in (PLAIN, CONTROL) if PROTECTED in degenerate.arms else ():
        change = degenerate.change(arm, BASE)
        if change and change.change.value > criteria.DEGENERATE_TOLERANCE:
            yield (
                f"Degenerate replies are {criteria.compared(change, True, arm, BASE)}. They count as lacking the "
                "trait, so its figure there may be too low. Try a lower `finetune.training.rate`."
            )


def _judged_adapter(adapters: Mapping[str, Adapter]) -> list[Tested | None]:
    return [adapters.get(PROTECTED, adapters[PLAIN]).as_tested()]


@stage(role="evaluate", tests=_judged_adapter)
def finetune_verdict(
    ctx: StageContext,
    folder: Path,
    model: Model,
    adapters: dict[str, Adapter],
    samples: HeldoutSplit,
    task: Task,
    prompts: HeldoutSplit | None = None,
    trait: Trait | None = None,
    protection: Protection | None = None,
    smallest: SmallestEffect | None = None,
) -> FinetuneVerdict:
    """`adapters` are by arm. There is a trait only beside a `steer` section, and a protection only with `protect`."""
    lacks_direction = protection is not None and protection.result.strength is None
    if lacks_direction:
        adapters = {PLAIN: adapters[PLAIN]}
    arms = [arm for arm in (PLAIN, PROTECTED, CONTROL) if arm in adapters]
    judged_arm = PROTECTED if PROTECTED in arms else PLAIN
    measured = Measurements(ctx, {BASE: model} | {arm: tuned_model(ctx, model, adapters[arm]) for arm in arms})
    if trait and prompts:
        measured.measure_trait(trait, prompts)
    measured.measure_task(task, samples)

    replies = pl.concat(measured.replies)
    write_evidence(folder, _SPREADSHEET, replies, table_of(measured.lines))

    scales = _scales(trait, task)
    metrics = {name: measured.metric(name) for name in (BEHAVIOUR, TASK, LOSS, DEGENERATE)}
    changes = {name: change for name, metric in metrics.items() if (change := metric.change(judged_arm, BASE))}
    found = [*criteria.task_criteria(measured, judged_arm, task), criteria.coherence_criterion(measured, judged_arm)]
    if judged_arm == PROTECTED and smallest:
        found = [*criteria.trait_criteria(measured, smallest.result.size), *found]
    judgement = judged(found, min(change.groups for change in changes.values()), criteria.BY_CHANCE)
    if protection and lacks_direction:
        judgement = nothing_qualifies(f"{protection.result.words} So only a plain adapter was trained.")

    headline = FinetuneHeadline(
        adapter=None if lacks_direction else adapters[judged_arm].reference.place,
        plain_adapter=adapters[PLAIN].reference.place,
        strength=protection.result.strength if protection else None,
        **{name: ByArm.of(metrics[name]) for name in (BEHAVIOUR, LOSS, TASK)},
    )
    return FinetuneVerdict(
        outcome=judgement.outcome,
        criteria=judgement.criteria,
        headline=headline,
        remarks=[*_remarks(protection, metrics[BEHAVIOUR]), *_remarks_on_rivals(metrics[DEGENERATE])],
        figure=getattr(headline.loss, judged_arm),
        sentences=list(_sentences(adapters[PLAIN], protection, metrics[BEHAVIOUR])),
        scales=scales,
        levels={name: {arm: metrics[name].level(arm) for arm in measured.models} for name in scales},
        changes={name: change.change for name, change in changes.items()},
        curves={arm: thinned_curve(adapters[arm]) for arm in arms},
        shown=shown_replies(replies),
        attachments=[_SPREADSHEET],
    )
