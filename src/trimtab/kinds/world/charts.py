"""The charts of a world study."""

from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from trimtab.core.files import Record
from trimtab.display.charts import BLUE, GREEN, GREY, ORANGE, RED, chart
from trimtab.display.training_chart import by_step

__all__ = ["accuracy_by_layer", "by_step"]

_STYLES = [(BLUE, "o"), (ORANGE, "s"), (GREEN, "^"), (RED, "D")]


@chart(3.0)
def accuracy_by_layer(axes: Axes, trained: Record, untrained: Record) -> None:
    """Both are the results of `world_probes`."""
    layers = trained["layers"]
    styles = dict(zip((one["name"] for one in trained["labellings"]), cycle(_STYLES)))
    for probe in trained["probes"]:
        colour, marker = styles[probe["labelling"]]
        form, dashes = ("Linear", "-") if probe["form"] == "linear" else ("MLP", "--")
        label = f"{form}, {probe['labelling']}"
        axes.plot(layers, probe["by_layer"], dashes, color=colour, marker=marker, ms=4, label=label)
    control = untrained["probes"][0]
    axes.plot(layers, control["by_layer"], "x:", color=GREY, label=f"Linear, {control['labelling']},\nuntrained model")
    axes.set(xlabel="Layer", ylabel="Accuracy on the select split")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
