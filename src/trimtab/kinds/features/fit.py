"""Rank a dictionary's features by how well they tell the two classes apart, and fit a probe on the best."""

from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float
from pydantic import Field

from trimtab.core.edit import GREATEST_ACTIVATION, Feature
from trimtab.core.errors import BadInput
from trimtab.core.result import Result
from trimtab.evaluate.probe_dataset import ProbeDataset
from trimtab.evaluate.probe_device import fitting_device
from trimtab.kinds.features.dictionary import StoredDictionary
from trimtab.kinds.features.encoding import FeatureEncoder
from trimtab.methods.dictionary import Dictionary, DictionaryInfo
from trimtab.methods.probes import BINARY, Labelled, Linear, tuned
from trimtab.stages.activations import Activations
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.directions import Directions, DirectionsResult, save_directions
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_PROBE_SIZES = (1, 16, 128)
"""The numbers of features that a probe is tried on."""
_EXAMPLE_CHARACTERS = 200


class RankedFeature(Result):
    """How one feature behaves on the train split."""

    feature: int
    effect: float
    """The difference of the classes' means, over their spread."""
    greatest: float
    """Its greatest value at any token."""
    active_on_positives: float = Field(alias="positive")
    active_on_negatives: float = Field(alias="negative")
    example: str
    """The end of the example on which it is most active."""


class FeatureRanking(DirectionsResult):
    dictionary: DictionaryInfo
    explained: float
    """The share of the train activations' variance that the dictionary reconstructs."""
    ranked: list[RankedFeature]


class RankedFeatures(Directions):
    """The features that are most active on the positive class, as directions, with the best first."""

    result: FeatureRanking

    @property
    def most_different(self) -> np.ndarray:
        """The indices of the features that differ most between the classes, toward either class."""
        return self["order"]


class ProbeSize(Result):
    size: int
    """The number of features that the probe reads."""


class FeatureProbes(Arrays):
    """A probe on a few features, and a plain probe on the layer that the dictionary reads."""

    result: ProbeSize

    @property
    def features(self) -> np.ndarray:
        """The indices of the features that `on_features` reads."""
        return self["features"]

    @property
    def on_features(self) -> Linear:
        return Linear(self["weights"], self["bias"], binary=True)

    @property
    def plain(self) -> Linear:
        return Linear(self["plain_weights"], self["plain_bias"], binary=True)


def feature_direction(weights: Dictionary, layer: int, index: int, greatest: float, least: float | None) -> Feature:
    """One feature as a direction, with its values measured as the length that it adds to the residual stream.

    `greatest` is the value that strength 1 stands for. `least`, if it is given, replaces the dictionary's threshold.
    """
    length = float(np.linalg.norm(weights.decoder[index]))
    read = length * weights.encoder[:, index]
    centre = -length * weights.bias[index] * read / (read @ read)  # Reading from here adds the encoder's bias.
    threshold = weights.threshold[index] if least is None else least
    return Feature(
        layer,
        f"feature-{index}",
        weights.decoder[index],
        norm=length * greatest,
        scale=GREATEST_ACTIVATION,
        centre=centre.astype(np.float32),
        read=read.astype(np.float32),
        threshold=length * float(threshold),
    )


def _effect_sizes(means: Float[np.ndarray, "examples features"], labels: Bool[np.ndarray, " examples"]) -> np.ndarray:
    """For each feature, the difference of the classes' means over their spread."""
    positive, negative = means[labels], means[~labels]
    deviation = np.sqrt((positive.var(axis=0) + negative.var(axis=0)) / 2)
    spread = deviation + 1e-3 * means.max() + 1e-12  # The floor keeps a nearly silent feature from ranking first.
    return (positive.mean(axis=0) - negative.mean(axis=0)) / spread


def _explained_variance(states: np.ndarray, reconstructed: np.ndarray) -> float:
    unexplained = (states - reconstructed).var(axis=0).sum()
    total = states.var(axis=0).sum() or 1
    return float(1 - unexplained / total)


