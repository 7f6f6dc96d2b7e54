"""Judge the healed model on held-out rows, beside the original, the ablation alone and the training alone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import polars as pl
from pydantic import Field

from trimtab.core.artifact import Tested
from trimtab.core.hashing import digest
from trimtab.core.result import Result
from trimtab.data.examples import examples_of
from trimtab.data.samples import spread_over_groups
from trimtab.durability.arms import Arm, Comparison
from trimtab.durability.behaviour import Behaviour
from trimtab.durability.measuring import Measurements, scores_in
from trimtab.evaluate.adapter_evidence import ShownPrompt, shown_replies, write_evidence
from trimtab.kinds.heal.criteria import BY_CHANCE, Limits, behaviour_criteria, recovery_criterion, share_criterion
from trimtab.kinds.heal.damage import CONTROL, HEALED, Recovery, kl_on, loss_on
from trimtab.kinds.steer.answering import Answering, AnswerTest
from trimtab.kinds.steer.criteria import ANSWERING
from trimtab.kinds.steer.heldout import HELDOUT
from trimtab.kinds.steer.selection import Choice
from trimtab.kinds.steer.smallest_effect import SmallestEffect
from trimtab.kinds.steer.spec import Tolerances
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval
from trimtab.stats.scores import EDIT_ARM, ORIGINAL_ARM, Metric
from trimtab.stats.verdict import Criterion, TrackedMetric, Verdict, judged, nothing_qualifies
from trimtab.train.fit import Adapter, tuned_model

_SPREADSHEET = "heal.csv"
_DEGENERATE, _ANSWERING = "degenerate", "answering"
_KL, _LOSS = "KL on held-out neutral prompts", "The loss on held-out samples, beyond the unedited model's,"

ByArm = dict[str, Interval | None]


@dataclass(frozen=True)
class HeldoutSizes:
    prompts: int
    """Of the study's own."""
    damage_prompts: int
    kl_tokens: int


class HealHeadline(Result):
    adapter: str
    """Its place in the store."""
    recovered: Interval | None
    damage_before: Interval | None
    damage_after: Interval | None
    behaviour: dict[str, float | None]
    """By arm."""


class HealVerdict(Verdict[HealHeadline]):
    sentence: str = ""
    measure: str = ""
    is_share: bool = False
    sign: int = 1
    effect: Interval | None = None
    """The healed model's behaviour less the original's."""
    levels: dict[str, ByArm] = Field(default_factory=dict)
    """By measure: `behaviour`, `degenerate`, `kl`, and where they were measured, `answering` and `loss`."""
    shown: list[ShownPrompt] = Field(default_factory=list)
    attachments: list[str] = Field(default_factory=list)

    def summary(self) -> list[str]:
        return [self.sentence] if self.sentence else []

    def tracked(self) -> dict[str, TrackedMetric]:
        found = {}
        if self.effect:
            found["The healed model's effect"] = TrackedMetric(
                self.effect, "lower" if self.sign > 0 else "higher", is_change_in_share=self.is_share, is_effect=True
            )
        if self.headline and self.headline.damage_after:
            found["The damage after healing"] = TrackedMetric(self.headline.damage_after, "higher")
        return found


def _arms(ctx: StageContext, model: Model, choice: Choice, adapters: Mapping[str, Adapter]) -> list[Arm]:
    return [
        Arm(ORIGINAL_ARM, model),
        Arm(EDIT_ARM, model, choice.edit),
        Arm(HEALED, tuned_model(ctx, model, adapters[HEALED]), choice.edit),
        Arm(CONTROL, tuned_model(ctx, model, adapters[CONTROL])),
    ]


def _share_of(replies: pl.DataFrame, values: pl.Series | pl.Expr) -> Metric:
    return Metric(scores_in(replies.with_columns(score=values.cast(pl.Float64))), bounds=(0, 1))


def _answering(measured: Measurements, test: AnswerTest) -> Metric:
    """Whether each reply answers its prompt, which the original model or the study's judge tells."""
    original = CachedModel(measured.ctx, measured.comparison.original.model)
    answered = [test.answered(original, measured.cases, table["reply"].to_list()) for table in measured.replies]
    return _share_of(pl.concat(measured.replies), pl.concat(map(pl.Series, answered)))


def _share_criteria(shares: Mapping[str, Metric], tolerances: Tolerances, allowance: float) -> Iterator[Criterion]:
    """The limits on degenerate replies and on answering are those of the `steer` section."""
    degenerate = shares[_DEGENERATE].change(HEALED)
    yield share_criterion("Coherence", "degenerate replies", degenerate, 1, tolerances.degenerate)
    if _ANSWERING in shares:
        answers = shares[_ANSWERING].change(HEALED)
        yield share_criterion(ANSWERING, "replies that answer", answers, -1, tolerances.answering + allowance)


