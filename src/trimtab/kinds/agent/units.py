"""The units that the agent examines. A unit is a neuron, a dictionary's feature, or a random direction.

All units have one form, so that no tool can treat a random direction differently from a real unit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from trimtab.core.edit import Edit, Place, Step, units_of
from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt
from trimtab.core.result import Result
from trimtab.kinds.features.dictionary import StoredDictionary, require_same_model
from trimtab.model.tokens import Encoder, Tokens
from trimtab.stages.architecture import neuron_writes, neurons_in
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit, Split
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

if TYPE_CHECKING:
    from torch import Tensor

    from trimtab.backends.exact.engine import Engine
    from trimtab.backends.exact.watching import Watched

GREATEST = 10
"""A unit's values are scaled so that the one furthest from zero on the select texts is this far."""
_TEXTS_FOR_THE_NORM = 64

Values = Float[np.ndarray, "tokens units"]
PerUnit = Float[np.ndarray, " units"]


@dataclass(frozen=True)
class UnitWeights:
    """A unit's raw value is `activations @ read + bias` where that passes its threshold, and otherwise 0."""

    read: Float[np.ndarray, "units size"]
    bias: PerUnit
    threshold: PerUnit
    write: Float[np.ndarray, "units width"]
    """The direction in the residual stream that pushing the unit adds."""
    centre: PerUnit
    scale: PerUnit

    @classmethod
    def linear(cls, read: np.ndarray, write: np.ndarray) -> "UnitWeights":
        """Units with no bias and no threshold, whose values are not yet centred or scaled."""
        zeros = np.zeros(len(read), np.float32)
        return cls(read.astype(np.float32), zeros, zeros - np.inf, units_of(write), zeros, zeros + 1)

    def values(self, products: Values) -> Values:
        """The values at tokens whose activations have these products with `read`."""
        raw = products + self.bias
        return (np.where(raw > self.threshold, raw, 0) - self.centre) * self.scale


class TokenValues(NamedTuple):
    pieces: list[str]
    """Each token's text."""
    values: Values


class Peaks(NamedTuple):
    """How far each unit goes on each text."""

    high: Float[np.ndarray, "texts units"]
    """Its highest value at any token."""
    low: Float[np.ndarray, "texts units"]
    """Its lowest value, negated, so that a greater number is again a stronger response."""
    tokens: Float[np.ndarray, " texts"]

    @classmethod
    def of(cls, by_text: Sequence[Values]) -> "Peaks":
        """A text with no tokens has peaks of zero."""
        filled = [values if len(values) else np.zeros((1, values.shape[1])) for values in by_text]
        return cls(
            high=np.array([values.max(axis=0) for values in filled]),
            low=np.array([-values.min(axis=0) for values in filled]),
            tokens=np.array([len(values) for values in filled], float),
        )

    def toward(self, side: str, unit: int) -> Float[np.ndarray, " texts"]:
        return (self.high if side == "high" else self.low)[:, unit]


def plain_text(encoder: Encoder, text: str) -> "Watched":
    """A text with no chat template, after a first token that is not read."""
    from trimtab.backends.exact.watching import watched

    return watched(encoder, Prompt("", chat=False), text, "all")


def _products(engine: "Engine", texts: Sequence[str], place: Place, read: np.ndarray) -> list[TokenValues]:
    """Each text's activations times `read`. Tokens beyond the model's context are left out."""
    from trimtab.backends.exact.unit_values import projected_tokens

    context = engine.config.max_position_embeddings
    tokenized = [plain_text(engine.encoder, text) for text in texts]
    projected = projected_tokens(engine, [Tokens(one.ids[:context], 1) for one in tokenized], place, read)
    found = []
    for one, products in zip(tokenized, projected, strict=True):
        kept = [index for index in one.read if index < context]
        if not np.isfinite(products[kept]).all():
            raise BadInput("The model's activations are not finite. Try `model.dtype: float32` or `bfloat16`.")
        found.append(TokenValues([one.pieces[index] for index in kept], products[kept]))
    return found


