"""Test the chosen probe on held-out rows, beside its controls."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trimtab.core.files import finite
from trimtab.display.figures import interval
from trimtab.evaluate.probe_dataset import ProbeDataset
from trimtab.evaluate.probe_device import fitting_device
from trimtab.evaluate.probe_length import LengthControl, StoredLengthProbe, length_control
from trimtab.evaluate.probe_scores import output_lines, probe_criteria
from trimtab.kinds.probe.controls import Controls, why_no_untrained_baseline
from trimtab.kinds.probe.fit import Probes
from trimtab.kinds.probe.verdict import (
    Baseline,
    NonlinearScore,
    Points,
    ProbeHeadline,
    ProbeVerdict,
    Selectivity,
    SelectScore,
)
from trimtab.methods.probes import Labelled, Outputs
from trimtab.stages.activations import Activations
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, placebo_p
from trimtab.stats.scores import SCORES_FILE, table_of
from trimtab.stats.verdict import judged

_POINTS_DRAWN = 600


def _points(fitting: Labelled, testing: Labelled, outputs: Outputs) -> Points:
    """A sample of the held-out examples, on the first two principal components of the train split."""
    from sklearn.decomposition import PCA

    sample = np.random.default_rng(0).permutation(len(outputs))[:_POINTS_DRAWN]
    features_vary = np.ptp(fitting.features, axis=0).any()
    if fitting.features.shape[1] == 1:
        components = np.pad(testing.features[sample], [(0, 0), (0, 1)])
    elif features_vary:
        components = PCA(2, random_state=0).fit(fitting.features).transform(testing.features[sample])
    else:
        components = np.zeros((len(sample), 2))
    targets_are_numbers = testing.targets.ndim == 2
    return Points(
        pca=components.round(3).tolist(),
        targets=testing.targets[sample].round(3).tolist(),
        outputs=outputs[sample].round(3).tolist() if targets_are_numbers else [],
    )


def _remark_on_controls(
    score: Interval | None, chance: float, nonlinear: NonlinearScore, baselines: Sequence[Baseline]
) -> str | None:
    """What the MLP says about a probe that failed, or what the baselines say about one that did not."""
    if score and nonlinear.score and score.low <= chance:
        if nonlinear.score.low > max(chance, score.value):
            reached = interval(nonlinear.score)
            return f"The concept is there but not linear: an MLP at layer {nonlinear.layer} reaches {reached}."
        return "No probe finds the concept, linear or not."
    as_good = [baseline.name for baseline in baselines if baseline.gain and baseline.gain.low <= 0]
    if as_good:
        return f"The probe does no better than one on {', or on '.join(as_good)}. The model need not have learned this."
    return None


def _headline(probes: Probes, score: Interval | None, p: float, layer_names: Sequence[str]) -> ProbeHeadline:
    name_of = dict(enumerate(layer_names))
    layers = [
        SelectScore(layer=one.layer, name=name_of.get(one.layer), position=one.position, score=one.score)
        for one in probes.result.curve
    ]
    layer = probes.chosen.layer
    return ProbeHeadline(
        layer=layer, name=name_of.get(layer), metric=probes.task.metric, score=score, p=p, layers=layers
    )


def verdict_of(
    folder: Path,
    controls: Controls,
    permutations: int,
    baselines: list[Baseline],
    selectivity: list[Selectivity],
    *,
    length: LengthControl | None = None,
    remark: str | None = None,
    layer_names: Sequence[str] = (),
) -> ProbeVerdict:
    """Judge the chosen probe beside the controls that every probe has, and those that its data allows.

    Each held-out example's score is written to the folder.
    """
    probes, heldout, score = controls.probes, controls.heldout, controls.score
    table_of(output_lines("heldout", "probe", heldout, controls.outputs)).write_parquet(folder / SCORES_FILE)
    chance = float(probes.task.chance(heldout.targets))
    nonlinear = controls.nonlinear()
    permuted_scores = controls.permuted_scores(controls.fitting, controls.testing, permutations)
    p = placebo_p(score.value, permuted_scores) if score else 1.0

    criteria = probe_criteria(heldout, score, p, permutations, "probes fitted to permuted labels")
    if length:
        criteria.append(length.criterion)
    groups = len(set(heldout.groups))
    outcome, criteria = judged(criteria, groups, by_chance=[criterion.name for criterion in criteria])
    remarks = [length.remark if length else None, _remark_on_controls(score, chance, nonlinear, baselines), remark]
    return ProbeVerdict(
        outcome=outcome,
        criteria=criteria,
        headline=_headline(probes, score, p, layer_names),
        remarks=list(filter(None, remarks)),
        figure=score.value if score else None,
        score=score,
        chance=chance,
        p=p,
        permuted=[finite(permuted) for permuted in permuted_scores],
        mlp=nonlinear,
        selectivity=selectivity,
        compression=controls.compression(controls.fitting, probes.chosen.penalty),
        baselines=baselines,
        length=length.comparison if length else None,
        points=_points(controls.fitting, controls.testing, controls.outputs),
    )


@stage(role="evaluate")
def probe_verdict(
    ctx: StageContext,
    folder: Path,
    model: Model,
    probes: Probes,
    length_probe: StoredLengthProbe,
    train: TrainSplit,
    activations: Activations,
    select: SelectSplit,
    heldout: HeldoutSplit,
    heldout_activations: Activations,
    permutations: int,
    seed: int,
) -> ProbeVerdict:
    """The probe is supported if it beats chance, probes that were fitted to permuted labels, and text length."""
    train_rows = probes.training(train, activations)
    select_rows = ProbeDataset(select.rows, probes.task)
    heldout_rows = ProbeDataset(heldout.rows, probes.task, heldout_activations)
    controls = Controls(probes, train_rows, select_rows, heldout_rows, seed, fitting_device(ctx, model))
    baselines = controls.baselines(ctx, model, activations.reading, controls.outputs)
    selectivity = controls.selectivity(controls.fitting, controls.testing)
    length = length_control(model.encoder(ctx), length_probe, heldout_rows, controls.outputs, controls.score)
    remark = why_no_untrained_baseline(ctx, model)
    return verdict_of(folder, controls, permutations, baselines, selectivity, length=length, remark=remark)
