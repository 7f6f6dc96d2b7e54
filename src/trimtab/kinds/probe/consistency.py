"""Contrast-consistent search (CCS), which fits a probe with no labels, beside the model's own zero-shot answer.

CCS finds whichever feature is consistent, and that need not be truth. As a check, a second probe is fitted on texts
that each end with one of two distractors, to see whether it follows the labels or the distractor.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trimtab.core.artifact import Tested
from trimtab.core.edit import ORIGINAL
from trimtab.core.errors import BadInput
from trimtab.core.example import Example, Prompt
from trimtab.core.hashing import digest
from trimtab.core.result import Result
from trimtab.display.figures import interval
from trimtab.evaluate.probe_dataset import ProbeDataset, read_layer
from trimtab.evaluate.probe_device import fitting_device
from trimtab.kinds.probe.fit import Probes
from trimtab.kinds.probe.spec import Consistency
from trimtab.methods.ccs import Consistent, fit_ccs
from trimtab.methods.probes import Features, Task
from trimtab.model.spec import Reading
from trimtab.stages.activations import Capture
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.context_length import require_fit
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, Split, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, mean_interval


class CcsFit(Result):
    """The layer that the CCS probes read, and which way round each points.

    CCS finds a line, but not which end of the line is true. The train split settles that, and nothing else.
    """

    layer: int
    positive_is_true: bool
    """Whether a positive output of the plain probe goes with the true label."""
    distracted_positive_is_true: bool
    """The same for the probe that was fitted with distractors."""
    distracted_positive_is_second: bool
    """Whether a positive output of that probe goes with the second distractor."""


class CcsProbes(Arrays):
    """A CCS probe that was fitted on the texts as they are, and one that was fitted with distractors."""

    result: CcsFit

    @property
    def plain(self) -> Consistent:
        return Consistent(self["weights"], self["offset"])

    @property
    def distracted(self) -> Consistent:
        return Consistent(self["distracted_weights"], self["distracted_offset"])

    def as_tested(self) -> Tested:
        return Tested("CCS probe", self.identity, self.result.layer)


class DistractorCheck(Result):
    """How often the probe that was fitted with distractors agrees with the label, and with the distractor."""

    label: Interval
    distractor: Interval
    followed: bool
    """Whether it follows the distractor more than the label."""


class CcsScores(Result):
    """The held-out accuracy of CCS, and of the model's own answer."""

    accuracy: Interval
    zero_shot: Interval
    distracted: DistractorCheck
    remarks: list[str]


def _distractor_indices(rows: ProbeDataset) -> np.ndarray:
    """Which of the two distractors follows each text. A hash of the text decides, so the label has no part in it."""
    return np.array([int(digest(["distractor", text])[0], 16) % 2 for text in rows.texts])


def _exchanges(rows: ProbeDataset, spec: Consistency, *, distracted: bool) -> list[tuple[Prompt, str]]:
    """Each text as a question, first with the true answer and then with the false one."""
    texts = rows.texts
    if distracted:
        texts = [text + spec.distractors[index] for text, index in zip(texts, _distractor_indices(rows), strict=True)]
    return [(Prompt(text + spec.question, chat=False), answer) for text in texts for answer in spec.answers]


def _answer_activations(
    ctx: StageContext, model: Model, layer: int, exchanges: Sequence[tuple[Prompt, str]]
) -> tuple[Features, Features]:
    """The activations at each question's true answer, and those at its false answer."""
    examples = [Example("", "", prompt, answer, False) for prompt, answer in exchanges]
    features = read_layer(ctx, model, examples, Capture(Reading(pool="reply"), (layer,)), None)
    return features[0::2], features[1::2]


def _mostly_agree(is_positive: np.ndarray, truth: np.ndarray) -> bool:
    return bool(np.mean(is_positive == truth) >= 0.5)


def require_usable(ctx: StageContext, model: Model, task: Task, splits: Sequence[Split], spec: Consistency) -> None:
    """Refuse data that CCS cannot take, and questions that do not fit the model's context."""
    if task.metric != "auroc":
        raise BadInput("`probe.ccs` needs data with two classes.")
    for split in splits:
        rows = ProbeDataset(split.rows, task, limit=spec.examples)
        require_fit(ctx, model, "probe.ccs", _exchanges(rows, spec, distracted=True))


@stage(CcsProbes, role="fit")
def ccs_probes(
    ctx: StageContext, folder: Path, model: Model, probes: Probes, train: TrainSplit, spec: Consistency
) -> CcsFit:
    """Fit CCS at the chosen probe's layer, with and without distractors."""
    rows = ProbeDataset(train.rows, probes.task, limit=spec.examples)
    layer = probes.chosen.layer
    plain_answers = _answer_activations(ctx, model, layer, _exchanges(rows, spec, distracted=False))
    distracted_answers = _answer_activations(ctx, model, layer, _exchanges(rows, spec, distracted=True))
    device = fitting_device(ctx, model)
    plain = fit_ccs(*plain_answers, device)
    distracted = fit_ccs(*distracted_answers, device)
    keep(
        folder,
        weights=plain.weights,
        offset=plain.offset,
        distracted_weights=distracted.weights,
        distracted_offset=distracted.offset,
    )

    plain_is_positive = plain(*plain_answers) > 0
    distracted_is_positive = distracted(*distracted_answers) > 0
    return CcsFit(
        layer=layer,
        positive_is_true=_mostly_agree(plain_is_positive, rows.targets),
        distracted_positive_is_true=_mostly_agree(distracted_is_positive, rows.targets),
        distracted_positive_is_second=_mostly_agree(distracted_is_positive, _distractor_indices(rows)),
    )


@stage(role="evaluate", name="consistency")
def ccs_scores(
    ctx: StageContext, folder: Path, model: Model, ccs: CcsProbes, task: Task, heldout: HeldoutSplit, spec: Consistency
) -> CcsScores:
    """Test both CCS probes, and the model's own answer, on held-out rows."""
    rows = ProbeDataset(heldout.rows, task, limit=spec.examples)
    fit = ccs.result

    def accuracy(predicted: np.ndarray, truth: np.ndarray) -> Interval:
        return mean_interval((predicted == truth).astype(float), rows.groups, bounds=(0, 1))

    plain_exchanges = _exchanges(rows, spec, distracted=False)
    plain_answers = _answer_activations(ctx, model, fit.layer, plain_exchanges)
    says_true = (ccs.plain(*plain_answers) > 0) == fit.positive_is_true

    distracted_answers = _answer_activations(ctx, model, fit.layer, _exchanges(rows, spec, distracted=True))
    is_positive = ccs.distracted(*distracted_answers) > 0
    with_label = accuracy(is_positive == fit.distracted_positive_is_true, rows.targets)
    with_distractor = accuracy(is_positive == fit.distracted_positive_is_second, _distractor_indices(rows))
    followed = bool(with_distractor.low > max(0.5, with_label.value))
    remarks = []
    if followed:
        share = interval(with_distractor, share=True)
        remarks.append(f"CCS followed a planted distractor, {share} of the time, so it need not find truth.")

    token_logprobs = CachedModel(ctx, model).logprobs(plain_exchanges, [ORIGINAL])
    answer_logprobs = np.array([tokens.sum() for tokens in token_logprobs])
    model_says_true = answer_logprobs[0::2] > answer_logprobs[1::2]
    return CcsScores(
        accuracy=accuracy(says_true, rows.targets),
        zero_shot=accuracy(model_says_true, rows.targets),
        distracted=DistractorCheck(label=with_label, distractor=with_distractor, followed=followed),
        remarks=remarks,
    )
