"""The chart of a lens study."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter

from trimtab.core.files import Record
from trimtab.display.charts import BLUE, ORANGE, chart


@chart(2.6)
def kl_by_layer(axes: Axes, layers: Sequence[Record]) -> None:
    depths = [one["layer"] for one in layers]
    for name, style, colour in (("logit", "s--", ORANGE), ("tuned", "o-", BLUE)):
        kls = [one[name]["value"] for one in layers]
        axes.plot(depths, kls, style, ms=4, color=colour, label=f"{name} lens")
    axes.set(xlabel="Layer", ylabel="KL to the final prediction (nats)", yscale="log")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
