"""The charts of a monitor's section of the report."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from trimtab.core.files import Record
from trimtab.display.charts import BLUE, GREEN, GREY, ORANGE, RED, chart

_STYLES = ((BLUE, "o"), (ORANGE, "s"), (GREEN, "^"), (RED, "D"), (GREY, "v"), ("black", "x"), (BLUE, "*"))


def _tick_label(set_name: str) -> str:
    return set_name[:30].replace("heldout", "held-out").replace(" in ", " in\n").replace(": ", ":\n")


@chart(2.8)
def poolings(axes: Axes, sets: Record) -> None:
    """Each pooling's AUROC, on each set that has both classes."""
    drawn = {name: by_pooling for name, by_pooling in sets.items() if all(one["auroc"] for one in by_pooling.values())}
    names = list(sets["ordinary"])
    for index, (pooling, (colour, marker)) in enumerate(zip(names, _STYLES, strict=False)):
        aurocs = [by_pooling[pooling]["auroc"] for by_pooling in drawn.values()]
        value, low, high = (np.array([auroc[end] for auroc in aurocs]) for end in ("value", "low", "high"))
        offset = 0.1 * (index - (len(names) - 1) / 2)
        places = np.arange(len(drawn)) + offset
        axes.errorbar(
            places,
            value,
            [value - low, high - value],
            fmt=marker,
            color=colour,
            elinewidth=1,
            label=pooling.replace("_", " "),
        )
    axes.axhline(0.5, color="black", ls="--", lw=1, label="chance")
    axes.set_xticks(range(len(drawn)), [_tick_label(name) for name in drawn])
    axes.set(ylabel="AUROC")


@chart(2.3)
def cascade(axes: Axes, curve: Sequence[Record]) -> None:
    """Recall and false alarms, against the share of ordinary chat that is sent to the judge."""
    sent = [point["sent"] for point in curve]
    for name, label, style, colour in (("recall", "recall", "o-", BLUE), ("alarms", "false alarms", "s--", ORANGE)):
        rates = [point[name]["value"] for point in curve]
        axes.plot(sent, rates, style, color=colour, label=label)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="Ordinary chat sent to the judge", ylim=(-0.03, 1.03))
