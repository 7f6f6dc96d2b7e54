"""The control for text length: a probe on lengths alone, and the criterion that a probe on the model must beat it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trimtab.core.example import Example
from trimtab.core.result import Result
from trimtab.display.figures import METRICS, interval
from trimtab.evaluate.probe_dataset import ProbeDataset
from trimtab.evaluate.probe_device import fitting_device
from trimtab.evaluate.probe_scores import above_chance, scored
from trimtab.methods.length_probe import LengthProbe, Thresholds, cross_validated, fit_length_probe
from trimtab.methods.probes import Labelled, Linear, Outputs, Task
from trimtab.model.tokens import Encoder
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval
from trimtab.stats.verdict import Criterion, above_zero

_CRITERION = "Text length"


def measures_of(encoder: Encoder, example: Example) -> list[int]:
    """The characters, words and tokens of the labelled text, of what comes before and after it, and of the whole.

    What comes before a reply is its prompt. What comes before and after a span gives the span's position.
    """
    if example.span:
        start, end = example.span
        texts = [example.reply[:start], example.reply[start:end], example.reply[end:]]
        sequence, inside = encoder.spanned(example.reply, example.span)
        tokens = [inside.start, len(inside), len(sequence) - inside.stop]
    else:
        earlier_turns = [text for _, text in example.prompt.history]
        texts = [" ".join([*earlier_turns, example.prompt.text]), example.reply, ""]
        sequence = encoder.encode(example.prompt, example.reply)
        tokens = [sequence.prompt_length, len(sequence.reply), 0]
    characters = [len(text) for text in texts]
    words = [len(text.split()) for text in texts]
    return [count for parts in (characters, words, tokens) for count in (*parts, sum(parts))]


def lengths_of(encoder: Encoder, rows: ProbeDataset) -> Labelled:
    """Every measure of the rows' lengths, with their targets."""
    lengths = np.array([measures_of(encoder, example) for example in rows.examples], np.float64)
    return Labelled(lengths, rows.targets)


class LengthFit(Result):
    """How well length alone predicts the train split's labels."""

    penalty: float
    score: Interval | None
    """The cross-validated score."""
    informative: bool
    """False where that score is measured, and its interval is not above chance."""


class StoredLengthProbe(Arrays):
    """A probe that reads only lengths."""

    result: LengthFit

    @property
    def probe(self) -> LengthProbe:
        thresholds = Thresholds(self["measures"], self["thresholds"])
        return LengthProbe(thresholds, Linear(self["weights"], self["bias"]), self.result.penalty)

    def as_tested(self) -> None:
        """It is a control, so the held-out log does not count it."""


@stage(StoredLengthProbe, role="fit")
def length_probe(
    ctx: StageContext,
    folder: Path,
    model: Model,
    train: TrainSplit,
    select: SelectSplit,
    task: Task,
    limit: int | None = None,
) -> LengthFit:
    """Fit a probe on the lengths of at most `limit` train examples. It needs the model's tokenizer only."""
    encoder = model.encoder(ctx)
    train_rows = ProbeDataset(train.rows, task, limit=limit)
    fitting = lengths_of(encoder, train_rows)
    choosing = lengths_of(encoder, ProbeDataset(select.rows, task))
    device = fitting_device(ctx, model)
    probe = fit_length_probe(task, fitting, choosing, device)
    keep(
        folder,
        measures=probe.thresholds.measures,
        thresholds=probe.thresholds.values,
        weights=probe.linear.weights,
        bias=probe.linear.bias,
    )
    outputs = cross_validated(probe, task, fitting, train_rows.groups, device)
    score = None if outputs is None else scored(train_rows, outputs)
    informative = score is None or above_chance(train_rows, score) == "passed"
    return LengthFit(penalty=probe.penalty, score=score, informative=informative)


class LengthComparison(Result):
    """A probe on the model beside the probe on lengths, on held-out rows."""

    score: Interval | None
    """The score of the probe on lengths."""
    gain: Interval | None
    """How much better the probe on the model scores."""
    informative: bool
    """Whether length beats chance, on the train split or on the held-out split."""


@dataclass(frozen=True)
class LengthControl:
    """The comparison with length, and what it means for the verdict."""

    comparison: LengthComparison
    criterion: Criterion
    remark: str | None = None


def _has_spans(rows: ProbeDataset) -> bool:
    return rows.rows["start"][0] is not None


def _remedy(heldout: ProbeDataset) -> str:
    if _has_spans(heldout):
        return (
            "The probe may read only how long a span is, or where it stands. "
            "Add spans of the same lengths and positions with other labels, and run the study again."
        )
    return (
        "The probe may read only how long a text is. "
        "Add or keep texts so that each label has short and long ones alike, and run the study again."
    )


def compare_with_length(
    heldout: ProbeDataset, outputs: Outputs, score: Interval | None, length_outputs: Outputs, informative_on_train: bool
) -> LengthControl:
    """Compare a probe, which has these held-out `outputs` and this `score`, with the probe on lengths.

    Where length tells nothing, its probe's outputs are noise, which would only widen the interval of the gain. There
    the rival's true score is chance, so that is what the probe must beat.
    """
    length_score = scored(heldout, length_outputs)
    gain = scored(heldout, outputs, less=length_outputs)
    informative = informative_on_train or above_chance(heldout, length_score) == "passed"
    comparison = LengthComparison(score=length_score, gain=gain, informative=informative)

    measures = "a span's length and position" if _has_spans(heldout) else "length"
    measured = f"From {measures} alone, the held-out {METRICS[heldout.task.metric]} is {interval(length_score)}."
    if not informative:
        reason = f"{measured} That is not above chance, nor is it on the train split, so the probe must beat chance."
        return LengthControl(comparison, Criterion(_CRITERION, above_chance(heldout, score), reason))
    state = above_zero(gain) if gain else "unclear"
    reason = f"{measured} The probe's gain over that is {interval(gain, signed=True)}, and must be above zero."
    remark = _remedy(heldout) if gain and state != "passed" else None
    return LengthControl(comparison, Criterion(_CRITERION, state, reason), remark)


def length_control(
    encoder: Encoder, rival: StoredLengthProbe, heldout: ProbeDataset, outputs: Outputs, score: Interval | None
) -> LengthControl:
    """Run the probe on lengths on the held-out rows, and compare a probe on the model with it."""
    length_outputs = rival.probe(lengths_of(encoder, heldout).features)
    return compare_with_length(heldout, outputs, score, length_outputs, rival.result.informative)