def _what_was_trained(adapter: Adapter, is_on_samples: bool) -> str:
    steps, count = adapter.result.steps, adapter.result.samples
    aim = f"on {count} replies of the samples" if is_on_samples else f"to match the original model on {count} prompts"
    return f"With the ablation acting, an adapter was trained for {steps} steps {aim}."


def _remarks(kl: Recovery, is_on_samples: bool) -> Iterator[str]:
    if is_on_samples and kl.before and kl.after and kl.after.value > kl.before.value:
        yield (
            "Training on the samples moved the model further from the original than the ablation did. To bring it "
            "back toward the original, leave out `heal.samples`."
        )


def _healed_model(
    choice: Choice, adapters: Mapping[str, Adapter], heldout: HeldoutSplit, behaviour: Behaviour, sizes: HeldoutSizes
) -> list[Tested]:
    """As for an edit, the log gets the prompts that are used, and not the neutral ones, which studies share."""
    if choice.chosen is None:
        return []
    texts = [case.prompt.text for case in heldout.cases(behaviour.prompts_sign, sizes.prompts)]
    return [Tested("healed model", digest([choice.chosen.edit, adapters[HEALED].as_tested()]), texts=texts)]


@stage(role="evaluate", tests=_healed_model)
def heal_verdict(
    ctx: StageContext,
    folder: Path,
    model: Model,
    choice: Choice,
    adapters: dict[str, Adapter],
    heldout: HeldoutSplit,
    neutral: HeldoutSplit,
    samples: HeldoutSplit | None,
    behaviour: Behaviour,
    sizes: HeldoutSizes,
    limits: Limits,
    smallest: SmallestEffect,
    answering: Answering,
    answer_test: AnswerTest,
) -> HealVerdict:
    """The damage is KL from the original model, or with `samples`, the loss on them beyond the unedited model's."""
    if choice.chosen is None:
        judgement = nothing_qualifies("No ablation was chosen, so there is nothing to heal.")
        return HealVerdict(outcome=judgement.outcome, criteria=judgement.criteria)
    arms = _arms(ctx, model, choice, adapters)
    kl = kl_on(ctx, arms, neutral.cases(1, sizes.damage_prompts), sizes.kl_tokens)
    loss = loss_on(ctx, arms, examples_of(spread_over_groups(samples.rows, sizes.damage_prompts))) if samples else None
    in_kl = kl.recovery(ORIGINAL_ARM)
    recovery = loss.recovery(CONTROL) if loss else in_kl

    cases = heldout.cases(behaviour.prompts_sign, sizes.prompts)
    measured = Measurements(ctx, Comparison(arms, HEALED), behaviour, cases)
    scored = measured.levels(HELDOUT, measured.replies_to(measured.prompts))
    replies = pl.concat(measured.replies)
    scores = Metric(scores_in(replies), behaviour.bounds)
    shares = {_DEGENERATE: _share_of(replies, pl.col("flaw").is_not_null())}
    if answering.result.applies:
        shares[_ANSWERING] = _answering(measured, answer_test)

    criteria = [
        recovery_criterion(recovery, _LOSS if loss else _KL, limits.recovered),
        *behaviour_criteria(scores, behaviour.sign, limits.effect_kept, smallest.result.size),
        *_share_criteria(shares, limits.tolerances, answering.result.allowance),
    ]
    judgement = judged(criteria, min(recovery.groups, replies["group"].n_unique()), BY_CHANCE)

    write_evidence(folder, _SPREADSHEET, replies, scores.frame)
    levels = {"behaviour": {arm: one.behaviour for arm, one in scored.items()}, "kl": kl.levels}
    levels |= {"loss": loss.levels} if loss else {}
    levels |= {name: {arm: share.level(arm) for arm in scored} for name, share in shares.items()}
    return HealVerdict(
        outcome=judgement.outcome,
        criteria=judgement.criteria,
        headline=HealHeadline(
            adapter=adapters[HEALED].reference.place,
            recovered=recovery.share,
            damage_before=recovery.before,
            damage_after=recovery.after,
            behaviour={arm: one.behaviour.value if one.behaviour else None for arm, one in scored.items()},
        ),
        remarks=list(_remarks(in_kl, is_on_samples=loss is not None)),
        figure=recovery.after.value if recovery.after else None,
        sentence=_what_was_trained(adapters[HEALED], is_on_samples=loss is not None),
        measure=behaviour.description,
        is_share=scores.bounds is not None,
        sign=behaviour.sign,
        effect=scored[HEALED].lead,
        levels=levels,
        shown=shown_replies(replies)[HELDOUT],
        attachments=[_SPREADSHEET],
    )
