"""Measure the probes and their controls on held-out sequences, and say whether the first labelling is read best."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from trimtab.core.errors import BadInput
from trimtab.display.figures import interval, rate
from trimtab.kinds.world.fit import WorldProbes
from trimtab.kinds.world.results import LabellingAccuracy, ProbeAccuracy
from trimtab.kinds.world.sample import UNLABELLED, Sample, is_scored
from trimtab.stats.intervals import Bounds, Interval, mean_interval
from trimtab.stats.verdict import Criterion, at_least

if TYPE_CHECKING:
    from torch import Tensor

LEAST_LEAD = 0.05
"""The accuracy by which the probe must be ahead of each control."""
_OF_A_LEAD = (-1, 1)

BySequence = Float[np.ndarray, " sequences"]
"""NaN stands for a sequence in which nothing could be measured."""


def mean_over(values: BySequence, groups: Sequence[str], bounds: Bounds = (0, 1)) -> Interval:
    measured = ~np.isnan(values)
    if not measured.any():
        raise BadInput("No held-out sequence that was read has scored labels in all the labellings that are compared.")
    return mean_interval(values[measured], np.array(groups)[measured].tolist(), bounds)


@dataclass(frozen=True)
class Accuracies:
    """The accuracy of one probe on each sequence."""

    layer: int
    scored: BySequence
    all_labels: BySequence

    def summary(self, groups: Sequence[str]) -> ProbeAccuracy:
        scored, all_labels = mean_over(self.scored, groups), mean_over(self.all_labels, groups)
        return ProbeAccuracy(layer=self.layer, accuracy=scored, all_labels=all_labels)


@dataclass(frozen=True)
class Reading:
    """How well one labelling is read. The probes are by their form."""

    name: str
    trained: Mapping[str, Accuracies]
    untrained: Mapping[str, Accuracies]
    commonest: BySequence

    @property
    def linear(self) -> BySequence:
        return self.trained["linear"].scored

    def summary(self, groups: Sequence[str]) -> LabellingAccuracy:
        return LabellingAccuracy(
            name=self.name,
            linear=self.trained["linear"].summary(groups),
            mlp=self.trained["mlp"].summary(groups),
            untrained_linear=self.untrained["linear"].summary(groups),
            untrained_mlp=self.untrained["mlp"].summary(groups),
            commonest=mean_over(self.commonest, groups),
        )


States = Mapping[int, "Tensor"]


def reading_of(
    name: str, sample: Sample, trained: tuple[WorldProbes, States], untrained: tuple[WorldProbes, States], device: str
) -> Reading:
    """Each model's probes come with that model's states at their layers."""
    own_probes, _ = trained
    labelling, unscored = own_probes.labelling(name), own_probes.result.unscored
    labels = sample.labels(labelling)
    scored = is_scored(labels, labelling, unscored)

    def by_form(probes: WorldProbes, states: States) -> dict[str, Accuracies]:
        found: dict[str, Accuracies] = {}
        for one in (one for one in probes.result.probes if one.labelling == name):
            predict = partial(probes.probe(name, one.form, one.layer).to(device).predictions, states[one.layer])
            found[one.form] = Accuracies(
                layer=one.layer,
                scored=sample.share_by_sequence(predict(labelling.indices(unscored)) == labels, scored),
                all_labels=sample.share_by_sequence(predict(labelling.indices()) == labels, labels != UNLABELLED),
            )
        return found

    commonest = sample.share_by_sequence(own_probes.commonest(name, sample) == labels, scored)
    return Reading(name, by_form(*trained), by_form(*untrained), commonest)


def _lead(name: str, lead: Interval, control: str, its_accuracy: Interval, more: str = "") -> Criterion:
    reason = (
        f"{control} gets {rate(its_accuracy)}. The probe's lead is {interval(lead, share=True, signed=True)}{more}, "
        f"and must be at least {100 * LEAST_LEAD:.0f}."
    )
    return Criterion(name, at_least(lead, LEAST_LEAD), reason)


def reading_criteria(readings: Sequence[Reading], groups: Sequence[str]) -> Iterator[Criterion]:
    """The linear probe of the first labelling must be clearly ahead of each control."""
    own, *rivals = readings
    controls = {
        "Commonest label": ("Guessing the commonest label at each step", own.commonest),
        "Untrained model": ("The same probe in an untrained model", own.untrained["linear"].scored),
    }
    for name, (control, accuracy) in controls.items():
        yield _lead(name, mean_over(own.linear - accuracy, groups, _OF_A_LEAD), control, mean_over(accuracy, groups))
    for rival in rivals:
        # A labelling must not win only because its labels are easier to guess.
        plain = mean_over(own.linear - rival.linear, groups, _OF_A_LEAD)
        above_guessing = mean_over((own.linear - own.commonest) - (rival.linear - rival.commonest), groups, _OF_A_LEAD)
        lead = min(plain, above_guessing, key=lambda one: one.low)
        more = "" if lead is plain else " once each is measured from its commonest labels"
        control = f"A linear probe of {rival.name}"
        yield _lead(f"Rival {rival.name}", lead, control, mean_over(rival.linear, groups), more)
