"""Open the held-out rows for the frozen probe, and ask whether it is cheating."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trimtab.core.artifact import Artifact
from trimtab.core.files import Record, finite
from trimtab.display.figures import interval
from trimtab.evaluate.probe_dataset import ProbeDataset
from trimtab.evaluate.probe_scores import output_lines, probe_criteria, scored
from trimtab.kinds.probe.fit import Probes
from trimtab.methods import probe_controls
from trimtab.methods.probes import PROBES, Labelled, Outputs, mlp, tuned
from trimtab.model.spec import Reading
from trimtab.stages.activations import Activations, Capture
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import placebo_p
from trimtab.stats.scores import SCORES_FILE, table_of
from trimtab.stats.verdict import judged

TEXT, EMBEDDINGS, UNTRAINED = "the text alone", "the mean embedding", "an untrained model"

_POINTS = 600


def _untrained_left_out(ctx: StageContext, model: Model) -> str | None:
    """Why there is no untrained baseline, if there is none. It could only be built whole and unquantised."""
    source = model.source(ctx)
    if source.spec.quantise or "quantization_config" in source.config:
        cause = "quantised"
    elif source.spec.device_map:
        cause = "placed by `device_map`"
    else:
        return None
    return (
        f"The probe was not compared with one on {UNTRAINED}. This model is {cause}, and an untrained one would have "
        "to fit whole on one device."
    )


@dataclass(frozen=True)
class _Test:
    probes: Probes
    train: ProbeDataset
    select: ProbeDataset
    heldout: ProbeDataset
    seed: int

    @property
    def sides(self) -> tuple[ProbeDataset, ProbeDataset, ProbeDataset]:
        return self.train, self.select, self.heldout

    def selectivity(self, own: Labelled, test: Labelled) -> list[Record]:
        """Only words and spans have types. A whole text never stands in two splits, so it cannot be memorised."""
        if not self.train.examples[0].span:
            return []
        types = [*self.train.texts, *self.heldout.texts]
        control, task = probe_controls.control_targets(types, own.targets), self.probes.task
        fit, penalty, count = PROBES[self.probes.facts["probe"]], self.probes.chosen["penalty"], len(own.targets)
        found = []
        for name, fitted in (
            ("linear", lambda targets: fit(own.features, targets, task, penalty)),
            ("MLP", lambda targets: mlp(own.features, targets, task)),
        ):
            real = task.score(test.targets, fitted(own.targets)(test.features))
            memorised = task.score(control[count:], fitted(control[:count])(test.features))
            found.append(
                {
                    "probe": name,
                    "task": finite(real),
                    "control": finite(memorised),
                    "selectivity": finite(real - memorised),
                }
            )
        return found

    def baselines(self, ctx: StageContext, model: Model, reading: Reading) -> Iterator[tuple[str, list[Labelled]]]:
        texts = probe_controls.text_features(*(side.texts for side in self.sides))
        yield TEXT, [Labelled(features, side.targets) for features, side in zip(texts, self.sides, strict=True)]
        mean = Capture(reading if reading.pool == "span" else Reading(pool="text"), (0,))
        yield EMBEDDINGS, [side.read(ctx, model, mean) for side in self.sides]
        if _untrained_left_out(ctx, model):
            return
        layer, position = self.probes.site
        yield (
            UNTRAINED,
            [side.read(ctx, model, Capture(reading, (layer,), untrained=True), position) for side in self.sides],
        )

    def compression(self, own: Labelled, penalty: float) -> float | None:
        return (
            None if self.probes.task.numeric else probe_controls.compression(self.probes.task, own, penalty, self.seed)
        )

    def nonlinear(self) -> Record:
        best = max(self.probes.facts["mlp_curve"], key=lambda point: point["score"])
        own, test = (side.at(best["layer"], self.probes.site[1]) for side in (self.train, self.heldout))
        outputs = mlp(own.features, own.targets, self.probes.task)(test.features)
        return {"layer": best["layer"], "score": scored(self.heldout, outputs)}


def _points(own: Labelled, test: Labelled, outputs: Outputs) -> Record:
    from sklearn.decomposition import PCA

    few = np.random.default_rng(0).permutation(len(outputs))[:_POINTS]
    flat = (
        PCA(2, random_state=0).fit(own.features).transform(test.features[few])
        if np.ptp(own.features, axis=0).any()
        else np.zeros((len(few), 2))
    )
    shown: Record = {
        "pca": flat,
        "targets": test.targets[few],
        "outputs": outputs[few] if test.targets.ndim == 2 else [],
    }
    return {name: np.round(values, 3).tolist() for name, values in shown.items()}


def _remarks(found: Record) -> Iterator[str]:
    linear, chance, upper = found["score"], found["chance"], found["mlp"]["score"]
    if linear and upper and linear.low <= chance:
        yield (
            f"The concept is there but not linear: an MLP at layer {found['mlp']['layer']} reaches {interval(upper)}."
            if upper.low > max(chance, linear.value)
            else "No probe finds the concept, linear or not."
        )
    elif rivals := [one["name"] for one in found["baselines"] if one["gain"] and one["gain"].low <= 0]:
        yield f"The probe does no better than one on {', or on '.join(rivals)}. The model need not have learned this."


# TODO(redesign) @stage(Artifact, version=0)
def probe_verdict(
    ctx: StageContext,
    folder: Path,
    model: Model,
    probes: Probes,
    train: TrainSplit,
    activations: Activations,
    select: SelectSplit,
    heldout: HeldoutSplit,
    heldout_activations: Activations,
    permutations: int,
    seed: int,
) -> Record:
    task, method, penalty = probes.task, probes.facts["probe"], probes.chosen["penalty"]
    hidden = ProbeDataset(heldout.rows, task, heldout_activations)
    exam = _Test(probes, probes.training(train, activations), ProbeDataset(select.rows, task), hidden, seed)
    own, test = exam.train.at(*probes.site), hidden.at(*probes.site)
    outputs, baselines = probes.probe(test.features), []
    for name, (fitting, choosing, testing) in exam.baselines(ctx, model, activations.reading):
        other = (fit := tuned(method, task, fitting, choosing)).probe(testing.features)
        measures = {"score": scored(hidden, other), "gain": scored(hidden, outputs, other)}
        baselines.append({"name": name, **measures, "compression": exam.compression(fitting, fit.penalty)})
    table_of(output_lines("heldout", "probe", hidden, outputs)).write_parquet(folder / SCORES_FILE)
    shuffled = probe_controls.permuted(method, task, own, penalty, permutations, seed)
    nulls = [task.score(test.targets, probe(test.features)) for probe in shuffled]
    score, chance = scored(hidden, outputs), float(task.chance(test.targets))
    p = placebo_p(score.value, nulls) if score else 1.0
    gates = probe_criteria(hidden, score, p, permutations, "probes fitted to permuted labels")
    found = {
        "score": score,
        "chance": chance,
        "p": p,
        "permuted": list(map(finite, nulls)),
        "mlp": exam.nonlinear(),
        "selectivity": exam.selectivity(own, test),
        "compression": exam.compression(own, penalty),
        "baselines": baselines,
        "points": _points(own, test, outputs),
    }
    curve = [
        {"layer": at["layer"], "position": at["position"], f"select_{task.metric}": at["score"]}
        for at in probes.facts["curve"]
    ]
    headline = {"layer": probes.site[0], task.metric: score, "p": p, "layers": curve}
    remarks = [*_remarks(found), *filter(None, [_untrained_left_out(ctx, model)])]
    summary = {"remarks": remarks, "headline": headline, "figure": score and score.value}
    return found | judged(gates, len(set(hidden.groups)), ("Probe", "Permuted labels")) | summary
