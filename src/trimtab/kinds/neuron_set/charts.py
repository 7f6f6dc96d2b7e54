"""The chart of a neuron set."""

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from trimtab.core.files import Record
from trimtab.display.charts import BLUE, RED, chart


@chart(2.4)
def flips(axes: Axes, search: Record) -> None:
    """The share of select prompts that flip, against the number of best-ranked neurons that are copied."""
    sizes, shares = zip(*search["curve"], strict=True)
    axes.plot(sizes, shares, "o-", ms=4, color=BLUE, label="the best-ranked")
    axes.axhline(search["flips"], color="black", ls="--", lw=1, label="aim")
    if search["size"]:
        axes.axvline(search["size"], color=RED, lw=1.2, label="chosen set")
    axes.set(xlabel="Neurons copied", ylabel="Select prompts flipped", xscale="log")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
