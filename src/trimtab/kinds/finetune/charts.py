"""The chart of a fine-tune."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from trimtab.display.charts import BLUE, GREY, ORANGE, chart

_STYLES = {"plain": (ORANGE, "--"), "protected": (BLUE, "-"), "control": (GREY, ":")}


@chart(2.6)
def loss_by_step(axes: Axes, curves: Mapping[str, Sequence[Sequence[float]]]) -> None:
    for arm, points in curves.items():
        colour, dashes = _STYLES[arm]
        steps, losses = zip(*points, strict=True)
        axes.plot(steps, losses, dashes, color=colour, marker="o" if len(points) == 1 else None, label=arm)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Step", ylabel="Training loss, in nats per token")
    axes.set_ylim(bottom=0)
