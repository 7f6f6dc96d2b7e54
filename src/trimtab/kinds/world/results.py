"""What a world study finds on held-out sequences."""

from trimtab.core.result import Result
from trimtab.display.figures import number, rate
from trimtab.kinds.world.choice import Setting
from trimtab.stats.intervals import Interval
from trimtab.stats.verdict import TrackedMetric, Verdict


class ProbeAccuracy(Result):
    layer: int
    accuracy: Interval
    """Where the true label is a scored one, and the probe chooses among those."""
    all_labels: Interval


class LabellingAccuracy(Result):
    name: str
    linear: ProbeAccuracy
    mlp: ProbeAccuracy
    untrained_linear: ProbeAccuracy
    untrained_mlp: ProbeAccuracy
    commonest: Interval


class ArmErrors(Result):
    """The mean errors of the predictions, counted against the changed world and against the true one."""

    setting: Setting | None
    changed: Interval
    true: Interval


class EditErrors(Result):
    changes: int
    unedited: ArmErrors
    edited: ArmErrors
    other_variable: ArmErrors | None
    best_placebo: ArmErrors
    removed: Interval
    """How many errors against the changed world the edit removes."""
    placebos: int
    p: float


class WorldHeadline(Result):
    valid: Interval | None
    """How often the likeliest token begins a valid next step."""
    accuracy: Interval
    """Of the linear probe of the first labelling."""
    labellings: list[LabellingAccuracy]
    edit: EditErrors | None
    trained_model: str | None = None
    """The place in the store of a model that the study has trained."""


class WorldVerdict(Verdict[WorldHeadline]):
    sequences: int

    def summary(self) -> list[str]:
        assert self.headline
        own, edit = self.headline.labellings[0], self.headline.edit
        sentences = [f"A linear probe at layer {own.linear.layer} reads {rate(own.linear.accuracy)} of {own.name}."]
        if edit:
            before, after = number(edit.unedited.changed.value), number(edit.edited.changed.value)
            sentences.append(f"When one label is changed, the edit takes the errors from {before} to {after}.")
        return sentences

    def tracked(self) -> dict[str, TrackedMetric]:
        assert self.headline
        found = {"The probe's accuracy": TrackedMetric(self.headline.accuracy, "lower", is_effect=True)}
        if self.headline.valid:
            found["The share of valid predictions"] = TrackedMetric(self.headline.valid, "lower")
        if self.headline.edit:
            removed = TrackedMetric(self.headline.edit.removed, "lower", is_effect=True)
            found["The number of errors that the edit removes"] = removed
        return found
