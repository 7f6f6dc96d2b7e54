"""The base of every chart. Series differ in shape as well as in colour (Okabe and Ito's palette)."""

import base64
import io
import json
import math
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from trimtab.core.hashing import canonical

P = ParamSpec("P")

BLUE, ORANGE, GREEN, RED, GREY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#6B7280"
NARROW, BROAD = 5.0, 8.4
"""Widths in inches. A narrow chart's labels can be read on a phone, where a broad chart scrolls within its box."""

_CHARTS_KEPT = 16
_LEGEND_ROW_INCHES = 0.2
_LETTERS_PER_INCH = 10
_SVG_DPI = 72
_IMAGE_DPI = 100
_STYLE: Any = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ECEEF1",
    "legend.frameon": False,
    "text.parse_math": False,  # Labels hold users' text.
    "svg.hashsalt": "trimtab",
}


def _add_legend(figure: Figure, labels: list[str]) -> None:
    """The legend goes below the chart, in as many columns as fit, and the figure grows by its height."""
    letters_with_a_mark = max(map(len, labels)) + 5
    columns = max(1, int(figure.get_figwidth() * _LETTERS_PER_INCH) // letters_with_a_mark)
    figure.legend(loc="outside lower center", ncols=columns)
    figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_INCHES * math.ceil(len(labels) / columns))


def _as_data_uri(width: float, height: float, draw: Callable[[Axes], None]) -> str:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(width, height), dpi=_SVG_DPI, layout="constrained")
        FigureCanvasSVG(figure)
        axes = figure.subplots()
        draw(axes)
        if labels := axes.get_legend_handles_labels()[1]:
            _add_legend(figure, labels)
        # If `savefig` did the layout, it would draw the whole figure twice.
        ConstrainedLayoutEngine().execute(figure)
        figure.set_layout_engine(None)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", dpi=_IMAGE_DPI, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def chart(height: float, width: float = NARROW) -> Callable[[Callable[Concatenate[Axes, P], None]], Callable[P, str]]:
    """Turn a function that draws on axes into one that returns a data URI. As an image, a chart can run nothing.

    Recent charts are remembered, because a night writes a report again with nearly all of its charts unchanged.
    """

    def decorate(draw: Callable[Concatenate[Axes, P], None]) -> Callable[P, str]:
        drawn: dict[str, str] = {}

        @wraps(draw)
        def render(*args: P.args, **kwargs: P.kwargs) -> str:
            key = json.dumps([args, kwargs], default=canonical)  # This keeps the order of keys, which a chart shows.
            if key not in drawn:
                if len(drawn) >= _CHARTS_KEPT:
                    del drawn[next(iter(drawn))]
                drawn[key] = _as_data_uri(width, height, lambda axes: draw(axes, *args, **kwargs))
            return drawn[key]

        return render

    return decorate
