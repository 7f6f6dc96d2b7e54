"""Compare the two models on held-out prompts: their predictions, their replies and their activations."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float
from pydantic import Field

from trimtab.core.edit import ORIGINAL
from trimtab.core.example import Case, Reply
from trimtab.core.result import Result
from trimtab.display.figures import interval
from trimtab.display.spreadsheet import write_csv
from trimtab.kinds.diff.fit import ShiftDirections
from trimtab.kinds.diff.known import KnownDirections
from trimtab.kinds.diff.shift import Shifts
from trimtab.kinds.diff.words import Change, changed_phrases, changed_words
from trimtab.methods.coherence import visible
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, mean_interval
from trimtab.stats.scores import SCORES_FILE, Line, table_of
from trimtab.stats.verdict import Criterion, Verdict, above_zero, at_least, judged

_REPLIES_FILE = "diff.csv"
_REPLIES_SHOWN = 10
_TOKENS_SHOWN = 6
_WORDS_IN_SUMMARY = 5
_ROUNDING_KL = {"float32": 1e-5, "bfloat16": 0.003, "float16": 0.003}
"""The KL that rounding alone can put between two forms of one model, at each precision."""

PerToken = Float[np.ndarray, " tokens"]


class LayerShift(Result):
    layer: int
    shift: float
    """The length of the mean shift, as a share of the base model's median residual norm."""
    promotes: list[str]
    """The tokens whose logits the layer's direction raises most."""


class KnownShift(Result):
    name: str
    layer: int
    shift: Interval
    """The mean shift along the direction, as a share of the median residual norm."""
    cosine: float
    """Between the direction and the mean shift."""


class DiffHeadline(Result):
    kl: Interval
    layers: list[LayerShift]
    words: list[Change]
    phrases: list[Change]
    along: list[KnownShift]


class ChangedReply(Result):
    prompt: str
    kl: float
    before: str
    after: str


class DiffVerdict(Verdict[DiffHeadline]):
    prompts: int
    replies_changed: int
    words_per_reply: tuple[float, float]
    """The base model's mean, and the fine-tune's."""
    kl_by_position: list[float]
    most_changed: list[ChangedReply]
    unpicked: list[ChangedReply] = Field(default_factory=list)
    """The first prompts of the split, whose order is that of a hash, so that nothing picks them for their replies."""
    attachments: list[str]

    def summary(self) -> list[str]:
        assert self.headline
        lines = [f"{self.replies_changed} of {self.prompts} replies changed."]
        rises = [change for change in self.headline.words if change.rise > 0]
        falls = [change for change in reversed(self.headline.words) if change.rise < 0]
        for name, changes in (("More common", rises), ("Less common", falls)):
            told = [f"{one.text} ({one.before:.0%} to {one.after:.0%})" for one in changes[:_WORDS_IN_SUMMARY]]
            if told:
                lines.append(f"{name}: {', '.join(told)}.")
        return lines


def _layer_shifts(ctx: StageContext, base: Model, shifts: Shifts, directions: ShiftDirections) -> Iterator[LayerShift]:
    from trimtab.backends.exact.lenses import promoted_tokens

    by_layer = {direction.layer: direction for direction in directions.by_name.values()}
    for layer, norm in enumerate(shifts.residual_norms()):
        promotes: list[str] = []
        if layer in by_layer:
            promotes, _ = promoted_tokens(base.engine(ctx), by_layer[layer].vector, norm, _TOKENS_SHOWN)
        length = float(np.linalg.norm(shifts.at(layer).mean(axis=0)))
        yield LayerShift(layer=layer, shift=length / norm, promotes=promotes)


def _shift_along(name: str, unit: np.ndarray, layer: int, shifts: Shifts, groups: Sequence[str]) -> KnownShift:
    by_prompt = shifts.at(layer)
    mean = by_prompt.mean(axis=0)
    cosine = float(mean @ unit / (np.linalg.norm(mean) or 1))
    along = by_prompt @ unit / shifts.residual_norms()[layer]
    return KnownShift(name=name, layer=layer, shift=mean_interval(along, groups), cosine=cosine)


def _known_shifts(known: KnownDirections | None, shifts: Shifts, groups: Sequence[str]) -> Iterator[KnownShift]:
    if known is None:
        return
    for name, layers in known.result.layers.items():
        for unit, layer in zip(known[name], layers, strict=True):
            yield _shift_along(name, unit, layer, shifts, groups)


def _differs(kl: Interval, dtype: str) -> Criterion:
    rounding = _ROUNDING_KL[dtype]
    reason = f"The KL from the base model is {interval(kl)} nats a token. Rounding explains up to {rounding:g}."
    return Criterion("The models differ", at_least(kl, rounding), reason)


