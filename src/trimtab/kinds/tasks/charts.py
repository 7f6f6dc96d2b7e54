"""The charts of a suite of probing tasks. Each has a row for each task, so its height follows their number."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from trimtab.core.files import Record
from trimtab.display.charts import BLUE, BROAD, GREEN, ORANGE, chart

_FRAME_HEIGHT, _ROW_HEIGHT = 0.8, 0.3
_LONGEST_NAME = 32
_STRIPE = "#F5F6F8"
_MOST_LAYERS_WITH_FIGURES = 20
_PLACES = (
    ("peak", "peak", BLUE, "o"),
    ("expected_layer", "expected layer", ORANGE, "s"),
    ("centre_of_gravity", "centre of gravity", GREEN, "^"),
)


def _name_the_rows(axes: Axes, tasks: Sequence[str]) -> None:
    axes.set_yticks(range(len(tasks)), [name[:_LONGEST_NAME] for name in tasks])
    axes.set(xlabel="Layer", ylim=(len(tasks) - 0.5, -0.5))


def _draw_heat_map(axes: Axes, headline: Record, key: str) -> None:
    """Each row is coloured from its own least value to its own greatest, since tasks differ more than layers do."""
    values = np.array([task[key] for task in headline["tasks"].values()])
    above_least = values - values.min(axis=1, keepdims=True)
    shades = above_least / np.maximum(above_least.max(axis=1, keepdims=True), 1e-9)
    axes.pcolormesh(np.arange(values.shape[1]), np.arange(len(values)), shades, cmap="Blues", vmin=0, vmax=1.15)
    if values.shape[1] <= _MOST_LAYERS_WITH_FIGURES:
        for (row, column), value in np.ndenumerate(values):
            colour = "white" if shades[row, column] > 0.7 else "black"
            axes.text(column, row, f"{100 * value:.0f}", ha="center", va="center", size=8.5, color=colour)
    axes.set_xticks(range(values.shape[1]), headline["layers"])
    axes.grid(visible=False)
    _name_the_rows(axes, list(headline["tasks"]))


def _draw_places(axes: Axes, headline: Record) -> None:
    tasks = list(headline["tasks"].values())
    for offset, (key, label, colour, marker) in zip((-0.25, 0, 0.25), _PLACES, strict=True):
        measured = [(row + offset, task[key]) for row, task in enumerate(tasks) if task[key]]
        if measured:
            rows = [row for row, _ in measured]
            values, lows, highs = (np.array([one[end] for _, one in measured]) for end in ("value", "low", "high"))
            axes.errorbar(values, rows, xerr=[values - lows, highs - values], fmt=marker, ms=4, c=colour, label=label)
    axes.set_xlim(headline["layers"][0] - 0.3, headline["layers"][-1] + 0.3)
    axes.xaxis.set_major_locator(MaxNLocator(13, integer=True))
    axes.grid(visible=False, axis="y")
    for row in range(0, len(tasks), 2):
        axes.axhspan(row - 0.5, row + 0.5, color=_STRIPE, zorder=0)
    _name_the_rows(axes, list(headline["tasks"]))


def _height(headline: Record) -> float:
    return _FRAME_HEIGHT + _ROW_HEIGHT * len(headline["tasks"])


def heat_map(headline: Record, key: str) -> str:
    """One of each task's lists of figures by layer, as percentages."""
    return chart(_height(headline), BROAD)(_draw_heat_map)(headline, key)


def places(headline: Record) -> str:
    """Each task's peak, expected layer and centre of gravity, with their intervals."""
    return chart(1.15 * _height(headline))(_draw_places)(headline)
