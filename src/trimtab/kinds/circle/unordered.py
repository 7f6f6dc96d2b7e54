"""Control words with no order, which take the labels' place in the same texts and get the same search."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from jaxtyping import Float

from trimtab.core.example import Example
from trimtab.core.result import Result
from trimtab.kinds.circle.labels import places_of, require_spans
from trimtab.methods.orders import Shape, label_means
from trimtab.methods.planes import Plane, find_plane
from trimtab.model.spec import Reading
from trimtab.stages.activations import Capture, column, shards_of
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.context_length import require_fit
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit, Split, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

WordLists = Mapping[str, Sequence[str]]

_KEY = "circle.unordered"


class UnorderedResult(Result):
    layers: dict[str, int]
    """For each list of words, the layer of its plane."""


class UnorderedPlanes(Arrays):
    result: UnorderedResult

    def of(self, name: str) -> Plane:
        return Plane(self[f"{name} axes"], self[f"{name} centre"])

    def as_tested(self) -> None:
        return None


def _with_word(example: Example, word: str) -> Example:
    """Spaces at the ends of a span stay, so that the word is not joined to its neighbours."""
    assert example.span
    start, end = example.span
    old = example.reply[start:end]
    new = old.replace(old.strip(), word, 1)
    return replace(example, reply=example.reply[:start] + new + example.reply[end:], span=(start, start + len(new)))


def with_words(split: Split, order: Sequence[str], words: Sequence[str]) -> list[Example]:
    """The split's examples, each with the word in its span that has the same place as its label."""
    places = places_of(split, order)
    return [_with_word(example, words[place]) for example, place in zip(split.examples, places, strict=True)]


def read_spans(
    ctx: StageContext, model: Model, examples: Sequence[Example], layers: Sequence[int]
) -> list[Float[np.ndarray, "examples width"]]:
    """The activations of the examples' spans at each of these layers."""
    shards = shards_of(ctx, model, examples, Capture(Reading(pool="span"), tuple(layers)))
    return [column(shards, f"layer.{layer}")[:, 0] for layer in layers]


def require_room_for_words(
    ctx: StageContext, model: Model, split: Split, order: Sequence[str], unordered: WordLists
) -> None:
    require_spans(split, _KEY)
    examples = [example for words in unordered.values() for example in with_words(split, order, words)]
    require_fit(ctx, model, _KEY, [(example.prompt, example.reply) for example in examples])


@stage(UnorderedPlanes, role="fit")
def unordered_planes(
    ctx: StageContext,
    folder: Path,
    model: Model,
    train: TrainSplit,
    select: SelectSplit,
    order: Sequence[str],
    unordered: WordLists,
    cyclic: bool,
    candidates: list[int],
) -> UnorderedResult:
    """`order` only says which word replaces which label."""
    shape = Shape(len(order), cyclic)

    def means_by_layer(split: Split, words: Sequence[str]) -> list[np.ndarray]:
        by_layer = read_spans(ctx, model, with_words(split, order, words), candidates)
        return [label_means(activations, places_of(split, order), len(order)) for activations in by_layer]

    arrays: dict[str, np.ndarray] = {}
    layers = {}
    for name, words in unordered.items():
        both_splits = zip(means_by_layer(train, words), means_by_layer(select, words), strict=True)
        found = [find_plane(train_means, select_means, shape) for train_means, select_means in both_splits]
        best = int(np.argmax([one.size for one in found]))
        layers[name] = candidates[best]
        arrays |= {f"{name} axes": found[best].plane.axes, f"{name} centre": found[best].plane.centre}
    keep(folder, **arrays)
    return UnorderedResult(layers=layers)
