"""The control for text length: how well an example's place in the plane follows from its number of tokens alone."""

from pathlib import Path

import numpy as np
from jaxtyping import Float

from trimtab.core.result import Result
from trimtab.evaluate.probe_length import measures_of
from trimtab.kinds.circle.fit import Planes
from trimtab.methods.length_probe import Lengths, Thresholds
from trimtab.model.tokens import Encoder
from trimtab.stages.activations import Activations
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.model import Model
from trimtab.stages.sets import Split, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_THRESHOLDS = 32
_IN_TOKENS = slice(-4, None)
"""Characters are left out, since a few labels may all be spelled with different numbers of them."""


def _lengths(encoder: Encoder, split: Split) -> Lengths:
    return np.array([measures_of(encoder, example)[_IN_TOKENS] for example in split.examples], np.float64)


class PlacesByLength(Arrays):
    """A regression of the coordinates in the chosen plane on a text's length, and on a span's length and position."""

    def predicted(self, encoder: Encoder, split: Split) -> Float[np.ndarray, "examples 2"]:
        features = Thresholds(self["measures"], self["thresholds"]).features(_lengths(encoder, split))
        return features @ self["weights"].T + self["bias"]

    def as_tested(self) -> None:
        """It is a control, so the held-out log does not count it."""


@stage(PlacesByLength, role="fit")
def places_by_length(
    ctx: StageContext, folder: Path, model: Model, planes: Planes, train: TrainSplit, activations: Activations
) -> Result:
    from sklearn.linear_model import Ridge

    layer = planes.result.chosen.layer
    points = planes.at(layer).coordinates(activations.at(layer, planes.result.position))
    lengths = _lengths(model.encoder(ctx), train)
    thresholds = Thresholds.at_quantiles(lengths, _THRESHOLDS)
    fit = Ridge().fit(thresholds.features(lengths).astype(np.float64), points)
    return keep(
        folder, measures=thresholds.measures, thresholds=thresholds.values, weights=fit.coef_, bias=fit.intercept_
    )
