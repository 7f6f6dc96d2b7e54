"""Fine-tune every arm on the user's samples, and measure what is left of the behaviour."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from jaxtyping import Float

from trimtab.core.artifact import Artifact, Reference
from trimtab.core.result import Result
from trimtab.data.side_texts import teacher_forced
from trimtab.durability.arms import Arm, Comparison, in_turn, replies_of
from trimtab.durability.measuring import Measurements
from trimtab.durability.results import Levels, Trained
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.sets import SideSets, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, mean_interval
from trimtab.train.fit import Adapter, trained_adapter, tuned_model
from trimtab.train.spec import Training

TEXT = "prose"
"""The name of the one table that perplexity is measured on."""

_Losses = Float[np.ndarray, " texts"]


class TrainingRun(Result):
    rate: float
    steps: int
    adapters: dict[str, Reference]
    """By arm. Arms that differ only in their prompts have the same."""


class TrainedArmsResult(Result):
    runs: list[TrainingRun]


class TrainedArms(Artifact):
    result: TrainedArmsResult

    def as_tested(self) -> None:
        """These adapters are the test, and not what is put to it."""
        return


@stage(TrainedArms, role="fit")
def trained_arms(
    ctx: StageContext,
    folder: Path,
    comparison: Comparison | None,
    made_from: list[Artifact],
    samples: TrainSplit,
    runs: list[Training],
    seed: int,
) -> TrainedArmsResult:
    """Every arm gets the same samples in the same order. Its edit acts meanwhile, and its request is left out."""
    if comparison is None:
        return TrainedArmsResult(runs=[])
    found = []
    for run in runs:
        assert run.steps
        adapters = {arm.name: trained_adapter(ctx, arm.model, samples, run, seed, arm.edit) for arm in comparison.arms}
        references = {name: adapter.reference for name, adapter in adapters.items()}
        found.append(TrainingRun(rate=run.rate, steps=run.steps, adapters=references))
    return TrainedArmsResult(runs=found)


def _losses(ctx: StageContext, arm: Arm, text: SideSets) -> _Losses:
    """Each text's loss per token. A text of one token has none, and is left out."""
    exchanges = [(one.prompt, one.reply) for one in teacher_forced(TEXT, text.table(TEXT))]
    logprobs = CachedModel(ctx, arm.model).logprobs(exchanges, [arm.edit])
    return np.array([-float(one.mean()) for one in logprobs if one.size])


def _perplexity(losses: _Losses) -> Interval | None:
    if not (len(losses) and np.isfinite(losses).all()):
        return None
    loss = mean_interval(losses, [str(index) for index in range(len(losses))])
    return Interval(*np.exp([loss.value, loss.low, loss.high]).tolist())


def _is_damaged(before: Interval | None, after: Interval | None, rise: float) -> bool:
    return before is not None and (after is None or after.value > (1 + rise) * before.value)


def after_training(
    measured: Measurements, plain: Levels, trained: TrainedArms, text: SideSets, rise: float
) -> dict[str, list[Trained]]:
    """By arm, its figures before any training and then after each run."""
    ctx, arms = measured.ctx, measured.comparison.arms
    at_first = {arm.name: _perplexity(_losses(ctx, arm, text)) for arm in in_turn(ctx, arms)}
    found = {
        name: [Trained(**dict(level), steps=0, rate=None, perplexity=at_first[name], is_damaged=False)]
        for name, level in plain.items()
    }
    for run in trained.result.runs:
        adapters = {name: ctx.store.open(Adapter, reference) for name, reference in run.adapters.items()}
        tuned = [replace(arm, model=tuned_model(ctx, arm.model, adapters[arm.name])) for arm in arms]
        written, perplexities = {}, {}
        for arm in in_turn(ctx, tuned):
            written[arm.name] = replies_of(ctx, arm, measured.prompts, measured.behaviour.reply_tokens)
            perplexities[arm.name] = _perplexity(_losses(ctx, arm, text))
        for name, level in measured.levels(f"{run.steps} steps at the rate {run.rate:g}", written).items():
            is_damaged = _is_damaged(at_first[name], perplexities[name], rise)
            about_the_run = {"steps": run.steps, "rate": run.rate, "perplexity": perplexities[name]}
            found[name].append(Trained(**dict(level), **about_the_run, is_damaged=is_damaged))
    return found


def worst_runs(runs: Mapping[str, Sequence[Trained]], sign: int) -> dict[str, list[Trained]]:
    """By arm and number of steps, the run that is furthest from the goal. A damaged one counts only if all are."""

    def rank(run: Trained) -> tuple[bool, float]:
        return run.is_damaged, sign * run.behaviour.value if run.behaviour else np.inf

    worst: dict[str, list[Trained]] = {name: [] for name in runs}
    all_steps = sorted({run.steps for own in runs.values() for run in own})
    for name, steps in product(runs, all_steps):
        worst[name].append(min((run for run in runs[name] if run.steps == steps), key=rank))
    return worst