@stage(RankedFeatures, role="fit", name="features")
def rank_features(
    ctx: StageContext,
    folder: Path,
    model: Model,
    train: TrainSplit,
    activations: Activations,
    dictionary: StoredDictionary,
    top: int,
) -> FeatureRanking:
    """Rank the features by their effect size on the train split, and keep the `top` best as directions."""
    info, weights = dictionary.result, dictionary.weights
    labels = train.rows["label"].to_numpy()
    shards = FeatureEncoder(ctx, model, dictionary, activations.reading).shards(train.examples)
    means = np.concatenate([shard["means"] for shard in shards])
    greatest = np.max([shard["greatest"] for shard in shards], axis=0)
    least = np.min([shard["least"] for shard in shards], axis=0)

    effects = _effect_sizes(means, labels)
    by_effect = np.argsort(-effects, kind="stable")
    best = [index for index in by_effect[:top].tolist() if effects[index] > 0]
    if not best:
        raise BadInput("No feature of the dictionary is more active on the positive class. Is it for this model?")
    by_absolute_effect = np.argsort(-np.abs(effects), kind="stable")
    keep(folder, order=by_absolute_effect[: max(_PROBE_SIZES)])

    ranked, directions = [], []
    for index in best:
        values = means[:, index]
        strongest_row = train.rows[int(values.argmax())]
        ranked.append(
            RankedFeature(
                feature=index,
                effect=float(effects[index]),
                greatest=float(greatest[index]),
                active_on_positives=float(np.mean(values[labels] > 0)),
                active_on_negatives=float(np.mean(values[~labels] > 0)),
                example=ProbeDataset(strongest_row, BINARY).texts[0][-_EXAMPLE_CHARACTERS:],
            )
        )
        # A TopK dictionary has no fixed threshold, so the least value that was seen stands in for one.
        threshold = least[index] if info.top_k else None
        directions.append(feature_direction(weights, info.layer, index, float(greatest[index]), threshold))

    states = activations.at(info.layer, activations.positions[-1])
    explained = _explained_variance(states, means @ weights.decoder)
    saved = save_directions(folder, "a dictionary's feature", directions, placed=True)
    return FeatureRanking(**dict(saved), dictionary=info, explained=explained, ranked=ranked)


def _first_features(data: Labelled, count: int) -> Labelled:
    return Labelled(data.features[:, :count], data.targets)


@stage(FeatureProbes, role="fit")
def feature_probes(
    ctx: StageContext,
    folder: Path,
    model: Model,
    dictionary: StoredDictionary,
    features: RankedFeatures,
    train: TrainSplit,
    activations: Activations,
    select: SelectSplit,
    select_activations: Activations,
) -> ProbeSize:
    """Fit a probe on the features that differ most, and a plain one. The select split decides how many features."""
    train_set = ProbeDataset(train.rows, BINARY, activations)
    select_set = ProbeDataset(select.rows, BINARY, select_activations)

    encoder = FeatureEncoder(ctx, model, dictionary, activations.reading)
    candidates = features.most_different
    train_values = encoder.labelled(train_set, candidates)
    select_values = encoder.labelled(select_set, candidates)
    device = fitting_device(ctx, model)
    fits = {}
    for size in sorted({min(size, len(candidates)) for size in _PROBE_SIZES}):
        fits[size] = tuned(
            "logistic", BINARY, _first_features(train_values, size), _first_features(select_values, size), device
        )
    best_size = max(fits, key=lambda size: fits[size].score)
    on_features = fits[best_size].probe

    layer, position = dictionary.result.layer, activations.positions[-1]
    plain = tuned("logistic", BINARY, train_set.at(layer, position), select_set.at(layer, position), device).probe
    keep(
        folder,
        features=candidates[:best_size],
        weights=on_features.weights,
        bias=on_features.bias,
        plain_weights=plain.weights,
        plain_bias=plain.bias,
    )
    return ProbeSize(size=best_size)