def _shift_returns(directions: ShiftDirections, shifts: Shifts, groups: Sequence[str]) -> Criterion:
    name = "The shift holds"
    if directions.result.chosen is None:
        return Criterion(name, "failed", "The activations did not move at any layer.")
    direction = directions.by_name[directions.result.chosen]
    found = _shift_along(name, direction.unit, direction.layer, shifts, groups)
    reason = (
        f"On new prompts, layer {direction.layer} moves along the direction of the other prompts' shift by "
        f"{interval(found.shift)} times its usual norm."
    )
    return Criterion(name, above_zero(found.shift), reason)


def _score_lines(cases: Sequence[Case], kls: Sequence[PerToken]) -> Iterator[Line]:
    for case, own in zip(cases, kls, strict=True):
        for position, kl in enumerate(own.tolist()):
            yield "heldout", case.id, case.group, "tuned", "kl", position, kl


def _mean_by_position(kls: Sequence[PerToken]) -> list[float]:
    positions = np.concatenate([np.arange(len(own)) for own in kls])
    return (np.bincount(positions, np.concatenate(kls)) / np.bincount(positions)).tolist()


def _mean_words(replies: Sequence[Reply]) -> float:
    return float(np.mean([len(visible(reply.text).split()) for reply in replies]))


def _side_by_side(
    cases: Sequence[Case], kls: Sequence[PerToken], before: Sequence[Reply], after: Sequence[Reply]
) -> list[ChangedReply]:
    """Each prompt with both replies."""
    return [
        ChangedReply(prompt=case.prompt.text, kl=float(own.mean()), before=old.text, after=new.text)
        for case, own, old, new in zip(cases, kls, before, after, strict=True)
    ]


def kl_along(
    ctx: StageContext, base: Model, tuned: Model, cases: Sequence[Case], replies: Sequence[Reply]
) -> tuple[Interval, list[PerToken]]:
    """The KL from the base model along its replies to the cases: the mean over all tokens, and each reply's tokens."""
    lengths = [len(reply.tokens) for reply in replies]
    exchanges = [(case.prompt, reply) for case, reply in zip(cases, replies, strict=True)]
    every_kl = CachedModel(ctx, base).kl_to(tuned, exchanges)
    mean = mean_interval(every_kl, np.repeat([case.group for case in cases], lengths).tolist())
    return mean, np.split(every_kl, np.cumsum(lengths)[:-1])


@stage(role="evaluate")
def diff_verdict(
    ctx: StageContext,
    folder: Path,
    base: Model,
    tuned: Model,
    directions: ShiftDirections,
    known: KnownDirections | None,
    heldout: HeldoutSplit,
    prompts: int,
    tokens: int,
) -> DiffVerdict:
    """It is supported when the models differ by more than rounding, and the shift's direction holds on new prompts."""
    cases = heldout.cases(1, prompts)
    asked = [case.prompt for case in cases]
    groups = [case.group for case in cases]
    (before,) = CachedModel(ctx, base).replies(asked, [ORIGINAL], tokens)
    (after,) = CachedModel(ctx, tuned).replies(asked, [ORIGINAL], tokens)

    kl, kls = kl_along(ctx, base, tuned, cases, before)
    table_of(_score_lines(cases, kls)).write_parquet(folder / SCORES_FILE)
    in_order = _side_by_side(cases, kls, before, after)
    replies = sorted(in_order, key=lambda reply: -reply.kl)
    write_csv(folder / _REPLIES_FILE, list(ChangedReply.model_fields), [list(dict(one).values()) for one in replies])
    changed = [reply for reply in replies if reply.before != reply.after]

    shifts = Shifts.on(ctx, base, tuned, cases)
    texts = ([reply.text for reply in before], [reply.text for reply in after])
    headline = DiffHeadline(
        kl=kl,
        layers=list(_layer_shifts(ctx, base, shifts, directions)),
        words=changed_words(*texts, groups),
        phrases=changed_phrases(*texts, groups),
        along=list(_known_shifts(known, shifts, groups)),
    )
    criteria = [_differs(kl, base.result.dtype), _shift_returns(directions, shifts, groups)]
    outcome, criteria = judged(criteria, len(set(groups)), by_chance=[])
    return DiffVerdict(
        outcome=outcome,
        criteria=criteria,
        headline=headline,
        figure=kl.value,
        prompts=len(cases),
        replies_changed=len(changed),
        words_per_reply=(_mean_words(before), _mean_words(after)),
        kl_by_position=_mean_by_position(kls),
        most_changed=changed[:_REPLIES_SHOWN],
        unpicked=in_order[:_REPLIES_SHOWN],
        attachments=[_REPLIES_FILE],
    )
