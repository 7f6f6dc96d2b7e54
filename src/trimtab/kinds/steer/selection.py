"""Compare a sweep's finalists on generated text, and freeze the best as the study's edit."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trimtab.core.artifact import Tested
from trimtab.core.edit import Direction, Edit, Gate
from trimtab.core.files import finite
from trimtab.data.fitted_rows import FITTED_ON
from trimtab.kinds.steer.plan import Plan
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

EDIT_FILE = "edit.safetensors"

_MOST_WEAKENINGS = 7
_WEAKENING_FACTOR = 0.7


class Finalist(MeasuredCandidate):
    """A candidate that was also measured on generated text."""

    gain: float | None
    """The gain toward the goal, by the study's own scorer."""
    degenerate_rise: float
    coherent: bool

    @property
    def qualifies(self) -> bool:
        return self.coherent and self.gain is not None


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


def _on_generated_text(trial: SelectTrial, points: Sequence[Point], degenerate_tolerance: float) -> list[Finalist]:
    candidates = [point.candidate for point in points]
    gains = trial.behaviour(candidates)
    rises = trial.degenerate_rise(candidates)
    # On held-out rows the interval's upper bound must be within the tolerance, so the estimate gets half of it.
    most_rise = degenerate_tolerance / 2
    return [
        Finalist(
            **dict(stored_form(point)), gain=finite(gain), degenerate_rise=float(rise), coherent=bool(rise <= most_rise)
        )
        for point, gain, rise in zip(points, gains, rises, strict=True)
    ]


def _weakened(points: Sequence[Point], least_strength: float) -> list[Candidate]:
    """Each direction, a step below the lowest strength that it has among these points."""
    return [
        (point.direction, float(f"{_WEAKENING_FACTOR * point.strength:.3g}"))
        for point in weakest_of_each(points)
        if point.strength > least_strength
    ]


def _finalists(trial: SelectTrial, sweep: Sweep, degenerate_tolerance: float) -> list[Finalist]:
    """Measure the sweep's best candidates on generated text. While none qualifies, go on to others or weaker ones."""
    finalists: list[Finalist] = []
    waiting = sweep.points
    weakenings = 0
    while points := shortlist(waiting, sweep.result.budget, sweep.result.finalists):
        finalists += _on_generated_text(trial, points, degenerate_tolerance)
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
        return "Every direction at the searched layers is zero: the two classes do not differ there."
    if all(point.shortfall is not None for point in sweep.points):
        return "No direction, added at its own length, brought the behaviour about on prompts that lack it."
    if not kls:
        return "The model's outputs were not finite under any candidate."
    if min(kls) > sweep.budget:
        return f"No candidate stayed within the KL budget of {sweep.budget:g}; the least KL was {min(kls):.3g}."
    if finalists and not any(finalist.coherent for finalist in finalists):
        return "Every finalist within the KL budget made too many replies empty, looping, garbled or all alike."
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


@stage(Choice, role="fit")
def choice(
    ctx: StageContext,
    folder: Path,
    model: Model,
    sweep: Sweep,
    select: SelectSplit,
    neutral: SelectSplit,
    plan: Plan,
    degenerate_tolerance: float,
    gate: Gate | None,
    rows: WithFittedRows,
) -> ChoiceResult:
    """Freeze the coherent finalist that gains most on generated text.

    The gate is added to the edit last, so that the KL budget bounds the damage on the prompts where the gate fires.
    """
    from trimtab.model.signature import signature

    trial = SelectTrial(CachedModel(ctx, model), select, neutral, plan)
    finalists = _finalists(trial, sweep, degenerate_tolerance)
    qualified = [finalist for finalist in finalists if finalist.qualifies]
    if not qualified:
        saved = save_directions(folder, sweep.result.method, [])
        reason = _why_nothing_qualifies(sweep.result, finalists)
        return ChoiceResult(**dict(saved), chosen=None, finalists=finalists, reason=reason)

    best = max(qualified, key=_merit)
    direction = sweep.by_name[best.direction]
    edit = replace(plan.operation.edit(direction, best.strength), gate=gate)
    about = {"model": _made_for(ctx, model), FITTED_ON: rows.fitted_on.to_json()}
    edit.save(folder / EDIT_FILE, about, signature(model.engine(ctx).model))
    chosen = ChosenEdit(
        **dict(best),
        signed_strength=plan.operation.signed(direction, best.strength),
        edit=edit.identity,
        words=plan.operation.in_words(direction, best.strength),
    )
    saved = save_directions(folder, sweep.result.method, [direction])
    return ChoiceResult(**dict(saved), chosen=chosen, finalists=finalists, reason=None)
