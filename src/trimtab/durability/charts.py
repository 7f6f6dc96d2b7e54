"""The charts of a test of durability."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from trimtab.display.charts import BLUE, GREEN, GREY, ORANGE, RED, chart

_OTHER_STYLES = [(ORANGE, "^"), (GREEN, "D"), (RED, "v"), ("#CC79A7", "P")]
_SPREAD = 0.05
"""How far apart the arms are drawn, so that equal values do not hide one another."""


@chart(2.8)
def curves(
    axes: Axes,
    ticks: Sequence[Any],
    arms: Mapping[str, Sequence[Mapping[str, float] | None]],
    tested: str,
    original: str,
    labels: Sequence[str],
    is_share: bool = False,
) -> None:
    """A line for each arm, with an interval or None at each tick. `labels` names the two axes."""
    other_styles = cycle(_OTHER_STYLES)
    for index, (arm, intervals) in enumerate(arms.items()):
        colour, marker = {original: (GREY, "s"), tested: (BLUE, "o")}.get(arm) or next(other_styles)
        value, low, high = (
            np.array([one[part] if one else np.nan for one in intervals]) for part in ("value", "low", "high")
        )
        places = np.arange(len(ticks)) + _SPREAD * (index - (len(arms) - 1) / 2)
        line = f"{marker}-" if arm == tested else f"{marker}--"
        axes.errorbar(places, value, [value - low, high - value], fmt=line, color=colour, elinewidth=0.8, label=arm)
    axes.set_xticks(range(len(ticks)), [str(tick) for tick in ticks])
    axes.set(xlabel=labels[0], ylabel=labels[1])
    if is_share:
        axes.set_ylim(-0.04, 1.04)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
