"""Test the frozen edit without held-out rows: at other strengths, and on other samples of the training groups."""

from pathlib import Path

from trimtab.core.result import Result
from trimtab.evaluate.arms import ArmRunner, Outputs, OutputsResult, margin_of
from trimtab.kinds.steer.plan import Plan
from trimtab.kinds.steer.selection import Choice
from trimtab.kinds.steer.trial import SelectTrial
from trimtab.methods.extractors import EXTRACTORS
from trimtab.methods.stability import refit_cosine
from trimtab.stages.activations import Activations
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval

DOSE = "dose"
"""The name of the dose-response set in the table of scores."""

UNEDITED = "0"
"""The name of its arm whose strength is zero."""

_MULTIPLES_OF_THE_STRENGTH = (-3, -2, -1, 0, 0.5, 1, 1.5, 2, 3, 5)


@stage(Outputs, role="prepare")
def dose_response(
    ctx: StageContext,
    folder: Path,
    model: Model,
    choice: Choice,
    select: SelectSplit,
    neutral: SelectSplit,
    plan: Plan,
) -> OutputsResult:
    """Run the chosen direction at other strengths. Each arm's name is its signed strength.

    It uses the select split, so that the curve cannot be used to tune the strength on held-out rows.
    """
    trial = SelectTrial(CachedModel(ctx, model), select, neutral, plan)
    runner = ArmRunner(trial.cached_model, plan.sizes.reply_limit)
    if choice.chosen is None:
        return runner.save(folder)
    arms = {}
    for multiple in _MULTIPLES_OF_THE_STRENGTH:
        strength = multiple * choice.chosen.strength
        signed = plan.operation.signed(choice.direction, strength) + 0.0  # Adding zero turns -0.0 into 0.0.
        arms[f"{signed:.4g}"] = plan.operation.edit(choice.direction, strength)
    few = plan.sizes.race_prompts
    runner.run(DOSE, trial.cases[: 2 * few], arms, [None, margin_of(plan.behaviour.scorer)])
    runner.measure_kl(DOSE, trial.neutral_cases[:few], trial.neutral_exchanges[:few], arms)
    return runner.save(folder)


class Stability(Result):
    cosine: Interval | None
    """Between the chosen direction and its refits. It is measured only for a single vector fitted at one place."""


@stage(role="fit")
def stability(
    ctx: StageContext, folder: Path, train: TrainSplit, activations: Activations, choice: Choice, seed: int
) -> Stability:
    if choice.chosen is None:
        return Stability(cosine=None)
    direction = choice.direction
    if direction.vector.ndim > 1 or direction.profile:
        return Stability(cosine=None)
    contrast = activations.contrast(direction.layer, direction.position)
    groups = train.rows["group"].to_list()
    return Stability(cosine=refit_cosine(EXTRACTORS[choice.result.method], contrast, groups, seed))
