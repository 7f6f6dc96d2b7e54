"""Test erasers on held-out rows, where the activations were recorded from any network."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from trimtab.core.errors import BadInput
from trimtab.core.result import Result
from trimtab.data.recording_file import LOSS
from trimtab.evaluate.probe_dataset import ProbeDataset
from trimtab.evaluate.probe_device import fitting_device
from trimtab.graph.asset import Asset
from trimtab.graph.replay import Comparison, Replay
from trimtab.kinds.erase.controls import random_steps, scaled_up
from trimtab.kinds.erase.evaluate import (
    EraseHeadline,
    EraserScores,
    EraseVerdict,
    Freshness,
    the_deciding_eraser,
    verdict_of,
)
from trimtab.kinds.erase.fit import Erasers
from trimtab.kinds.erase.loss import Losses
from trimtab.kinds.erase.spec import Erasing
from trimtab.kinds.probe.fit import Probes
from trimtab.methods.erasers import Erasure
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.recorded import Network, RecordedActivations, Recording
from trimtab.stages.sets import HeldoutSplit, SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.verdict import Criterion, judged


def require_a_loss(model: Network, recording: Recording) -> None:
    if not model.is_only_arrays and LOSS not in recording:
        raise BadInput("`erase` measures the network's loss, so give `trimtab.probe_network` its `correct_outputs`.")


def _verdict_without_a_network(freshness: Freshness, spec: Erasing, layer: int, groups: int) -> EraseVerdict:
    """Arrays show whether the concept is gone. They cannot show that it was used, so nothing is ever supported."""
    is_erased = freshness.criterion(spec.method)
    no_loss = Criterion("Loss", "unclear", "There are only arrays, so no network's loss can be measured.")
    outcome, criteria = judged([is_erased, no_loss], groups, by_chance=[is_erased.name])
    fits = freshness.fits.items()
    return EraseVerdict(
        outcome=outcome,
        criteria=criteria,
        headline=EraseHeadline(layer=layer, method=spec.method, loss=None, p=None),
        remarks=["To test whether a network uses the concept, give the network to `trimtab.probe_network`."],
        method=spec.method,
        methods={name: EraserScores(**dict(fit), fresh=freshness.scores[name], loss=None) for name, fit in fits},
        chance=freshness.chance,
        loss_before=None,
        random=[],
        p=None,
        examples=0,
        continuations=False,
    )


@stage(Arrays, role="evaluate", tests=the_deciding_eraser)
def network_losses(
    ctx: StageContext,
    folder: Path,
    model: Network,
    probes: Probes,
    erasers: Erasers,
    train: TrainSplit,
    activations: RecordedActivations,
    heldout: HeldoutSplit,
    heldout_activations: RecordedActivations,
    spec: Erasing,
    seed: int,
) -> Result:
    """The network's loss on some held-out examples. This is the one stage that needs the network itself.

    It is measured with nothing erased, under each eraser and each control, and with the norms held.
    """
    from trimtab.backends.network_erasure import change_sizes, losses_under, losses_with_norms_held

    if model.is_only_arrays:
        return keep(folder)
    runnable = heldout_activations.recording.runnable
    rows = heldout_activations.rows[ProbeDataset(heldout.rows, probes.task, limit=spec.examples).kept]
    layer = model.layers[probes.chosen.layer]
    by_method = {method: erasers.edit(method).steps[0] for method in erasers.result.methods}
    deciding = by_method[spec.method]
    fitted_on = probes.training(train, activations)
    random = random_steps(fitted_on, probes.site, len(deciding.read), spec.random, seed, fitting_device(ctx, model))
    eraser_size, *sizes = change_sizes(runnable, rows, layer, [deciding, *random]).tolist()
    controls = ctx.progress.track(scaled_up(random, sizes, eraser_size), "Erasing random subspaces")
    return keep(
        folder,
        original=losses_under(runnable, rows, layer, None),
        controls=np.stack([losses_under(runnable, rows, layer, step) for step in controls]),
        held=losses_with_norms_held(runnable, rows, layer, deciding),
        **{method: losses_under(runnable, rows, layer, step) for method, step in by_method.items()},
    )


@stage(role="evaluate", tests=the_deciding_eraser)
def recorded_erase_verdict(
    ctx: StageContext,
    folder: Path,
    model: Network,
    probes: Probes,
    erasers: Erasers,
    losses: Arrays,
    select: SelectSplit,
    select_activations: RecordedActivations,
    heldout: HeldoutSplit,
    heldout_activations: RecordedActivations,
    spec: Erasing,
) -> EraseVerdict:
    """The criteria are those for a language model, on the loss that the network has against its correct outputs."""
    layer = probes.chosen.layer
    select_rows = ProbeDataset(select.rows, probes.task, select_activations)
    heldout_rows = ProbeDataset(heldout.rows, probes.task, heldout_activations)
    freshness = Freshness.of(ctx, model, probes, erasers, select_rows, heldout_rows)
    if model.is_only_arrays:
        return _verdict_without_a_network(freshness, spec, layer, len(set(heldout_rows.groups)))

    original, groups = losses["original"], replace(heldout_rows, limit=spec.examples).groups

    def beside_the_original(*erased: np.ndarray) -> Losses:
        return Losses(original, np.nan_to_num(np.vstack(erased) - original, nan=np.inf, posinf=np.inf), groups)

    rises = beside_the_original(*(losses[method] for method in freshness.fits), losses["controls"])
    held_rise = beside_the_original(losses["held"]).mean_rise(0)
    return verdict_of(freshness, rises, held_rise, spec, layer, unit="per example")


def eraser_fitted_again(replay: Replay, erasers: Asset[Erasers], method: str) -> Iterator[Comparison]:
    """A replay takes the losses as stored, so it checks that the eraser which they were measured under is the same."""
    before, after = (fitted.erasure(method) for fitted in (replay.stored(erasers), replay.again(erasers)))

    def product(one: Erasure, other: Erasure) -> float:
        """The inner product of the two erasers' matrices, which are too large to write out."""
        return float(np.sum((one.write @ other.write.T) * (one.read @ other.read.T)))

    has_its_width = before.centre.shape == after.centre.shape
    cosine = product(before, after) / np.sqrt(product(before, before) * product(after, after)) if has_its_width else 0
    statement = (
        "A replay cannot run the network, so any losses were taken as stored. Their eraser has a cosine of "
        f"{cosine:.4f} with one that was fitted again."
    )
    yield Comparison("eraser", 1.0, float(cosine), bool(1 - cosine <= replay.tolerances.cosine), statement)
