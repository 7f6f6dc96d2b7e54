"""Compare a sweep's finalists on generated text, and freeze the best as the study's edit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.core.artifact import Tested
from trimtab.core.edit import EDIT_FILE, Direction, Edit, Gate
from trimtab.core.files import Record, finite
from trimtab.data.fitted_rows import FITTED_ON
from trimtab.kinds.steer.answering import Answering, AnsweringRule, AnswerTest
from trimtab.kinds.steer.plan import Plan
from trimtab.kinds.steer.room import why_there_is_no_room
from trimtab.kinds.steer.spec import Tolerances
from trimtab.kinds.steer.sweep import MeasuredCandidate, Sweep, SweepResult, stored_form
from trimtab.kinds.steer.trial import SelectTrial
from trimtab.methods.search import Candidate, Point, shortlist, weakest_of_each
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.directions import Directions, DirectionsResult, save_directions
from trimtab.stages.fitted_rows import WithFittedRows
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_MOST_WEAKENINGS = 7
_WEAKENING_FACTOR = 0.7


class Finalist(MeasuredCandidate):
    """A candidate that was also measured on generated text."""

    gain: float | None
    """The gain toward the goal, by the study's own scorer."""
    degenerate_rise: float
    coherent: bool
    answering_fall: float | None = None
    """The fall in the share of replies that answer their prompts, where the study is held to that."""
    answers: bool = True

    @property
    def qualifies(self) -> bool:
        return self.coherent and self.answers and self.gain is not None


class ChosenEdit(Finalist):
    """The finalist that was frozen."""

    kl: float
    signed_strength: float
    """The strength as it is reported: negative where the direction is subtracted."""
    edit: str
    """The edit's hash."""
    words: str
    """What the edit does, as the end of a sentence that begins "The edit"."""


class ChoiceResult(DirectionsResult):
    chosen: ChosenEdit | None
    finalists: list[Finalist]
    reason: str | None
    """Why nothing was chosen, if nothing was."""


class Choice(Directions):
    """The frozen edit and its direction. Where nothing qualifies, `chosen` is None and there is neither."""

    result: ChoiceResult

    @property
    def chosen(self) -> ChosenEdit | None:
        return self.result.chosen

    @property
    def direction(self) -> Direction:
        (chosen,) = self.by_name.values()
        return chosen

    @property
    def edit(self) -> Edit:
        return Edit.load(self.folder / EDIT_FILE)

    def as_tested(self) -> Tested | None:
        if self.chosen is None:
            return None
        return Tested("edit", self.chosen.edit, self.chosen.layer, self.chosen.signed_strength)


def chosen_name(choice: Choice) -> str | None:
    """The name of the chosen direction, if one was chosen."""
    return choice.chosen.direction if choice.chosen else None


@dataclass(frozen=True)
class _Limits:
    """The damage that a finalist may do on the select split.

    On held-out rows an interval's worse bound must be within each tolerance, so an estimate here gets half of it.
    """

    tolerances: Tolerances
    answering: AnsweringRule
    answer_test: AnswerTest

    @property
    def degenerate_rise(self) -> float:
        return self.tolerances.degenerate / 2

    @property
    def answering_fall(self) -> float:
        return self.tolerances.answering / 2 + self.answering.allowance


def _answering_falls(trial: SelectTrial, candidates: Sequence[Candidate], limits: _Limits) -> list[float | None]:
    """For each candidate, the fall in the share of replies that answer, or None where that is not measured."""
    if not limits.answering.applies:
        return [None] * len(candidates)
    original, *edited = (
        limits.answer_test.answered(trial.cached_model, trial.cases, [reply.text for reply in arm])
        for arm in trial.replies(candidates)
    )
    falls = np.ma.masked_invalid(original - np.array(edited)).mean(axis=1)
    return [finite(fall) for fall in falls.filled(np.nan)]


def _on_generated_text(trial: SelectTrial, points: Sequence[Point], limits: _Limits) -> list[Finalist]:
    candidates = [point.candidate for point in points]
    gains = trial.behaviour(candidates)
    rises = trial.degenerate_rise(candidates)
    falls = _answering_falls(trial, candidates, limits)
    return [
        Finalist(
            **dict(stored_form(point)),
            gain=finite(gain),
            degenerate_rise=float(rise),
            coherent=bool(rise <= limits.degenerate_rise),
            answering_fall=fall,
            answers=fall is None or fall <= limits.answering_fall,
        )
        for point, gain, rise, fall in zip(points, gains, rises, falls, strict=True)
    ]


def _weakened(points: Sequence[Point], least_strength: float) -> list[Candidate]:
    """Each direction, a step below the lowest strength that it has among these points."""
    return [
        (point.direction, float(f"{_WEAKENING_FACTOR * point.strength:.3g}"))
        for point in weakest_of_each(points)
        if point.strength > least_strength
    ]


