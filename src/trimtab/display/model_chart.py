"""The chart that sets a study's results on several models side by side."""

import textwrap
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from trimtab.core.files import Record
from trimtab.display.charts import BLUE, BROAD, GREY, ORANGE, RED, chart
from trimtab.display.model_tables import figures_of, headings_of, labels_of

_MOST_PANELS_IN_A_ROW = 4
_TITLE_WIDTH = 22
_LONGEST_LABEL = 32
_INCHES_PER_MODEL, _INCHES_PER_PANEL = 0.28, 1.1
_MARKS = {"supported": ("o", BLUE), "not_supported": ("X", RED)}
_OTHER_MARK = ("D", ORANGE)


def _shortened(label: str) -> str:
    """Checkpoints differ at the ends of their names, so the end is kept."""
    return label if len(label) <= _LONGEST_LABEL else f"…{label[-_LONGEST_LABEL:]}"


def _panel(axes: Axes, heading: str, results: Sequence[Record]) -> None:
    """One figure, with a row for each model."""
    for row, result in enumerate(results):
        if figure := figures_of(result).get(heading):
            scale = 100 if figure["in_points"] else 1
            value, low, high = (scale * figure["interval"][end] for end in ("value", "low", "high"))
            marker, colour = _MARKS.get(result["verdict"], _OTHER_MARK)
            axes.plot([low, high], [row, row], color=colour)
            axes.plot(value, row, marker, color=colour, label=result["verdict"].replace("_", " "))
            if figure["in_points"]:
                axes.set_xlabel("points")
                axes.axvline(0, color=GREY, linewidth=0.8, zorder=1)
    axes.set_title(textwrap.fill(heading, _TITLE_WIDTH), fontsize="medium")
    axes.xaxis.set_major_locator(MaxNLocator(3))


def _panels(whole: Axes, results: Sequence[Record], rows: int) -> None:
    figure, headings = whole.figure, headings_of(results)
    whole.remove()
    columns = -(-len(headings) // rows)
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).flatten()
    for axes, heading in zip(panels, headings, strict=False):
        _panel(axes, heading, results)
    for unused in panels[len(headings) :]:
        unused.set_axis_off()
    panels[0].set_yticks(range(len(results)), [_shortened(label) for label in labels_of(results)])
    panels[0].set_ylim(len(results) - 0.5, -0.5)
    marks = {mark.get_label(): mark for axes in panels for mark in axes.get_legend_handles_labels()[0]}
    figure.legend(marks.values(), marks.keys(), loc="outside lower center", ncols=len(marks))


def figures_by_model(results: Sequence[Record]) -> str | None:
    """A panel for each figure, with each model's 95% interval, as a data URI. It is None if no model has a figure."""
    rows = -(-len(headings_of(results)) // _MOST_PANELS_IN_A_ROW)
    if not rows:
        return None
    height = rows * (_INCHES_PER_PANEL + _INCHES_PER_MODEL * len(results)) + _INCHES_PER_MODEL
    return chart(height, BROAD)(_panels)(results, rows)
