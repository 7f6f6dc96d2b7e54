"""The charts of a diff."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from trimtab.core.files import Record
from trimtab.display.charts import BLUE, chart


@chart(2.2)
def kl_by_position(axes: Axes, kls: Sequence[float]) -> None:
    axes.plot(range(1, len(kls) + 1), kls, "o-", color=BLUE, markersize=3, label="mean over prompts")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Token of the reply", ylabel="KL, in nats")
    axes.set_ylim(bottom=0)


@chart(2.2)
def shift_by_layer(axes: Axes, layers: Sequence[Record]) -> None:
    shifts = [one["shift"] for one in layers]
    axes.plot([one["layer"] for one in layers], shifts, "o-", color=BLUE, markersize=3, label="mean shift")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="Layer", ylabel="Share of the usual norm")
    axes.set_ylim(bottom=0)