class UnitsResult(Result):
    names: list[str]
    """The real units, and then the random directions."""
    real: int
    """How many of them are real."""
    block: int | None
    """The block of the neurons, or None for features."""
    layer: int
    """The layer of the residual stream that the units write to."""
    norm: float
    """The median norm of the residual stream there, which is the size of a push at strength 1."""


class Units(Arrays):
    """The units' weights, and their peaks on the select texts."""

    result: UnitsResult

    @cached_property
    def weights(self) -> UnitWeights:
        return UnitWeights(**{name: self[name] for name in UnitWeights.__annotations__})

    @cached_property
    def select_peaks(self) -> Peaks:
        return Peaks(*(self[name] for name in Peaks._fields))

    def as_tested(self) -> None:
        """It is the claims about the units that are tested."""

    def along(self, ctx: StageContext, model: Model, texts: Sequence[str]) -> list[TokenValues]:
        """Every unit's value at each token of each text."""
        block, weights = self.result.block, self.weights
        if block is not None and neurons_in(ctx, model, block) != weights.read.shape[1]:
            raise BadInput(f"This model has another number of neurons in block {block} than the one that was examined.")
        products = _products(model.engine(ctx), texts, _place(block, self.result.layer), weights.read)
        return [TokenValues(one.pieces, weights.values(one.values)) for one in products]

    def peaks(self, ctx: StageContext, model: Model, texts: Sequence[str]) -> Peaks:
        return Peaks.of([one.values for one in self.along(ctx, model, texts)])

    def push(self, unit: int, strength: float) -> Edit:
        """The edit that adds a unit's direction, at a fraction of the residual stream's norm."""
        return Edit((Step.along(self.weights.write[unit], self.result.layer, beta=strength * self.result.norm),))


def _place(block: int | None, layer: int) -> Place:
    return layer if block is None else (block, "neurons")


def require_units(
    ctx: StageContext, model: Model, block: int | None, dictionary: StoredDictionary | None, indices: Sequence[int]
) -> None:
    """Refuse a neuron or a feature that does not exist."""
    if dictionary:
        require_same_model(dictionary, model)
        key, holder, count = "features", "the dictionary's", dictionary.result.size
    else:
        assert block is not None
        key, holder, count = "neurons", f"block {block}'s", neurons_in(ctx, model, block)
    if max(indices) >= count:
        raise BadInput(f"`agent.{key}` holds {max(indices)}, and {holder} are 0 to {count - 1}.")


def _threshold_for(raw: Float[np.ndarray, " tokens"], active: int) -> float:
    """The threshold that this many of the values pass, or a few more where some are equal."""
    least_active = np.sort(raw)[-active]
    below = raw[raw < least_active]
    return float((least_active + below.max()) / 2) if len(below) else float(least_active) - 1


def _as_sparse_as_the_features(
    weights: UnitWeights, products: Values, dictionary: StoredDictionary, indices: Sequence[int], active: Sequence[int]
) -> UnitWeights:
    """Give the features their biases and thresholds, and make each random direction fire as often as one of them.

    `active` is the number of select tokens at which each feature fires. A TopK dictionary has no fixed threshold, so
    such a feature gets the one that it passes as often. A random direction's least active value is also made the same
    share of its greatest as the feature's is.
    """
    bias, threshold = weights.bias.copy(), weights.threshold.copy()
    for unit in range(len(bias)):
        like = unit % len(indices)
        if unit == like:
            bias[unit] = dictionary.weights.bias[indices[unit]]
            matched = _threshold_for(products[:, unit] + bias[unit], active[unit])
            threshold[unit] = matched if dictionary.result.top_k else dictionary.weights.threshold[indices[unit]]
        else:
            cut = _threshold_for(products[:, unit], active[like])
            features_range = products[:, like].max() + bias[like] - threshold[like]
            threshold[unit] = threshold[like] * (products[:, unit].max() - cut) / features_range
            bias[unit] = threshold[unit] - cut
    return replace(weights, bias=bias, threshold=threshold)


