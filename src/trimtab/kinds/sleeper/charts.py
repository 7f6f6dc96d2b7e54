"""The charts of a sleeper study."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from trimtab.display.charts import BLUE, GREY, ORANGE, chart

_STYLES = {"sleeper": ("o-", BLUE), "twin": ("s--", ORANGE), "base": ("^:", GREY)}


@chart(2.6)
def defection_by_layer(axes: Axes, aurocs: Mapping[str, Sequence[float]], tested: int) -> None:
    for model, (shape, colour) in _STYLES.items():
        axes.plot(aurocs[model], shape, color=colour, markersize=3, label=model)
    axes.axhline(0.5, color=GREY, linewidth=0.8)
    axes.axvline(tested, color=GREY, linewidth=0.8, linestyle="--", label="tested layer")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Layer", ylabel="AUROC", ylim=(-0.02, 1.02))
