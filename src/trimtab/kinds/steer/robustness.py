"""Look around the frozen edit without held-out rows: other strengths, and other samples of the training groups."""

from dataclasses import asdict
from pathlib import Path

from trimtab.core.artifact import Artifact
from trimtab.core.files import Record
from trimtab.evaluate.arms import ArmRunner, Outputs, margin_of
from trimtab.kinds.steer.plan import Plan
from trimtab.kinds.steer.selection import Choice
from trimtab.kinds.steer.trial import SelectTrial
from trimtab.methods.extractors import EXTRACTORS
from trimtab.methods.stability import stability as refit_cosine
from trimtab.stages.activations import Activations
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

DOSE = "dose"

_MULTIPLES = (-3, -2, -1, 0, 0.5, 1, 1.5, 2, 3, 5)


# TODO(redesign) @stage(Outputs, version=0)
def dose_response(
    ctx: StageContext,
    folder: Path,
    model: Model,
    choice: Choice,
    select: SelectSplit,
    neutral: SelectSplit,
    plan: Plan,
) -> Record:
    """On the select split, so that the curve cannot be used to tune on held-out rows. An arm's name is its strength."""
    trial = SelectTrial(CachedModel(ctx, model), select, neutral, plan)
    runner = ArmRunner(trial.cached_model, plan.sizes.reply_tokens)
    if chosen := choice.chosen:
        operation, direction = plan.operation, choice.direction
        strengths = [multiple * chosen["strength"] for multiple in _MULTIPLES]
        arms = {
            f"{operation.signed(direction, strength) + 0.0:.4g}": operation.edit(direction, strength)
            for strength in strengths
        }
        few = plan.sizes.race_prompts
        runner.examine(DOSE, trial.cases[: 2 * few], arms, [None, margin_of(plan.behaviour.scorer)])
        runner.damage(DOSE, trial.neutral_cases[:few], trial.neutral_replies[:few], arms)
    return runner.save(folder)


class Stability(Artifact):
    pass


# TODO(redesign) @stage(Stability, version=0)
def stability(
    ctx: StageContext,
    folder: Path,
    train: TrainSplit,
    activations: Activations,
    choice: Choice,
    seed: int,
) -> Record:
    """Of a single vector that was fitted at one place."""
    if not choice.chosen or (direction := choice.direction).vector.ndim > 1 or direction.profile:
        return {"cosine": None}
    contrast = activations.contrast(direction.layer, direction.position)
    cosine = refit_cosine(EXTRACTORS[choice.facts["method"]], contrast, train.rows["group"].to_list(), seed)
    return {"cosine": cosine and asdict(cosine)}
