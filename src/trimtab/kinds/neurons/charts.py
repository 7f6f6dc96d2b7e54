"""The charts of a neuron sweep."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from trimtab.core.files import Record
from trimtab.display.charts import BLUE, GREY, chart


@chart(2.6)
def masses(axes: Axes, by_sort: Record) -> None:
    """The share of neurons, and of random directions, whose mass is at least each value."""
    for key, label, colour, style in (("neurons", "neurons", BLUE, "-"), ("random", "random directions", GREY, "--")):
        descending = sorted(by_sort[key], reverse=True)
        shares = np.arange(1, len(descending) + 1) / len(descending)
        axes.step(descending, shares, where="post", color=colour, ls=style, label=label)
    axes.set(xlabel="Word-cluster mass", ylabel="Share at or above it", yscale="log")
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    axes.tick_params(which="minor", labelleft=False)


@chart(2.2)
def survey(axes: Axes, summaries: Sequence[Record]) -> None:
    """By block, the share of sampled neurons above the random directions' 95th percentile."""
    blocks = [summary["block"] for summary in summaries]
    shares = [summary["above_percentile"] for summary in summaries]
    axes.plot(blocks, shares, "o-", color=BLUE, label="neurons")
    axes.axhline(0.05, color="black", ls="--", lw=1, label="chance")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="Block", ylabel="Above the percentile")
