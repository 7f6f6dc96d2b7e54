"""CCS beside the model's own zero-shot answer, and a check on what it follows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trimtab.core.artifact import Artifact
from trimtab.core.edit import ORIGINAL
from trimtab.core.errors import BadInput
from trimtab.core.example import Example, Prompt
from trimtab.core.files import Record
from trimtab.core.hashing import digest
from trimtab.display.figures import interval
from trimtab.evaluate.probe_dataset import ProbeDataset, read_layer
from trimtab.kinds.probe.fit import Probes
from trimtab.kinds.probe.spec import Consistency
from trimtab.methods.ccs import fit_ccs
from trimtab.methods.probes import Task
from trimtab.model.spec import Reading
from trimtab.stages.activations import Capture
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.context_length import require_fit
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, Split, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, mean_interval


def _coins(side: ProbeDataset) -> np.ndarray:
    return np.array([int(digest(["distractor", text])[0], 16) % 2 for text in side.texts])


def _questions(side: ProbeDataset, spec: Consistency, distracted: bool) -> list[Prompt]:
    endings = [spec.distractors[coin] * distracted for coin in _coins(side)]
    return [Prompt(text + ending + spec.question, chat=False) for text, ending in zip(side.texts, endings, strict=True)]


def require_usable(ctx: StageContext, model: Model, task: Task, splits: Sequence[Split], spec: Consistency) -> None:
    """Refuse data that CCS cannot take, and questions that do not fit the model's context."""
    if task.metric != "auroc":
        raise BadInput("`probe.ccs` needs data with two classes.")
    for split in splits:
        prompts = _questions(ProbeDataset(split.rows, task, limit=spec.examples), spec, distracted=True)
        require_fit(ctx, model, "probe.ccs", [(prompt, answer) for prompt in prompts for answer in spec.answers])


# TODO(redesign) @stage(Artifact, version=0)
def consistency(
    ctx: StageContext,
    folder: Path,
    model: Model,
    probes: Probes,
    train: TrainSplit,
    heldout: HeldoutSplit,
    spec: Consistency,
) -> Record:
    """At the frozen probe's layer. Training labels serve only to say which end of CCS's line is true."""
    fitting, testing = (ProbeDataset(split.rows, probes.task, limit=spec.examples) for split in (train, heldout))
    how = Capture(Reading(pool="reply"), probes.site[:1])

    def answered(prompts: Sequence[Prompt]) -> tuple[np.ndarray, np.ndarray]:
        examples = [Example("", "", prompt, answer, False) for prompt in prompts for answer in spec.answers]
        read = read_layer(ctx, model, examples, how, None)
        return read[0::2], read[1::2]

    def accuracy(said: np.ndarray, truth: np.ndarray) -> Interval:
        return mean_interval((said == truth).astype(float), testing.groups, (0, 1))

    def agreement(distracted: bool, *truths: tuple[np.ndarray, np.ndarray]) -> list[Interval]:
        own, test = (answered(_questions(side, spec, distracted)) for side in (fitting, testing))
        probe = fit_ccs(*own)
        return [
            accuracy((probe(*test) > 0) == (np.mean((probe(*own) > 0) == seen) >= 0.5), hidden)
            for seen, hidden in truths
        ]

    labels = fitting.targets, testing.targets
    (found,), (label, distractor) = (
        agreement(False, labels),
        agreement(True, labels, (_coins(fitting), _coins(testing))),
    )
    asked = [(prompt, answer) for prompt in _questions(testing, spec, False) for answer in spec.answers]
    totals = np.array([own.sum() for own in CachedModel(ctx, model).logprobs(asked, [ORIGINAL])])
    followed = distractor.low > max(0.5, label.value)
    remark = f"CCS followed a planted distractor, {interval(distractor, True)} of the time, so it need not find truth."
    return {
        "accuracy": found,
        "zero_shot": accuracy(totals[0::2] > totals[1::2], testing.targets),
        "distracted": {"label": label, "distractor": distractor, "followed": followed},
        "remarks": [remark] * followed,
    }
