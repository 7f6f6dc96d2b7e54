"""Fit a linear probe and an MLP probe for each labelling and layer, and choose each one's layer on the select split."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from jaxtyping import Bool, Int

from trimtab.core.artifact import Tested
from trimtab.core.errors import BadInput
from trimtab.core.result import Result
from trimtab.kinds.world.sample import Labelling, Sample, is_scored
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

if TYPE_CHECKING:
    from trimtab.kinds.world.probes import StateProbe

Form = Literal["linear", "mlp"]

FORMS: tuple[Form, ...] = ("linear", "mlp")
_HIDDEN: dict[Form, int | None] = {"linear": None, "mlp": 256}
MOST_LAYERS = 8


class FittedProbe(Result):
    labelling: str
    form: Form
    layer: int
    """The layer that was chosen."""
    by_layer: list[float]
    """The accuracy on the select split at each layer that was probed."""


class ProbesResult(Result):
    untrained: bool
    steps: int
    """The number that the probes were fitted on."""
    layers: list[int]
    norms: list[float]
    """The median norm of the residual stream at each of those."""
    labellings: list[Labelling]
    unscored: list[str]
    probes: list[FittedProbe]
    """The first is the linear probe of the first labelling."""


class WorldProbes(Arrays):
    """It holds each probe at its chosen layer, and the first at every layer, since the edit is made from that one."""

    result: ProbesResult

    def labelling(self, name: str) -> Labelling:
        return next(one for one in self.result.labellings if one.name == name)

    def probe(self, labelling: str, form: Form, layer: int) -> "StateProbe":
        import torch

        from trimtab.kinds.world.probes import StateProbe

        maps = [f"{labelling}/{form}/{layer}/{index}" for index in range(2 if _HIDDEN[form] else 1)]
        weights, biases = ([torch.from_numpy(self[f"{one}/{part}"]) for one in maps] for part in ("weight", "bias"))
        return StateProbe(weights, biases, len(self.labelling(labelling).variables))

    def commonest(self, labelling: str, sample: Sample) -> Int[np.ndarray, "steps variables"]:
        """The guess that knows only the number of each step. Past the longest train sequence, it stays the same."""
        by_step = self[f"{labelling}/commonest"]
        return by_step[sample.step_numbers.clip(max=len(by_step) - 1)]

    def as_tested(self) -> Tested | None:
        return None if self.result.untrained else Tested("state probe", self.identity, self.result.probes[0].layer)


def layers_of(model: Model, given: Sequence[int] | None) -> list[int]:
    if given is None:
        count = min(MOST_LAYERS, model.depth)
        return [round(model.depth * (index + 1) / count) for index in range(count)]
    if max(given) > model.depth:
        raise BadInput(f"`world.layers` has {max(given)}, and the model's last layer is {model.depth}.")
    return sorted(set(given))


def commonest_by_step(
    labels: Int[np.ndarray, "steps variables"], scored: Bool[np.ndarray, "steps variables"], numbers: np.ndarray
) -> Int[np.ndarray, "longest variables"]:
    """Each variable's commonest scored label at each step. Its commonest at any step settles ties and gaps."""
    counts = np.zeros((numbers.max() + 1, labels.shape[1], labels.max() + 1))
    steps, variables = np.nonzero(scored)
    np.add.at(counts, (numbers[steps], variables, labels[scored]), 1)
    return (counts + counts.sum(axis=0) / (counts.sum() + 1)).argmax(axis=2)


def _arrays_of(probe: "StateProbe", prefix: str) -> dict[str, np.ndarray]:
    parts = {"weight": probe.weights, "bias": probe.biases}
    return {f"{prefix}/{index}/{part}": one.numpy() for part in parts for index, one in enumerate(parts[part])}


@stage(WorldProbes, role="fit")
def world_probes(
    ctx: StageContext,
    folder: Path,
    model: Model,
    train: TrainSplit,
    select: SelectSplit,
    labellings: Sequence[str],
    unscored: Sequence[str],
    layers: list[int],
    most_steps: int,
    untrained: bool,
) -> ProbesResult:
    """With `untrained`, the probes read the same architecture with random weights, and are a control."""
    from trimtab.kinds.world.passes import states_after_steps
    from trimtab.kinds.world.probes import fit_probe

    engine = model.engine(ctx, untrained=untrained)
    fitting, choosing = (Sample.of(split.rows, engine.encoder, most_steps) for split in (train, select))
    train_states, select_states = (states_after_steps(engine, one.encoded, layers) for one in (fitting, choosing))
    if not all(states.isfinite().all() for states in train_states.values()):
        raise BadInput("The model's activations hold a NaN or an infinity. Try `model.dtype: float32`.")

    known = [Labelling.of(name, fitting.sequences) for name in labellings]
    arrays: dict[str, np.ndarray] = {}
    fitted: list[FittedProbe] = []
    for labelling in known:
        labels, select_labels = fitting.labels(labelling), choosing.labels(labelling)
        scored, select_scored = (is_scored(one, labelling, unscored) for one in (labels, select_labels))
        arrays[f"{labelling.name}/commonest"] = commonest_by_step(labels, scored, fitting.step_numbers)
        probes, accuracy = {}, {}
        for form, layer in ctx.progress.track(list(product(FORMS, layers)), f"Probing {labelling.name}"):
            probe = fit_probe(train_states[layer].to(engine.device), labels, len(labelling.labels), _HIDDEN[form])
            right = probe.predictions(select_states[layer], labelling.indices(unscored)) == select_labels
            accuracy[form, layer] = float(np.nanmean(choosing.share_by_sequence(right, select_scored)))
            probes[form, layer] = probe.to("cpu")
        for form in FORMS:
            by_layer = [accuracy[form, layer] for layer in layers]
            chosen = layers[int(np.argmax(by_layer))]
            for layer in [chosen] if fitted else layers:
                arrays |= _arrays_of(probes[form, layer], f"{labelling.name}/{form}/{layer}")
            fitted.append(FittedProbe(labelling=labelling.name, form=form, layer=chosen, by_layer=by_layer))
    keep(folder, **arrays)
    return ProbesResult(
        untrained=untrained,
        steps=int(fitting.lengths.sum()),
        layers=layers,
        norms=[train_states[layer].float().norm(dim=1).median().item() for layer in layers],
        labellings=known,
        unscored=list(unscored),
        probes=fitted,
    )
