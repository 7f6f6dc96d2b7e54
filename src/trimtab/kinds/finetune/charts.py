"""The charts of a fine-tune."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from trimtab.display.charts import BLUE, GREY, chart
from trimtab.display.training_chart import by_step

__all__ = ["by_step", "trait_by_push"]


@chart(2.8)
def trait_by_push(axes: Axes, runs: Sequence[Mapping[str, Any]], base: float | None, is_share: bool) -> None:
    for repeat, marker in zip(sorted({run["repeat"] for run in runs}), cycle("os^Dv"), strict=False):
        own = [run for run in runs if run["repeat"] == repeat]
        pushes, traits = ([run[name] for run in own] for name in ("push", "behaviour"))
        axes.plot(pushes, traits, marker=marker, color=BLUE, fillstyle="none", linewidth=0.6, label=f"seed {repeat}")
    if base is not None:
        axes.axhline(base, color=GREY, linestyle=":", label="base model")
    if is_share:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="The mean push of the samples", ylabel="The trait after training")
