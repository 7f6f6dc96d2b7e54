"""The charts of an erasure study."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from trimtab.display.charts import BLUE, chart
from trimtab.display.figures import METRICS
from trimtab.kinds.probe.charts import beside_controls


def loss_beside_random(random_rises: Sequence[float], rise: float, method: str, unit: str) -> str:
    """The rise in loss under the eraser, beside a histogram of the rises under random subspaces."""
    return beside_controls(random_rises, rise, "random subspaces", method, f"Change in loss ({unit})")


@chart(2.0)
def inlp_rounds(axes: Axes, scores: Sequence[float], chance: float, metric: str) -> None:
    """A new probe's select score after each round of INLP."""
    axes.plot(range(len(scores)), scores, "o-", ms=4, color=BLUE, label="a new probe")
    axes.axhline(chance, color="black", ls="--", lw=1, label="chance")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Rounds of INLP", ylabel=f"{METRICS[metric]} on select")
