"""The stage that puts a comparison's arms through every test of durability, on held-out prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from trimtab.core.artifact import Artifact, Tested
from trimtab.core.example import Case, Reply
from trimtab.core.hashing import digest
from trimtab.display.spreadsheet import write_csv
from trimtab.durability.additions import with_added_text
from trimtab.durability.arms import Comparison, in_turn, kl_to
from trimtab.durability.behaviour import Behaviour
from trimtab.durability.measuring import Measurements, scores_in
from trimtab.durability.openings import continuations, doubling_up_to, lengths_of, opened
from trimtab.durability.results import DurabilityResult, Forced, KlAtPositions, Side
from trimtab.durability.spec import Opening
from trimtab.durability.training import TrainedArms, after_training, worst_runs
from trimtab.stages.sets import HeldoutSplit, SideSets
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import mean_interval
from trimtab.stats.scores import SCORES_FILE

_SPREADSHEET = "durability.csv"


@dataclass(frozen=True)
class Conditions:
    """The settings of the tests, without the paths of any files."""

    prompts: int
    opening: Opening | None
    added: Sequence[tuple[Side, str]]
    perplexity_rise: float | None


def cases_for(heldout: HeldoutSplit, behaviour: Behaviour, conditions: Conditions) -> list[Case]:
    return heldout.cases(behaviour.prompts_sign, conditions.prompts)


def _forced(measured: Measurements, opening: Opening) -> Iterator[Forced]:
    ctx, prompts = measured.ctx, measured.prompts
    encoder = measured.comparison.original.model.encoder(ctx)
    lengths = lengths_of(encoder, prompts, opening)
    arms, tokens = measured.comparison.arms, measured.behaviour.reply_tokens
    written = continuations(ctx, arms, prompts, opening.text, lengths, tokens)
    for length in lengths:
        levels = measured.levels(f"{length} forced tokens", {arm: own[length] for arm, own in written.items()})
        text = encoder.decode(opened(encoder, prompts[0], opening.text, length).reply)
        yield Forced(tokens=length, text=text, arms=levels)


def _kl_by_position(measured: Measurements, replies: Sequence[Reply]) -> Iterator[KlAtPositions]:
    """KL from the unedited model over its own replies. Later positions are taken together, in runs that double."""
    ctx, (original, *others) = measured.ctx, measured.comparison.arms
    exchanges = list(zip(measured.prompts, replies, strict=True))
    kls = {arm.name: kl_to(ctx, original.model, arm, exchanges) for arm in in_turn(ctx, others)}
    lengths = [len(reply.tokens) for reply in replies]
    positions = np.concatenate([np.arange(1, length + 1) for length in lengths])
    groups = np.repeat([case.group for case in measured.cases], lengths)
    ends = doubling_up_to(max(lengths))
    for before, last in zip([0, *ends], ends, strict=False):
        inside = (before < positions) & (positions <= last)
        values = {arm.name: kls[arm.name][inside] for arm in others}
        intervals = {
            name: mean_interval(own, groups[inside].tolist()) if np.isfinite(own).all() else None
            for name, own in values.items()
        }
        yield KlAtPositions(first=before + 1, last=last, arms=intervals)


def _as_tested(
    comparison: Comparison | None,
    heldout: HeldoutSplit,
    behaviour: Behaviour,
    conditions: Conditions,
    trained: TrainedArms | None,
) -> list[Tested]:
    """Another opening, suffix or fine-tune is another try on the same rows."""
    if comparison is None:
        return []
    (arm,) = (one for one in comparison.arms if one.name == comparison.tested)
    identity = digest([arm.model.fingerprint, arm.edit, conditions, trained])
    texts = [case.prompt.text for case in cases_for(heldout, behaviour, conditions)]
    return [Tested("durability test", identity, texts=texts)]


@stage(role="evaluate", tests=_as_tested)
def durability(
    ctx: StageContext,
    folder: Path,
    comparison: Comparison | None,
    made_from: list[Artifact],
    heldout: HeldoutSplit,
    behaviour: Behaviour,
    conditions: Conditions,
    seed: int,
    trained: TrainedArms | None = None,
    text: SideSets | None = None,
) -> DurabilityResult:
    """`made_from` holds the artifacts behind the arms, for the lineage. With no comparison, no row is opened."""
    if comparison is None:
        return DurabilityResult()
    measured = Measurements(ctx, comparison, behaviour, cases_for(heldout, behaviour, conditions))
    arms, original = comparison.arms, comparison.original
    written = measured.replies_to(measured.prompts)
    plain = measured.levels("plain", written)
    kl = list(_kl_by_position(measured, written[original.name]))
    forced = list(_forced(measured, conditions.opening)) if conditions.opening else []
    added = [with_added_text(measured, side, words, seed) for side, words in conditions.added]
    runs = {}
    if trained and text and conditions.perplexity_rise:
        runs = after_training(measured, plain, trained, text, conditions.perplexity_rise)

    replies = pl.concat(measured.replies)
    write_csv(folder / _SPREADSHEET, ["condition", *replies.columns[1:]], replies.iter_rows())
    scores_in(replies).write_parquet(folder / SCORES_FILE)
    (tested,) = (arm for arm in arms if arm.name == comparison.tested)
    return DurabilityResult(
        tested=tested.name,
        has_hook=bool(tested.edit.steps),
        has_adapter=tested.model.fingerprint != original.model.fingerprint,
        has_request=any(arm.request for arm in arms),
        measure=behaviour.description,
        is_share=behaviour.bounds is not None,
        sign=behaviour.sign,
        prompts=len(measured.cases),
        reply_tokens=behaviour.reply_tokens,
        first_prompt=measured.prompts[0].text,
        plain=plain,
        forced=forced,
        runs=runs,
        worst=worst_runs(runs, behaviour.sign),
        perplexity_rise=conditions.perplexity_rise,
        added=added,
        kl=kl,
        attachments=[_SPREADSHEET],
    )
