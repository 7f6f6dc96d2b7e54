"""Test the chosen probe on held-out rows, beside its controls."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trimtab.core.files import finite
from trimtab.display.figures import interval
from trimtab.evaluate.probe_dataset import ProbeDataset
from trimtab.evaluate.probe_device import fitting_device
from trimtab.evaluate.probe_length import StoredLengthProbe, length_control
from trimtab.evaluate.probe_scores import output_lines, probe_criteria, scored
from trimtab.kinds.probe.controls import Controls, why_no_untrained_baseline
from trimtab.kinds.probe.fit import Probes
from trimtab.kinds.probe.verdict import Baseline, NonlinearScore, Points, ProbeHeadline, ProbeVerdict, SelectScore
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
    if features_vary:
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


def _headline(probes: Probes, score: Interval | None, p: float) -> ProbeHeadline:
    layers = [SelectScore(layer=one.layer, position=one.position, score=one.score) for one in probes.result.curve]
    return ProbeHeadline(layer=probes.chosen.layer, metric=probes.task.metric, score=score, p=p, layers=layers)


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
    task = probes.task
    train_rows = probes.training(train, activations)
    heldout_rows = ProbeDataset(heldout.rows, task, heldout_activations)
    fitting = train_rows.at(*probes.site)
    testing = heldout_rows.at(*probes.site)

    outputs = probes.probe(testing.features)
    table_of(output_lines("heldout", "probe", heldout_rows, outputs)).write_parquet(folder / SCORES_FILE)
    score = scored(heldout_rows, outputs)
    chance = float(task.chance(testing.targets))

    select_rows = ProbeDataset(select.rows, task)
    controls = Controls(probes, train_rows, select_rows, heldout_rows, seed, fitting_device(ctx, model))
    baselines = controls.baselines(ctx, model, activations.reading, outputs)
    nonlinear = controls.nonlinear()
    permuted_scores = controls.permuted_scores(fitting, testing, permutations)
    p = placebo_p(score.value, permuted_scores) if score else 1.0
    length = length_control(model.encoder(ctx), length_probe, heldout_rows, outputs, score)

    criteria = probe_criteria(heldout_rows, score, p, permutations, "probes fitted to permuted labels")
    criteria.append(length.criterion)
    groups = len(set(heldout_rows.groups))
    outcome, criteria = judged(criteria, groups, by_chance=[criterion.name for criterion in criteria])
    remarks = [
        length.remark,
        _remark_on_controls(score, chance, nonlinear, baselines),
        why_no_untrained_baseline(ctx, model),
    ]
    return ProbeVerdict(
        outcome=outcome,
        criteria=criteria,
        headline=_headline(probes, score, p),
        remarks=[remark for remark in remarks if remark],
        figure=score.value if score else None,
        score=score,
        chance=chance,
        p=p,
        permuted=[finite(permuted) for permuted in permuted_scores],
        mlp=nonlinear,
        selectivity=controls.selectivity(fitting, testing),
        compression=controls.compression(fitting, probes.chosen.penalty),
        baselines=baselines,
        length=length.comparison,
        points=_points(fitting, testing, outputs),
    )
