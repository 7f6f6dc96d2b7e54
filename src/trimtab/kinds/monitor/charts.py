"""The charts of monitors and neurons."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from trimtab.core.files import Record
from trimtab.display.charts import BLUE, GREEN, GREY, ORANGE, RED, chart


@chart(2.8)
def poolings(axes: Axes, sets: Record) -> None:
    drawn = {name: own for name, own in sets.items() if all(one["auroc"] for one in own.values())}
    names = list(sets["ordinary"])
    for index, (name, colour, marker) in enumerate(zip(names, (BLUE, ORANGE, GREEN, RED, GREY), "os^Dv", strict=False)):
        value, low, high = (
            np.array([own[name]["auroc"][end] for own in drawn.values()]) for end in ("value", "low", "high")
        )
        places = np.arange(len(drawn)) + 0.1 * (index - (len(names) - 1) / 2)
        axes.errorbar(places, value, [value - low, high - value], fmt=marker, color=colour, elinewidth=1, label=name)
    axes.axhline(0.5, color="black", ls="--", lw=1, label="chance")
    axes.set_xticks(
        range(len(drawn)),
        [name[:30].replace("heldout", "held-out").replace(" in ", " in\n").replace(": ", ":\n") for name in drawn],
    )
    axes.set(ylabel="AUROC")


@chart(2.3)
def cascade(axes: Axes, curve: Sequence[Record]) -> None:
    for name, label, style, colour in (("recall", "recall", "o-", BLUE), ("alarms", "false alarms", "s--", ORANGE)):
        axes.plot(
            [one["sent"] for one in curve], [one[name]["value"] for one in curve], style, color=colour, label=label
        )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="Ordinary chat sent to the judge", ylim=(-0.03, 1.03))


@chart(2.6)
def masses(axes: Axes, found: Record) -> None:
    for name, label, colour, style in (("neurons", "neurons", BLUE, "-"), ("random", "random directions", GREY, "--")):
        own = sorted(found[name], reverse=True)
        axes.step(own, np.arange(1, len(own) + 1) / len(own), where="post", color=colour, ls=style, label=label)
    axes.set(xlabel="Word-cluster mass", ylabel="Share at or above it", yscale="log")
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    axes.tick_params(which="minor", labelleft=False)


@chart(2.2)
def survey(axes: Axes, blocks: Sequence[Record]) -> None:
    axes.plot(
        [one["block"] for one in blocks], [one["above_percentile"] for one in blocks], "o-", color=BLUE, label="neurons"
    )
    axes.axhline(0.05, color="black", ls="--", lw=1, label="chance")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="Block", ylabel="Above the percentile")


@chart(2.4)
def flips(axes: Axes, found: Record) -> None:
    axes.plot(*zip(*found["curve"], strict=True), "o-", ms=4, color=BLUE, label="the best-ranked")
    axes.axhline(found["flips"], color="black", ls="--", lw=1, label="aim")
    if found["size"]:
        axes.axvline(found["size"], color=RED, lw=1.2, label="chosen set")
    axes.set(xlabel="Neurons copied", ylabel="Select prompts flipped", xscale="log")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