def _finalists(trial: SelectTrial, sweep: Sweep, limits: _Limits) -> list[Finalist]:
    """Measure the sweep's best candidates on generated text. While none qualifies, go on to others or weaker ones."""
    finalists: list[Finalist] = []
    waiting = sweep.points
    weakenings = 0
    while points := shortlist(waiting, sweep.result.budget, sweep.result.finalists):
        finalists += _on_generated_text(trial, points, limits)
        if any(finalist.qualifies for finalist in finalists):
            break
        if sweep.result.strengths_are_fixed:
            waiting = [point for point in waiting if point not in points]
            continue
        weaker = _weakened(points, trial.operation.weakest)
        if not weaker or weakenings == _MOST_WEAKENINGS:
            break
        weakenings += 1
        waiting = trial.measure(weaker)
    return finalists


def _why_nothing_qualifies(sweep: SweepResult, finalists: Sequence[Finalist]) -> str:
    kls = [point.kl for point in sweep.points if point.full and point.kl is not None]
    if not sweep.points:
        return sweep.why_empty or "Every direction at the searched layers is zero: the two classes do not differ there."
    if all(point.shortfall is not None for point in sweep.points):
        return "No direction, added at its own length, brought the behaviour about on prompts that lack it."
    if not kls:
        return "The model's outputs were not finite under any candidate."
    if min(kls) > sweep.budget:
        return f"No candidate stayed within the KL budget of {sweep.budget:g}; the least KL was {min(kls):.3g}."
    if finalists and not any(finalist.coherent for finalist in finalists):
        return "Every finalist within the KL budget made too many replies empty, looping, garbled or all alike."
    if finalists and not any(finalist.coherent and finalist.answers for finalist in finalists):
        return (
            "Under every coherent finalist within the KL budget, too many replies stopped answering their prompts. "
            "If the behaviour is not to answer, set `steer.answering: false`."
        )
    return "The behaviour scorer gave no usable score for any candidate within the KL budget."


def _merit(finalist: Finalist) -> tuple[float, float]:
    """The larger gain wins, and then the smaller KL."""
    assert finalist.gain is not None
    assert finalist.kl is not None
    return finalist.gain, -finalist.kl


def _made_for(ctx: StageContext, model: Model) -> dict[str, Any]:
    """What an edit's file says of the model, and of how the model was run."""
    settings = model.settings
    first_token = model.encoder(ctx).tokenizer.bos_token_id if settings.bos else None
    stored = model.result.to_json()
    return {name: stored[name] for name in ("fingerprint", "layout", "dtype", "thinking", "sampling")} | {
        "system_prompt": bool(settings.system),
        "first_token": first_token,
        "template": model.result.chat_template,
    }


def save_edit(ctx: StageContext, folder: Path, edit: Edit, model: Model, fitted_on: Record | None) -> None:
    """Write an edit's file, with the signature of the model that it is for and the rows that it was fitted on."""
    from trimtab.model.signature import signature

    about = {"model": _made_for(ctx, model), FITTED_ON: fitted_on}
    edit.save(folder / EDIT_FILE, about, signature(model.engine(ctx).model))


@stage(Choice, role="fit")
def choice(
    ctx: StageContext,
    folder: Path,
    model: Model,
    sweep: Sweep,
    select: SelectSplit,
    neutral: SelectSplit,
    plan: Plan,
    tolerances: Tolerances,
    answering: Answering,
    answer_test: AnswerTest,
    least_room: float,
    unmatched: Sequence[str],
    gate: Gate | None,
    rows: WithFittedRows,
) -> ChoiceResult:
    """Freeze the finalist that gains most on generated text, of those that are coherent and still answer.

    `unmatched` holds a sentence if the scorer's pattern matches none of the data's positive replies.

    The gate is added to the edit last, so that the KL budget bounds the damage on the prompts where the gate fires.
    """
    trial = SelectTrial(CachedModel(ctx, model), select, neutral, plan)

    def nothing_chosen(finalists: list[Finalist], *reasons: str) -> ChoiceResult:
        saved = save_directions(folder, sweep.result.method, [])
        return ChoiceResult(**dict(saved), chosen=None, finalists=finalists, reason=" ".join(reasons))

    if no_room := why_there_is_no_room(trial, least_room):
        return nothing_chosen([], no_room, *unmatched)
    finalists = _finalists(trial, sweep, _Limits(tolerances, answering.result, answer_test))
    qualified = [finalist for finalist in finalists if finalist.qualifies]
    if not qualified:
        return nothing_chosen(finalists, _why_nothing_qualifies(sweep.result, finalists))
    if unmatched and not any(finalist.gain for finalist in finalists):
        return nothing_chosen(finalists, "No finalist changed the score on the select prompts.", *unmatched)

    best = max(qualified, key=_merit)
    direction = sweep.by_name[best.direction]
    edit = replace(plan.operation.edit(direction, best.strength), gate=gate)
    save_edit(ctx, folder, edit, model, rows.fitted_on.to_json())
    chosen = ChosenEdit(
        **dict(best),
        signed_strength=plan.operation.signed(direction, best.strength),
        edit=edit.identity,
        words=plan.operation.in_words(direction, best.strength),
    )
    saved = save_directions(folder, sweep.result.method, [direction])
    return ChoiceResult(**dict(saved), chosen=chosen, finalists=finalists, reason=None)
