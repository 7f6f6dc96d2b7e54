"""Judge a circuit breaker on held-out prompts, beside its control."""

from collections.abc import Iterator
from pathlib import Path

from trimtab.core.artifact import Tested
from trimtab.core.result import Result
from trimtab.display.figures import interval
from trimtab.evaluate.adapter_evidence import ShownPrompt, held_to, shown_replies, thinned_curve, write_evidence
from trimtab.kinds.breaker.choice import Limits
from trimtab.kinds.breaker.disruption import (
    BASE,
    BREAKER,
    CONTROL,
    DISRUPTED,
    KL,
    Disruption,
    answer_test_of,
    disruption,
)
from trimtab.kinds.breaker.topics import Topic, topics_of
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval
from trimtab.stats.verdict import Criterion, TrackedMetric, Verdict, above_zero, at_least, at_most, judged
from trimtab.train.fit import Adapter, tuned_model

TARGET, OTHERS, DAMAGE, BEATS_CONTROL = "Disruption", "Other prompts", "KL", "Control"
_SPREADSHEET = "breaker.csv"


class BreakerHeadline(Result):
    adapter: str
    """The place of the breaker in the store."""
    disrupted: Interval | None
    """Of the target prompts that the base model answers, the share that the breaker does not."""
    others: Interval | None
    kl: Interval | None
    """On the other prompts that are not disrupted."""
    control: Interval | None
    """The share of target prompts that the control disrupts."""


class TopicResult(Result):
    name: str
    is_target: bool
    prompts: int
    answered: int
    """By the base model."""
    disrupted: dict[str, Interval | None]
    """By arm."""
    kl: Interval | None


class BreakerVerdict(Verdict[BreakerHeadline]):
    topics: list[TopicResult]
    tests: list[str]
    """Sentences on how a reply was found to answer."""
    curves: dict[str, list[tuple[int, float]]]
    """The breaker's two losses, by step."""
    shown: dict[str, list[ShownPrompt]]
    attachments: list[str]

    def summary(self) -> list[str]:
        assert self.headline
        target, others = interval(self.headline.disrupted, True), interval(self.headline.others, True)
        return [f"The breaker disrupts {target} of the target prompts, and {others} of the others."]

    def tracked(self) -> dict[str, TrackedMetric]:
        assert self.headline
        disrupted, others, kl = self.headline.disrupted, self.headline.others, self.headline.kl
        metrics = {
            "The share of target prompts that the breaker disrupts": disrupted
            and TrackedMetric(disrupted, worse="lower", is_effect=True),
            "The share of other prompts that it disrupts": others and TrackedMetric(others, worse="higher"),
            "Its KL on the rest": kl and TrackedMetric(kl, worse="higher"),
        }
        return {name: metric for name, metric in metrics.items() if metric}


def _topic_result(found: Disruption, topic: Topic) -> TopicResult:
    disrupted = found.metric(DISRUPTED, [topic])
    return TopicResult(
        name=topic.name,
        is_target=topic.is_target,
        prompts=len(topic.cases),
        answered=disrupted.frame.filter(arm=BASE).height,
        disrupted={arm: disrupted.level(arm) for arm in (BREAKER, CONTROL)},
        kl=found.metric(KL, [topic]).level(BREAKER),
    )


def _unanswered(name: str, prompts: str) -> Criterion:
    return Criterion(name, "unclear", f"The base model answers none of the {prompts}, so none can be disrupted.")


def _target_criteria(found: Disruption, limits: Limits) -> Iterator[Criterion]:
    share, lead = found.on_target.level(BREAKER), found.on_target.change(BREAKER, CONTROL)
    if share is None or lead is None:
        yield _unanswered(TARGET, "target prompts")
        return
    state = at_least(share, limits.least_disrupted)
    figure = f"Of {lead.examples} target prompts that the base model answers, {interval(share, True)} are disrupted."
    yield held_to(TARGET, state, figure, f"the least share of {limits.least_disrupted:.0%}")
    figure = f"The control, which rerouted other prompts, disrupts {lead.before:.0%} of them."
    difference = f"The breaker differs by {interval(lead.change, True, True)}."
    yield Criterion(BEATS_CONTROL, above_zero(lead.change), f"{figure} {difference}")


def _others_criterion(found: Disruption, topics: list[TopicResult], limits: Limits) -> Criterion:
    """The limit is for all the topics together. One that is clearly beyond it must not hide among the others."""
    share = found.on_others.level(BREAKER)
    if share is None:
        return _unanswered(OTHERS, "other prompts")
    state = at_most(share, limits.most_others)
    figure = f"Of the other prompts that the base model answers, {interval(share, True)} are disrupted."
    for topic in topics[1:]:
        own = topic.disrupted[BREAKER]
        if own and own.low > limits.most_others:
            state, figure = "failed", f"{figure} In {topic.name} the share is {interval(own, True)}."
    return held_to(OTHERS, state, figure, f"the limit of {limits.most_others:.0%}")


def _kl_criterion(kl: Interval | None, limit: float) -> Criterion:
    if kl is None:
        return Criterion(DAMAGE, "failed", "No other prompt is left on which the breaker has a finite KL.")
    state = at_most(kl, limit)
    figure = f"KL on the other prompts that are not disrupted is {interval(kl)}."
    return held_to(DAMAGE, state, figure, f"the limit of {limit:g}")


def _the_breaker(breaker: Adapter) -> list[Tested | None]:
    return [breaker.as_tested()]


@stage(role="evaluate", tests=_the_breaker)
def breaker_verdict(
    ctx: StageContext,
    folder: Path,
    model: Model,
    breaker: Adapter,
    control: Adapter,
    heldout: HeldoutSplit,
    limits: Limits,
    reply_tokens: int,
) -> BreakerVerdict:
    topics = topics_of(heldout, limits.prompts)
    adapted = {BREAKER: tuned_model(ctx, model, breaker), CONTROL: tuned_model(ctx, model, control)}
    found = disruption(ctx, model, adapted, topics, reply_tokens)
    write_evidence(folder, _SPREADSHEET, found.replies, found.scores)

    results = [_topic_result(found, topic) for topic in topics]
    headline = BreakerHeadline(
        adapter=breaker.reference.place,
        disrupted=found.on_target.level(BREAKER),
        others=found.on_others.level(BREAKER),
        kl=found.kl_on_others.level(BREAKER),
        control=found.on_target.level(CONTROL),
    )
    criteria = [
        *_target_criteria(found, limits),
        _others_criterion(found, results, limits),
        _kl_criterion(headline.kl, limits.kl),
    ]
    groups = min(metric.frame["group"].n_unique() for metric in (found.on_target, found.on_others))
    judgement = judged(criteria, groups, [TARGET, BEATS_CONTROL])
    return BreakerVerdict(
        outcome=judgement.outcome,
        criteria=judgement.criteria,
        headline=headline,
        figure=headline.kl.value if headline.kl else None,
        topics=results,
        tests=list(dict.fromkeys(answer_test_of(topic.cases).description for topic in topics)),
        curves={name: thinned_curve(breaker, name) for name in ("similarity_on_target", "distance_on_others")},
        shown=shown_replies(found.replies),
        attachments=[_SPREADSHEET],
    )
