"""CCS beside the model's own zero-shot answer, and a check on what it follows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trimtab.core.artifact import Artifact
from trimtab.core.edit import ORIGINAL
from trimtab.core.errors import BadInput
from trimtab.core.example import Example, Prompt
from trimtab.core.hashing import digest
from trimtab.engine.spec import Reading
from trimtab.methods.ccs import fit_ccs
from trimtab.methods.probes import Task
from trimtab.stages.activations import Capture
from trimtab.stages.bench import Bench, Facts, stage
from trimtab.stages.context import require_fit
from trimtab.stages.figures import interval
from trimtab.stages.lab import Lab
from trimtab.stages.model import Model
from trimtab.stages.probing.fitting import Probes
from trimtab.stages.probing.material import Material, read_layer
from trimtab.stages.sets import HeldoutSplit, Split, TrainSplit
from trimtab.stats.intervals import Interval, mean_interval
from trimtab.study.probing import Consistency


def _coins(side: Material) -> np.ndarray:
    return np.array([int(digest(["distractor", text])[0], 16) % 2 for text in side.texts])


def _questions(side: Material, spec: Consistency, distracted: bool) -> list[Prompt]:
    endings = [spec.distractors[coin] * distracted for coin in _coins(side)]
    return [Prompt(text + ending + spec.question, chat=False) for text, ending in zip(side.texts, endings, strict=True)]


def require_usable(bench: Bench, model: Model, task: Task, splits: Sequence[Split], spec: Consistency) -> None:
    """Refuse data that CCS cannot take, and questions that do not fit the model's context."""
    if task.metric != "auroc":
        raise BadInput("`probe.ccs` needs data with two classes.")
    for split in splits:
        prompts = _questions(Material(split.rows, task, limit=spec.examples), spec, distracted=True)
        require_fit(bench, model, "probe.ccs", [(prompt, answer) for prompt in prompts for answer in spec.answers])


@stage(Artifact, version=1)
def consistency(
    bench: Bench,
    folder: Path,
    model: Model,
    probes: Probes,
    train: TrainSplit,
    heldout: HeldoutSplit,
    spec: Consistency,
) -> Facts:
    """At the frozen probe's layer. Training labels serve only to say which end of CCS's line is true."""
    fitting, testing = (Material(split.rows, probes.task, limit=spec.examples) for split in (train, heldout))
    how = Capture(Reading(pool="reply"), probes.site[:1])

    def answered(prompts: Sequence[Prompt]) -> tuple[np.ndarray, np.ndarray]:
        examples = [Example("", "", prompt, answer, False) for prompt in prompts for answer in spec.answers]
        read = read_layer(bench, model, examples, how, None)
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
    totals = np.array([own.sum() for own in Lab(bench, model).logprobs(asked, [ORIGINAL])])
    followed = distractor.low > max(0.5, label.value)
    remark = f"CCS followed a planted distractor, {interval(distractor, True)} of the time, so it need not find truth."
    return {
        "accuracy": found,
        "zero_shot": accuracy(totals[0::2] > totals[1::2], testing.targets),
        "distracted": {"label": label, "distractor": distractor, "followed": followed},
        "remarks": [remark] * followed,
    }
