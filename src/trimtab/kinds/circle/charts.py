"""The charts of a circle study."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from trimtab.core.files import Record
from trimtab.display.charts import BLUE, GREEN, GREY, ORANGE, chart

_MOST_NAMES = 31
_LONGEST_NAME = 24


@chart(4.4)
def plane(axes: Axes, picture: Record, components: Sequence[int], shape: str) -> None:
    """The labels' means are joined in the given order, so a wrong order crosses the picture."""
    labels, means = picture["labels"], np.array(picture["means"])
    points = np.array(picture["points"])
    colours = colormaps["turbo"]((np.array(picture["places"]) + 0.5) / len(labels))
    axes.scatter(points[:, 0], points[:, 1], c=colours, s=9, alpha=0.6, linewidths=0)
    axes.plot(*np.array(picture["curve"]).T, "--", color=GREY, lw=1, label=f"fitted {shape}")
    path = np.concatenate([means, means[:1]]) if shape == "circle" else means
    axes.plot(*path.T, "o-", color="black", lw=1, ms=4, label="means, in the given order")
    outward = means - means.mean(axis=0)
    outward /= np.linalg.norm(outward, axis=1, keepdims=True).clip(min=1e-12)
    for index in range(0, len(labels), 1 + (len(labels) - 1) // _MOST_NAMES):
        across, up = outward[index]
        side = "left" if across > 0 else "right"
        name = labels[index][:_LONGEST_NAME]
        axes.annotate(name, means[index], (12 * across, 12 * up), textcoords="offset points", ha=side, va="center")
    axes.set(xlabel=f"Principal component {components[0]}", ylabel=f"Principal component {components[1]}")
    axes.margins(0.12)
    axes.set_aspect("equal", adjustable="datalim")


@chart(2.2)
def fits_of_orders(axes: Axes, counts: Sequence[int], fit: float) -> None:
    axes.stairs(counts, np.linspace(0, 1, len(counts) + 1), fill=True, color=GREY, alpha=0.6, label="other orders")
    axes.axvline(fit, color=BLUE, lw=2, label="the given order")
    axes.set(xlabel="Fit on held-out examples", ylabel="Orders", xlim=(-0.01, 1.01))
    axes.xaxis.set_major_formatter(PercentFormatter(1))


@chart(2.4)
def by_layer(axes: Axes, scores: Sequence[Record], planes: Sequence[Record], chosen: int, shape: str) -> None:
    layers = [one["layer"] for one in scores]
    axes.plot(layers, [one["fit"] for one in scores], "o-", ms=4, color=BLUE, label="fit of the given order")
    axes.plot(layers, [one["size"] for one in planes], "s--", ms=4, color=ORANGE, label=f"size of the {shape}")
    axes.axvline(chosen, color=GREEN, ls=":", label="chosen layer")
    axes.set(xlabel="Layer", ylabel="Share of the variance", ylim=(0, 1.05))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