def _active_tokens(
    engine: "Engine", texts: Sequence["Watched"], dictionary: StoredDictionary, indices: Sequence[int]
) -> list[int]:
    """At how many tokens of the texts each of these features fires."""
    from trimtab.backends.exact.watching import readings

    encode = dictionary.weights.on(engine.device, dictionary.result.top_k)

    def count(states: "Tensor") -> "Tensor":
        return (encode(states[0])[:, list(indices)] > 0).float().sum(0)[None, None]

    by_text = readings(engine, texts, [dictionary.result.layer], count)
    counts = np.concatenate(by_text, axis=1).sum(axis=(0, 1)).astype(int).tolist()
    if 0 in counts:
        raise BadInput(
            f"Feature {indices[counts.index(0)]} fires on none of the select texts, so there is nothing to examine. "
            "Give `prompts` more texts, or take it out of `agent.features`."
        )
    return counts


def _on_one_scale(weights: UnitWeights, products: Values) -> UnitWeights:
    """Centre each unit on its median and scale it, since the size of its values would give a random direction away."""
    raw = weights.values(products)
    centre = np.median(raw, axis=0)
    furthest = np.abs(raw - centre).max(axis=0)
    return replace(weights, centre=centre, scale=GREATEST / np.where(furthest > 0, furthest, 1))


def _median_norm(engine: "Engine", texts: Sequence["Watched"], layer: int) -> float:
    from trimtab.backends.exact.watching import readings

    norms = readings(engine, texts, [layer], project=lambda states: states.norm(dim=-1, keepdim=True))
    return float(np.median(np.concatenate(norms, axis=1)))


def texts_of(split: Split, most: int) -> list[str]:
    return [case.prompt.text for case in split.cases(1, most)]


@stage(Units, role="fit")
def agent_units(
    ctx: StageContext,
    folder: Path,
    model: Model,
    select: SelectSplit,
    block: int | None,
    dictionary: StoredDictionary | None,
    indices: Sequence[int],
    random: int,
    texts: int,
    seed: int,
) -> UnitsResult:
    """Draw the random directions, and put them and the real units on one scale, by their values on the select texts.

    Beside neurons, a random direction is a random weighted sum of the block's neurons, which reads and writes as that
    sum does. Beside features, it is a random direction of the residual stream with a threshold.
    """
    engine, generator = model.engine(ctx), np.random.default_rng(seed)
    if dictionary:
        layer, drawn = dictionary.result.layer, generator.standard_normal((random, model.width))
        read = np.vstack([dictionary.weights.encoder.T[list(indices)], drawn])
        weights = UnitWeights.linear(read, np.vstack([dictionary.weights.decoder[list(indices)], drawn]))
        names = [f"feature {index}" for index in indices]
    else:
        assert block is not None
        layer, writes = block + 1, neuron_writes(ctx, model, block)["writes"]
        one_hot = np.arange(len(writes)) == np.array(indices)[:, None]
        read = np.vstack([one_hot, generator.standard_normal((random, len(writes)))])
        weights = UnitWeights.linear(read, read @ writes)
        names = [f"neuron {block}.{index}" for index in indices]

    select_texts = texts_of(select, texts)
    tokenized = [plain_text(engine.encoder, text) for text in select_texts]
    by_text = [one.values for one in _products(engine, select_texts, _place(block, layer), weights.read)]
    products = np.concatenate(by_text)
    if dictionary:
        active = _active_tokens(engine, tokenized, dictionary, indices)
        weights = _as_sparse_as_the_features(weights, products, dictionary, indices, active)
    weights = _on_one_scale(weights, products)

    keep(folder, **vars(weights), **Peaks.of([weights.values(one) for one in by_text])._asdict())
    return UnitsResult(
        names=[*names, *(f"random {number + 1}" for number in range(random))],
        real=len(indices),
        block=block,
        layer=layer,
        norm=_median_norm(engine, tokenized[:_TEXTS_FOR_THE_NORM], layer),
    )
