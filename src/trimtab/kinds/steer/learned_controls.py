"""What a learned edit is compared with: its trained placebos, and the untrained edit and the prompts at equal KL."""

from pathlib import Path

from trimtab.evaluate.arms import ASK_ARMS, PLACEBO, RESCALED, UNTRAINED, ArmRole
from trimtab.kinds.steer.controls import LEAST_KL, Placebos, PlacebosResult, Pool, matched, numbered, save_arms, winners
from trimtab.kinds.steer.learning import TrainedEdits, TrainingSummary
from trimtab.kinds.steer.plan import Plan
from trimtab.kinds.steer.selection import Choice
from trimtab.kinds.steer.sweep import Sweep
from trimtab.kinds.steer.trial import SelectTrial
from trimtab.methods.search import Candidate
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext


def _in_words(training: TrainingSummary, strengths: int) -> str:
    pairs = "pairs of two replies that are both from the unwanted side"
    if training.pairs_were_written:
        pairs = "replies that were written under its own random direction"
    return (
        f"{training.placebo_starts} It was then trained beside the edit, with the same parameters, steps and KL "
        f"budget, on {pairs}. Last, it was tried at the KL of each of the edit's {strengths} finalists, and kept the "
        "best."
    )


def _at_the_kl_of_asking(trial: SelectTrial, edit: Candidate, request: str) -> dict[str, Candidate]:
    """A prompt has no strength to turn, so it is the edit that is scaled to make their KL equal."""
    exchanges = trial.neutral_exchanges
    asking = [[prompt.told(request, where) for prompt, _ in exchanges] for where in ASK_ARMS.values()]
    targets = trial.cached_model.reworded_kl(exchanges, asking).mean(axis=1).clip(min=LEAST_KL).tolist()
    scaled = matched(trial, [edit] * len(targets), targets, trial.kl)
    return {f"edit, at the KL of being {arm}": candidate for arm, candidate in zip(ASK_ARMS, scaled, strict=True)}


@stage(Placebos, role="fit", name="placebos")
def learned_placebos(
    ctx: StageContext,
    folder: Path,
    model: Model,
    trained: TrainedEdits,
    sweep: Sweep,
    choice: Choice,
    select: SelectSplit,
    neutral: SelectSplit,
    plan: Plan,
    ask: str | None,
    count: int,
    seed: int,
) -> PlacebosResult:
    """`sweep` is that of the untrained directions. `count` and `seed` name the draw for the held-out log."""
    chosen, training = choice.chosen, trained.result.training
    if chosen is None or training is None:
        return PlacebosResult(arms={}, search=None)
    trial = SelectTrial(CachedModel(ctx, model), select, neutral, plan)
    pools: list[Pool] = [[placebo] for placebo in trained.candidates[1:]]
    assert len(pools) == count
    targets = [max(finalist.kl or 0, LEAST_KL) for finalist in choice.result.finalists]
    start = (sweep.by_name[training.start.direction], training.start.strength)
    (untrained,) = matched(trial, [start], [max(chosen.kl, LEAST_KL)], trial.kl)

    arms: dict[ArmRole, dict[str, Candidate]] = {
        PLACEBO: numbered(winners(trial, pools, targets)),
        UNTRAINED: {f"untrained {sweep.result.method.replace('_', ' ')}": untrained},
    }
    if ask:
        arms[RESCALED] = _at_the_kl_of_asking(trial, (choice.direction, chosen.strength), ask)
    files = save_arms(folder, arms, plan.operation, choice.edit.gate)
    return PlacebosResult(arms=files, search=_in_words(training, len(targets)), seed=seed)
