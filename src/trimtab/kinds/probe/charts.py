"""The charts of a probe study."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Arc
from matplotlib.ticker import MaxNLocator

from trimtab.core.files import Record
from trimtab.display.charts import BLUE, BROAD, GREEN, GREY, ORANGE, RED, chart
from trimtab.display.figures import METRICS

_COLOURS = (BLUE, ORANGE, GREEN, RED, "#CC79A7", "#56B4E9", "black", GREY)
_MARKERS = "os^Dv<>P"
_ARC_FLATTENING = 0.6
"""An arc's height is its width to this power, so that long edges stay within the chart."""


def _plot_by_layer(axes: Axes, points: Sequence[Record], key: str, style: str, colour: str, label: str) -> None:
    layers = [point["layer"] for point in points]
    values = [point[key] for point in points]
    axes.plot(layers, values, style, ms=4, color=colour, label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


@chart(2.8)
def score_by_layer(axes: Axes, probes: Record, chance: float) -> None:
    """Each probe's select score, with a line for each position."""
    positions = dict.fromkeys(point["position"] for point in probes["curve"])
    for position, colour in zip(positions, cycle(_COLOURS)):
        points = [point for point in probes["curve"] if point["position"] == position]
        _plot_by_layer(axes, points, "score", "o-", colour, f"linear, at {position}")
    _plot_by_layer(axes, probes["mlp_curve"], "score", "s", "black", "MLP")
    axes.plot(probes["chosen"]["layer"], probes["chosen"]["score"], "*", ms=16, color=RED, label="chosen")
    if probes["expected_layer"] is not None:
        axes.axvline(probes["expected_layer"], color=GREY, ls=":", label="expected layer")
    axes.axhline(chance, color="black", ls="--", lw=1, label="chance")
    axes.set(xlabel="Layer", ylabel=f"{METRICS[probes['metric']]} on select")


@chart(1.9)
def beside_controls(
    axes: Axes, controls: Sequence[float | None], value: float, controls_label: str, label: str, unit: str
) -> None:
    """One value as a line, over a histogram of its controls' values."""
    measured = [control for control in controls if control is not None]
    axes.hist(measured, bins=30, color=GREY, label=controls_label)
    axes.axvline(value, color=RED, lw=2, label=label)
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.set(xlabel=unit, ylabel="Count")


@chart(3.4)
def components(axes: Axes, points: Record, names: Sequence[str]) -> None:
    """Examples on two principal components, coloured by the first numeric target or by the commonest classes."""
    first, second = np.array(points["pca"]).T
    targets = np.array(points["targets"])
    if targets.ndim == 2:
        dots = axes.scatter(first, second, c=targets[:, 0], s=12, cmap="cividis")
        axes.figure.colorbar(dots, label=names[0])
    else:
        counts = np.bincount(targets[targets >= 0])
        commonest_first = np.argsort(-counts, kind="stable")
        for index, colour, marker in zip(commonest_first, _COLOURS, _MARKERS, strict=False):
            in_class = targets == index
            label = names[index][:24]
            axes.scatter(first[in_class], second[in_class], s=12, color=colour, marker=marker, alpha=0.7, label=label)
    axes.set(xlabel="First principal component", ylabel="Second")


@chart(4.2)
def predictions(axes: Axes, points: Record, names: Sequence[str]) -> None:
    """The predictions of the first numeric target, against its true values.

    Two targets are drawn as a map instead, with the first running upward as latitude does.
    """
    true = np.array(points["targets"]).T
    predicted = np.array(points["outputs"]).T
    if len(names) == 2:
        axes.plot([true[1], predicted[1]], [true[0], predicted[0]], color="#D9DDE3", lw=0.4, zorder=1)
        axes.scatter(true[1], true[0], s=9, color=BLUE, label="true", zorder=2)
        axes.scatter(
            predicted[1], predicted[0], s=11, color=ORANGE, marker="x", linewidths=0.8, label="predicted", zorder=2
        )
        axes.set(xlabel=names[1], ylabel=names[0])
    else:
        axes.scatter(true[0], predicted[0], s=9, color=BLUE)
        axes.axline((true[0, 0], true[0, 0]), slope=1, color="black", lw=0.8)
        axes.set(xlabel=names[0], ylabel="Predicted")


@chart(2.3)
def uuas_by_layer(axes: Axes, curve: Sequence[Record]) -> None:
    """The structural probe's select score, with a line for each rank."""
    ranks = sorted({point["rank"] for point in curve}, reverse=True)
    for rank, colour, marker in zip(ranks, cycle(_COLOURS), cycle(_MARKERS)):
        points = [point for point in curve if point["rank"] == rank]
        _plot_by_layer(axes, points, "uuas", f"{marker}-", colour, f"rank {rank}")
    axes.set(xlabel="Layer", ylabel="UUAS on select")


def _draw_edge(axes: Axes, edge: Sequence[int], colour: str, line_style: str, *, above: bool) -> None:
    left, right = edge
    width = right - left
    centre = ((left + right) / 2, 0.2 if above else -0.2)
    start, end = (0, 180) if above else (180, 360)
    axes.add_patch(Arc(centre, width, width**_ARC_FLATTENING, theta1=start, theta2=end, color=colour, ls=line_style))


@chart(3.0, BROAD)
def tree(axes: Axes, sentence: Record) -> None:
    """A sentence, with the treebank's parse above it and the structural probe's below."""
    for edge in sentence["gold"]:
        _draw_edge(axes, edge, "black", "-", above=True)
    for edge in sentence["found"]:
        if edge in sentence["gold"]:
            _draw_edge(axes, edge, BLUE, "-", above=False)
        else:
            _draw_edge(axes, edge, RED, "--", above=False)
    for index, word in enumerate(sentence["words"]):
        axes.text(index, 0, word[:12], ha="center", va="center", size=7.5)
    widest = max(right - left for left, right in sentence["gold"] + sentence["found"])
    height = 0.3 + widest**_ARC_FLATTENING / 2
    axes.set(xlim=(-0.7, len(sentence["words"]) - 0.3), ylim=(-height, height))
    axes.axis("off")
