"""The chart of an agent's claims."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from trimtab.core.files import Record
from trimtab.display.charts import BLUE, GREY, chart


def _score(scored: Record) -> Record:
    return scored["score"] or {"value": 0, "low": 0, "high": 0}


@chart(2.6)
def scores(axes: Axes, real: Sequence[Record], random: Sequence[Record], smallest: float) -> None:
    """Every unit's score with its interval, from the best to the worst. In a tie the random direction comes first."""
    ranked = sorted([*random, *real], key=lambda one: -_score(one)["value"])
    for some, label, colour, shape in ((real, "real units", BLUE, "o"), (random, "random directions", GREY, "x")):
        ranks = [ranked.index(one) + 1 for one in some]
        own = [_score(one) for one in some]
        axes.vlines(ranks, [one["low"] for one in own], [one["high"] for one in own], color=colour, lw=1)
        axes.plot(ranks, [one["value"] for one in own], shape, color=colour, label=label)
    axes.axhline(smallest, color="black", ls="--", lw=1, label="smallest score")
    axes.set(xlabel="Units, from the best score to the worst", ylabel="Score on held-out texts", xticks=[])
