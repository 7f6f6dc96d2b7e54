"""Fit the edit that turns each label round the circle, and its placebos."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from jaxtyping import Float

from trimtab.core.artifact import Tested
from trimtab.core.edit import EDIT_FILE, Edit
from trimtab.core.example import Example, Prompt
from trimtab.core.result import Result
from trimtab.evaluate.probe_device import fitting_device
from trimtab.kinds.circle.fit import Planes
from trimtab.kinds.circle.labels import places_of
from trimtab.kinds.steer.selection import save_edit
from trimtab.methods.orders import Shape
from trimtab.methods.turning import Rotation, fit_rotation, random_planes
from trimtab.stages.activations import Activations
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.fitted_rows import WithFittedRows
from trimtab.stages.model import Model
from trimtab.stages.sets import TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

TURN = "turn"
"""The name of the asset that holds the edit."""

TEXTS_READ = 512
"""The most train texts whose other tokens are read."""
_OTHER_TOKENS_PER_TEXT = 8
_MOST_LABELLED = 4096


class TurnResult(Result):
    layer: int
    steps: int
    labels: int
    edit: str
    """The edit's hash."""
    words: str
    """What the edit does, as the end of a sentence that begins "The edit"."""


class Turn(Arrays):
    """The frozen edit, with what it takes to turn by other steps or in the placebos' planes."""

    result: TurnResult

    @property
    def chosen(self) -> TurnResult:
        return self.result

    @property
    def edit(self) -> Edit:
        return Edit.load(self.folder / EDIT_FILE)

    @property
    def _rotation(self) -> Rotation:
        return Rotation(self["read"], self["bias"], self["write"])

    def by(self, steps: int) -> Edit:
        return self._rotation.edit(self.result.layer, steps / self.result.labels)

    @property
    def placebos(self) -> list[Edit]:
        rotation, share = self._rotation, self.result.steps / self.result.labels
        return [rotation.in_plane(axes).edit(self.result.layer, share) for axes in self["random_planes"]]

    def as_tested(self) -> Tested:
        return Tested("turn", self.result.edit, self.result.layer)


def asked(example: Example, question: str) -> Prompt:
    """The example's text and then the question, as plain text to be continued."""
    return Prompt(f"{example.reply.rstrip()} {question.strip()}", chat=False)


def _other_tokens(
    ctx: StageContext, model: Model, examples: Sequence[Example], question: str, layer: int
) -> Float[np.ndarray, "tokens width"]:
    """The activations of some tokens outside each example's span.

    A text's first token is always among them. It has an outsize norm, so a probe that has not seen it misreads it most.
    """
    from trimtab.backends.exact.capture import capture

    engine = model.engine(ctx)
    generator = np.random.default_rng(0)
    sequences, read = [], []
    for example in examples:
        assert example.span
        prompt = asked(example, question)
        sequence = engine.encoder.encode(prompt)
        with_first_token, span = engine.encoder.spanned(prompt.text, example.span)
        shift = len(with_first_token) - len(sequence)
        outside = [index for index in range(len(sequence)) if index + shift not in span]
        drawn = [outside[0], *generator.choice(outside, _OTHER_TOKENS_PER_TEXT - 1).tolist()]
        sequences.append(sequence)
        read.append([range(index, index + 1) for index in drawn])
    return capture(engine, sequences, read, [layer]).pooled.reshape(-1, model.width)


@stage(Turn, role="fit")
def turn(
    ctx: StageContext,
    folder: Path,
    model: Model,
    planes: Planes,
    train: TrainSplit,
    activations: Activations,
    fitted_rows: WithFittedRows,
    order: Sequence[str],
    question: str,
    steps: int,
    layer: int | None,
    placebos: int,
    seed: int,
) -> TurnResult:
    """The edit acts at `layer`, or else at the chosen plane's."""
    layer = planes.result.chosen.layer if layer is None else layer
    places = places_of(train, order)
    shuffled = np.random.default_rng(0).permutation(len(places))
    _, one_of_each_label = np.unique(places, return_index=True)
    kept = np.union1d(shuffled[:_MOST_LABELLED], one_of_each_label)
    labelled = activations.at(layer, planes.result.position)[kept]
    texts = [train.examples[index] for index in np.sort(shuffled[:TEXTS_READ])]
    unlabelled = _other_tokens(ctx, model, texts, question, layer)

    shape = Shape(len(order), cyclic=True)
    rotation = fit_rotation(planes.at(layer), shape, labelled, places[kept], unlabelled, fitting_device(ctx, model))
    keep(folder, **asdict(rotation), random_planes=random_planes(labelled, places[kept], placebos, seed))
    edit = rotation.edit(layer, steps / len(order))
    save_edit(ctx, folder, edit, model, fitted_rows.fitted_on.to_json())
    example = f"as from {order[0]} to {order[steps]}"
    words = f"turns the circle at layer {layer} by {steps} of its {len(order)} places, {example}"
    return TurnResult(layer=layer, steps=steps, labels=len(order), edit=edit.identity, words=words)
