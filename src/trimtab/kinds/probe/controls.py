"""The controls that tell what a probe found in the model from what the probe could learn by itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trimtab.core.files import finite
from trimtab.evaluate.probe_dataset import ProbeDataset
from trimtab.evaluate.probe_scores import scored
from trimtab.kinds.probe.fit import Probes
from trimtab.kinds.probe.verdict import Baseline, NonlinearScore, Selectivity
from trimtab.methods import probe_controls
from trimtab.methods.probes import PROBES, Labelled, Outputs, mlp, tuned
from trimtab.model.spec import Reading
from trimtab.stages.activations import Capture
from trimtab.stages.model import Model
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval

TEXT = "the text alone"
EMBEDDINGS = "the mean embedding"
UNTRAINED = "an untrained model"


def why_no_untrained_baseline(ctx: StageContext, model: Model) -> str | None:
    """A remark on why there is no untrained baseline, or None if there is one.

    An untrained model can only be built whole and unquantised.
    """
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
class Controls:
    """The controls of the chosen probe. Each is fitted on the train split, and scored on the held-out split."""

    probes: Probes
    train: ProbeDataset
    select: ProbeDataset
    heldout: ProbeDataset
    seed: int
    device: str

    @cached_property
    def fitting(self) -> Labelled:
        """The train split's activations, where the chosen probe reads."""
        return self.train.at(*self.probes.site)

    @cached_property
    def testing(self) -> Labelled:
        """The held-out split's activations, where the chosen probe reads."""
        return self.heldout.at(*self.probes.site)

    @cached_property
    def outputs(self) -> Outputs:
        """The chosen probe's outputs on the held-out split."""
        return self.probes.probe(self.testing.features)

    @cached_property
    def score(self) -> Interval | None:
        """The chosen probe's held-out score."""
        return scored(self.heldout, self.outputs)

    def permuted_scores(self, fitting: Labelled, testing: Labelled, count: int) -> list[float]:
        """The scores of `count` probes that were fitted to permuted labels."""
        method, task = self.probes.result.probe_method, self.probes.task
        penalty = self.probes.chosen.penalty
        return probe_controls.permuted_scores(method, task, fitting, testing, penalty, count, self.seed, self.device)

    def baselines(self, ctx: StageContext, model: Model, reading: Reading, outputs: Outputs) -> list[Baseline]:
        """Fit the same sort of probe on simpler features, and compare each with the chosen probe's `outputs`."""
        return [self.baseline(name, splits, outputs) for name, splits in self._baseline_features(ctx, model, reading)]

    def baseline(self, name: str, splits: Sequence[Labelled], outputs: Outputs) -> Baseline:
        """One baseline, from its features for the train, select and held-out splits."""
        fitting, choosing, testing = splits
        fit = tuned(self.probes.result.probe_method, self.probes.task, fitting, choosing, self.device)
        baseline_outputs = fit.probe(testing.features)
        return Baseline(
            name=name,
            score=scored(self.heldout, baseline_outputs),
            gain=scored(self.heldout, outputs, less=baseline_outputs),
            compression=self.compression(fitting, fit.penalty),
        )

    def _baseline_features(
        self, ctx: StageContext, model: Model, reading: Reading
    ) -> Iterator[tuple[str, list[Labelled]]]:
        """Each baseline's name, and its features for the train, select and held-out splits."""
        splits = (self.train, self.select, self.heldout)
        word_features = probe_controls.text_features(*(split.texts for split in splits))
        yield TEXT, [Labelled(features, split.targets) for features, split in zip(word_features, splits, strict=True)]

        labelled_tokens = reading if reading.pool == "span" else Reading(pool="text")
        embeddings = Capture(labelled_tokens, layers=(0,))
        yield EMBEDDINGS, [split.read(ctx, model, embeddings) for split in splits]

        if why_no_untrained_baseline(ctx, model) is None:
            layer, position = self.probes.site
            untrained = Capture(reading, layers=(layer,), untrained=True)
            yield UNTRAINED, [split.read(ctx, model, untrained, position) for split in splits]

    def selectivity(self, fitting: Labelled, testing: Labelled) -> list[Selectivity]:
        """The selectivity of the linear probe and of an MLP, where the labels are about words or spans.

        A whole text never stands in two splits, so a probe of whole texts has nothing to memorise.
        """
        if not self.train.examples[0].span:
            return []
        return self.selectivity_over([*self.train.texts, *self.heldout.texts], fitting, testing)

    def selectivity_over(self, types: Sequence[str], fitting: Labelled, testing: Labelled) -> list[Selectivity]:
        """The same for any types, which are those of the train examples and then of the held-out ones."""
        task = self.probes.task
        control_targets = probe_controls.control_targets(types, fitting.targets)
        train_control, heldout_control = np.split(control_targets, [len(fitting.targets)])

        def linear_outputs(targets: np.ndarray) -> Outputs:
            fit_probe = PROBES[self.probes.result.probe_method]
            probe = fit_probe(fitting.features, targets, task, self.probes.chosen.penalty, self.device)
            return probe(testing.features)

        def mlp_outputs(targets: np.ndarray) -> Outputs:
            predict = mlp(fitting.features, targets, task, self.device)
            return predict(testing.features)

        found = []
        for name, outputs_for in (("linear", linear_outputs), ("MLP", mlp_outputs)):
            real = task.score(testing.targets, outputs_for(fitting.targets))
            control = task.score(heldout_control, outputs_for(train_control))
            found.append(
                Selectivity(probe=name, task=finite(real), control=finite(control), selectivity=finite(real - control))
            )
        return found

    def compression(self, fitting: Labelled, penalty: float) -> float | None:
        """How far these features compress the training labels. Numeric targets have no such figure."""
        if self.probes.task.numeric:
            return None
        return probe_controls.compression(self.probes.task, fitting, penalty, self.seed, self.device)

    def nonlinear(self) -> NonlinearScore:
        """The score of an MLP, which can also read a concept that is not linear."""
        curve = self.probes.result.mlp_curve
        best = max(curve, key=lambda point: -np.inf if point.score is None else point.score)
        fitting = self.train.at(best.layer, self.probes.chosen.position)
        testing = self.heldout.at(best.layer, self.probes.chosen.position)
        predict = mlp(fitting.features, fitting.targets, self.probes.task, self.device)
        return NonlinearScore(layer=best.layer, score=scored(self.heldout, predict(testing.features)))
