"""All that happens once the edit is frozen: outputs, scores and the verdict."""

from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from trimtab.assets import metadata
from trimtab.assets.graph import Run, steered, step
from trimtab.assets.persona import marking_of
from trimtab.core.artifact import Artifact
from trimtab.evaluate import nights as nightly
from trimtab.evaluate.arms import Outputs, margin_of
from trimtab.kinds.steer import heldout, scoring
from trimtab.kinds.steer import screening as screening_stage
from trimtab.kinds.steer import side_outputs as side_stage
from trimtab.kinds.steer import verdict as verdict_stage
from trimtab.kinds.steer.controls import Placebos
from trimtab.kinds.steer.scoring import Scores
from trimtab.kinds.steer.selection import Choice
from trimtab.kinds.steer.verdict import Regression, Rules, Verdict
from trimtab.stages.model import Model, checkpoint
from trimtab.stages.plan import Scoring
from trimtab.stages.sets import HeldoutSplit, SideSets
from trimtab.stats.scores import EDIT_ARM
from trimtab.study.schema import Study


def heldout_prompts(study: Study, split: HeldoutSplit) -> list[str]:
    return [case.prompt.text for case in split.cases(study.steering.sign, study.steering.sizes.heldout_prompts)]


def rules_of(study: Study) -> Rules:
    steer = study.steering
    regressions = {
        f"regression.{name}": Regression(s.tolerance, s.worse) for name, s in study.evaluate.regressions.items()
    }
    return Rules(steer.sign, steer.kl_budget * steer.tolerances.kl, steer.tolerances.degenerate, regressions)


def _replies(outputs: Outputs) -> dict[str, Any]:
    edited = outputs.replies.filter(pl.col("arm") == EDIT_ARM).select("set", "prompt", "reply", "flaw")
    return {"replies": outputs.facts["replies"], "edited_replies": metadata.table(edited.head(8).to_dicts())}


def _means(scores: Scores) -> dict[str, Any]:
    edited = scores.table.filter(pl.col("arm") == EDIT_ARM)
    means = edited.group_by("set", "metric", maintain_order=True).agg(mean=pl.col("value").mean())
    return {"dagster/row_count": scores.table.height, "edited_model": metadata.table(means.to_dicts(), 50)}


@step(wanted=steered, gpu=True, show=_replies)
def heldout_outputs(
    run: Run,
    model: Model,
    choice: Choice,
    placebos: Placebos,
    heldout_split: HeldoutSplit,
    neutral_heldout: HeldoutSplit,
) -> Outputs:
    """Replies and KL on held-out prompts, from the original model, the edit and every control."""
    steer, assignment = run.study.steering, marking_of(run, heldout_split)
    if run.ctx.may_build and (chosen := choice.chosen):  # Logged first, so that a look that crashes still counts.
        look = (chosen["edit"], chosen["layer"], chosen["signed_strength"], heldout_prompts(run.study, heldout_split))
        run.resources.home.heldout_log.record(run.file.name, *look)
    return heldout.heldout_outputs(
        run.ctx,
        model,
        choice,
        placebos,
        heldout_split,
        neutral_heldout,
        steer.sign,
        steer.sizes,
        margin_of(assignment.final),
        assignment.margins,
        steer.ask,
        run.study.evaluate.rewordings,
    )


@step(wanted=steered, gpu=True, show=_replies)
def side_outputs(run: Run, model: Model, choice: Choice, side_sets: SideSets, heldout_split: HeldoutSplit) -> Outputs:
    """The original and the edited model on the side sets."""
    exams = marking_of(run, heldout_split).exams(side_sets)
    return side_stage.side_outputs(run.ctx, model, choice, side_sets, exams, run.study.steering.sizes.reply_tokens)


@step(wanted=steered, gpu=True, show=_means)
def scores(
    run: Run,
    heldout_outputs: Outputs,
    dose_response: Outputs,
    side_outputs: Outputs,
    side_sets: SideSets,
    heldout_split: HeldoutSplit,
) -> Scores:
    """One long table of set, example, group, arm, metric and value. Every statistic is read from it."""
    scorers = marking_of(run, heldout_split).pinned(run.ctx, side_sets)
    inputs = (heldout_outputs, dose_response, side_outputs, side_sets, scorers, run.study.steering.sign)
    return scoring.latest_scores(run.ctx, partial(scoring.scores, run.ctx, *inputs))


@step(wanted=steered, show=metadata.facts("verdict", "placebo_p", tables=["gates"]))
def verdict(run: Run, choice: Choice, scores: Scores) -> Verdict:
    """Supported, not supported, inconclusive or nothing qualifies, with the reasons."""
    return verdict_stage.verdict(run.ctx, choice, scores, rules_of(run.study))


@step(wanted=steered, gpu=True)
def canary(run: Run, model: Model, choice: Choice, scores: Scores, heldout_split: HeldoutSplit) -> Artifact:
    """A few replies' log-probabilities and scores. Each night measures them afresh, to catch drift."""
    final = Scoring.of(run.ctx, marking_of(run, heldout_split).final)
    return nightly.canary(run.ctx, model, choice, scores, final)


@step(gpu=True, wanted=lambda study: bool(study.screen), show=metadata.facts(tables=["checkpoints"]))
def screening(run: Run, model: Model, choice: Choice, side_sets: SideSets, heldout_split: HeldoutSplit) -> Artifact:
    """How far each fine-tuning sample would push the trait, and how far each checkpoint has moved."""
    assert run.study.screen
    names, tokens = run.study.screen.checkpoints, run.study.steering.sizes.reply_tokens
    checkpoints = [checkpoint(run.ctx, model, run.study.model, name) for name in names]
    shown = [Path(name).name if Path(name).is_absolute() else name for name in names]
    return screening_stage.screening(run.ctx, model, choice, side_sets, heldout_split, checkpoints, shown, tokens)
