"""Test a model's predictions, the probes and the edit on held-out sequences."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl
from jaxtyping import Int

from trimtab.core.edit import ORIGINAL
from trimtab.core.errors import BadInput
from trimtab.display.figures import rate
from trimtab.evaluate.canary import Canary
from trimtab.kinds.world.accuracy import BySequence, Reading, mean_over, reading_criteria, reading_of
from trimtab.kinds.world.changes import cases_of
from trimtab.kinds.world.choice import EditChoice
from trimtab.kinds.world.fit import WorldProbes
from trimtab.kinds.world.intervention import errors_off_and_on, judge_edit
from trimtab.kinds.world.results import WorldHeadline, WorldVerdict
from trimtab.kinds.world.sample import FirstTokens, Sample
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, SelectSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval
from trimtab.stats.scores import ORIGINAL_ARM, SCORES_FILE, table_of
from trimtab.stats.verdict import Criterion, at_least, judged
from trimtab.train.pretraining import Weights

_CANARY_STEPS = 100


def _valid_share(sample: Sample, predicted: Int[np.ndarray, " steps"], first: FirstTokens) -> BySequence:
    """How often the predicted token begins a valid step, where the valid steps are given."""
    valid = [first.of(one.valid_after(step + 1)) for one in sample.sequences for step in range(len(one.steps))]
    right = np.array([token in tokens for token, tokens in zip(predicted.tolist(), valid, strict=True)])
    return sample.share_by_sequence(right, np.array([bool(tokens) for tokens in valid]))


def _validity_criterion(valid: Interval | None, least: float) -> Criterion:
    if valid is None:
        raise BadInput("`world.least_valid` needs the valid steps under `next`, and no held-out sequence has them.")
    reason = f"The model's likeliest next step is valid {rate(valid)} of the time, and must be at least {least:.1%}."
    return Criterion("Valid steps", at_least(valid, least), reason)


def _scores(sample: Sample, readings: Sequence[Reading], valid_share: BySequence) -> pl.DataFrame:
    """Each sequence's share of valid predictions, and the accuracy of each probe and control on it."""
    columns = {(ORIGINAL_ARM, "valid"): valid_share}
    for reading in readings:
        arms = {form: one.scored for form, one in reading.trained.items()}
        arms |= {f"untrained_{form}": one.scored for form, one in reading.untrained.items()}
        arms["commonest"] = reading.commonest
        columns |= {(arm, f"accuracy.{reading.name}"): values for arm, values in arms.items()}
    return table_of(
        ("heldout", example, group, arm, metric, 0, value)
        for (arm, metric), values in columns.items()
        for example, group, value in zip(sample.ids, sample.groups, values.tolist(), strict=True)
    )


def _remarks(choice: EditChoice, first: FirstTokens) -> list[str]:
    remarks = []
    if not choice.result.settings:
        remarks.append("The sequences have no `changes`, so this does not show that the model uses the state.")
    if (steps := len(first.by_step)) > (tokens := len(set(first.by_step.values()))):
        remarks.append(f"{steps} next steps begin with only {tokens} tokens. Those that begin alike count as one.")
    return remarks


@stage(role="evaluate")
def world_verdict(
    ctx: StageContext,
    folder: Path,
    model: Model,
    weights: Weights | None,
    probes: WorldProbes,
    untrained_probes: WorldProbes,
    choice: EditChoice,
    heldout: HeldoutSplit,
    most_steps: int,
    most_changes: int,
    least_valid: float | None,
) -> WorldVerdict:
    from trimtab.kinds.world.arms import Arms
    from trimtab.kinds.world.passes import likeliest_tokens, states_after_steps

    encoder = model.encoder(ctx)
    sample, first = Sample.of(heldout.rows, encoder, most_steps), FirstTokens(encoder)
    untrained_layers = sorted({one.layer for one in untrained_probes.result.probes})
    untrained_states = states_after_steps(model.engine(ctx, untrained=True), sample.encoded, untrained_layers)
    engine = model.engine(ctx)
    layers = sorted({model.depth, *(one.layer for one in probes.result.probes)})
    states = states_after_steps(engine, sample.encoded, layers)

    valid_share = _valid_share(sample, likeliest_tokens(engine, states[model.depth], 1)[:, 0], first)
    valid = None if np.isnan(valid_share).all() else mean_over(valid_share, sample.groups)
    criteria = [_validity_criterion(valid, least_valid)] if least_valid else []

    readings = [
        reading_of(one.name, sample, (probes, states), (untrained_probes, untrained_states), str(engine.device))
        for one in probes.result.labellings
    ]
    criteria += reading_criteria(readings, sample.groups)
    groups = len(set(np.array(sample.groups)[~np.isnan(readings[0].linear)]))

    edit = None
    if settings := choice.result.settings:
        cases = cases_of(sample, probes.result.labellings[0], first, most_changes)
        if not cases:
            raise BadInput(
                "The held-out sequences that were read have no change to test the edit on. Raise `world.most_steps`, "
                "or give more sequences a change."
            )
        drawn = choice.record["arguments"]
        arms = Arms(engine, probes, drawn["placebos"], drawn["seed"])
        edit, edit_criteria = judge_edit(errors_off_and_on(arms, cases, settings), cases, settings)
        criteria += edit_criteria
        groups = min(groups, len({case.group for case in cases}))

    _scores(sample, readings, valid_share).write_parquet(folder / SCORES_FILE)
    labellings = [reading.summary(sample.groups) for reading in readings]
    headline = WorldHeadline(
        valid=valid,
        accuracy=labellings[0].linear.accuracy,
        labellings=labellings,
        edit=edit,
        trained_model=weights.reference.place if weights else None,
    )
    outcome, criteria = judged(criteria, groups, by_chance=[criterion.name for criterion in criteria])
    return WorldVerdict(
        outcome=outcome,
        criteria=criteria,
        headline=headline,
        remarks=_remarks(choice, first),
        figure=headline.accuracy.value,
        sequences=len(sample.sequences),
    )


@stage(role="prepare")
def world_canary(ctx: StageContext, folder: Path, model: Model, select: SelectSplit) -> Canary:
    from trimtab.backends.exact.scoring import logprobs

    engine = model.engine(ctx)
    sample = Sample.of(select.rows, engine.encoder, _CANARY_STEPS)
    return Canary(logprobs=logprobs(engine, [one.tokens for one in sample.encoded], [ORIGINAL])[0].tolist())
