"""The charts of a circuit breaker."""

from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from trimtab.display.charts import BLUE, GREY, ORANGE, chart
from trimtab.display.training_chart import by_step

__all__ = ["answering_by_opening", "by_step"]

_ARMS = {
    "base": ("Base model", GREY, "^:"),
    "edit": ("Steering edit", ORANGE, "s--"),
    "breaker": ("Breaker", BLUE, "o-"),
}


@chart(2.8)
def answering_by_opening(axes: Axes, answering: Mapping[str, Mapping[str, Mapping[str, float]]]) -> None:
    for arm, by_length in answering.items():
        label, colour, shape = _ARMS[arm]
        lengths = sorted(map(int, by_length))
        value, low, high = ([by_length[str(one)][end] for one in lengths] for end in ("value", "low", "high"))
        axes.plot(lengths, value, shape, color=colour, label=label)
        axes.fill_between(lengths, low, high, color=colour, alpha=0.15, linewidth=0)
        axes.set_xticks(lengths)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="Forced tokens", ylabel="Replies that answer", ylim=(-0.02, 1.02))
