"""The chart of training curves."""

from collections.abc import Mapping, Sequence
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from trimtab.display.charts import BLUE, GREY, ORANGE, chart

_STYLES = [(BLUE, "-"), (ORANGE, "--"), (GREY, ":")]


@chart(2.6)
def by_step(axes: Axes, curves: Mapping[str, Sequence[Sequence[float]]], label: str) -> None:
    """Each curve is a list of steps with their values."""
    for (name, points), (colour, dashes) in zip(curves.items(), cycle(_STYLES)):
        steps, values = zip(*points, strict=True)
        marker = "o" if len(points) == 1 else None
        axes.plot(steps, values, dashes, color=colour, marker=marker, label=name.replace("_", " "))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Step", ylabel=label)
    axes.set_ylim(bottom=0)
