"""Find a plane at each layer, and choose one. No stage here is given the order of the labels."""

from pathlib import Path

from trimtab.core.artifact import Tested
from trimtab.core.edit import Direction
from trimtab.core.result import Result
from trimtab.kinds.circle.labels import labels_of, places_of
from trimtab.methods.orders import Shape, label_means
from trimtab.methods.planes import Plane, find_plane
from trimtab.stages.activations import Activations
from trimtab.stages.directions import Directions, DirectionsResult, save_directions
from trimtab.stages.sets import SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext


class LayerPlane(Result):
    layer: int
    components: tuple[int, int]
    """The principal components of the labels' means that span the plane, counted from 1."""
    order: list[str]
    """The order that fits the train split best in this plane."""
    size: float
    """The share of the variance between the labels that the shape holds, on the select split."""


class PlanesResult(DirectionsResult):
    position: str
    layers: list[LayerPlane]
    """Every layer of the model, in order."""
    chosen: LayerPlane


class Planes(Directions):
    """Each layer's plane, as a direction with two rows."""

    result: PlanesResult

    def name_at(self, layer: int) -> str:
        return f"{layer}@{self.result.position}"

    def at(self, layer: int) -> Plane:
        direction = self.by_name[self.name_at(layer)]
        assert direction.centre is not None
        return Plane(direction.vector, direction.centre)

    def as_tested(self) -> Tested:
        return Tested("plane", self.identity, self.result.chosen.layer)


def chosen_name(planes: Planes) -> str:
    return planes.name_at(planes.result.chosen.layer)


@stage(Planes, role="fit")
def planes(
    ctx: StageContext,
    folder: Path,
    train: TrainSplit,
    activations: Activations,
    select: SelectSplit,
    select_activations: Activations,
    cyclic: bool,
    candidates: list[int],
) -> PlanesResult:
    """Of the `candidates`, the layer is chosen whose shape holds the greatest share of the variance between labels."""
    labels = labels_of(train)
    shape = Shape(len(labels), cyclic)
    position = activations.positions[-1]
    train_labels, select_labels = places_of(train, labels), places_of(select, labels)
    norms = activations.residual_norms().tolist()
    directions, layers = [], []
    for layer in ctx.progress.track(range(len(norms)), "Finding planes"):
        train_means = label_means(activations.at(layer, position), train_labels, len(labels))
        select_means = label_means(select_activations.at(layer, position), select_labels, len(labels))
        found = find_plane(train_means, select_means, shape)
        directions.append(Direction(layer, position, found.plane.axes, norms[layer], centre=found.plane.centre))
        order = [labels[index] for index in found.order]
        layers.append(LayerPlane(layer=layer, components=found.components, order=order, size=found.size))
    chosen = max((layers[layer] for layer in candidates), key=lambda one: one.size)
    saved = save_directions(folder, "plane", directions)
    return PlanesResult(**dict(saved), position=position, layers=layers, chosen=chosen)
