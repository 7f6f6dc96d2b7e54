"""Find the strengths at which a learned edit keeps its KL budget on neutral prompts that it was not trained on."""

from functools import partial
from pathlib import Path

import numpy as np

from trimtab.kinds.steer.controls import Pool, matched
from trimtab.kinds.steer.learning import TrainedEdits
from trimtab.kinds.steer.plan import Plan
from trimtab.kinds.steer.sweep import Sweep, SweepResult, stored_sweep
from trimtab.kinds.steer.trial import SelectTrial
from trimtab.methods.search import Point
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import mean_interval

_MILDER = 0.8


def _upper_bounds(trial: SelectTrial, candidates: Pool) -> np.ndarray:
    """The upper end of each candidate's 95% interval of KL."""
    exchanges = trial.neutral_exchanges
    cases = zip(trial.neutral_cases, exchanges, strict=True)
    groups = [case.group for case, (_, reply) in cases for _ in reply.tokens]
    kls = trial.cached_model.kl(exchanges, [trial.operation.edit(*candidate) for candidate in candidates])
    return np.array([mean_interval(kl, groups).high if np.isfinite(kl).all() else np.nan for kl in kls])


def _points(trial: SelectTrial, trained: TrainedEdits, budget: float) -> list[Point]:
    """A learned edit's damage can fall on a few prompts, so the whole interval of its KL is held to the budget."""
    ((direction, strength),) = matched(trial, trained.candidates[:1], [budget], partial(_upper_bounds, trial))
    return trial.measure([(direction, strength), (direction, float(f"{_MILDER * strength:.3g}"))])


@stage(Sweep, role="fit")
def learned_sweep(
    ctx: StageContext,
    folder: Path,
    model: Model,
    trained: TrainedEdits,
    select: SelectSplit,
    neutral: SelectSplit,
    plan: Plan,
    budget: float,
) -> SweepResult:
    trial = SelectTrial(CachedModel(ctx, model), select, neutral, plan)
    points = _points(trial, trained, budget) if trained.candidates else []
    found = stored_sweep(
        folder, trial, points, method=trained.result.method, search="learned", budget=budget, finalists=1
    )
    return found.model_copy(update={"why_empty": trained.result.reason})
