"""The base of every chart. Series differ in shape as well as in colour (Okabe and Ito's palette)."""

import base64
import io
import json
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trimtab.core.hashing import canonical

P = ParamSpec("P")

BLUE, ORANGE, GREEN, RED, GREY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#6B7280"

_CHARTS_KEPT = 16
_STYLE: Any = {
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ECEEF1",
    "legend.frameon": False,
    "text.parse_math": False,  # Labels hold users' text.
    "svg.hashsalt": "trimtab",
}


def _as_data_uri(height: float, draw: Callable[[Axes], None]) -> str:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(8.4, height), layout="constrained")
        axes = figure.subplots()
        draw(axes)
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside right upper")
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def chart(height: float) -> Callable[[Callable[Concatenate[Axes, P], None]], Callable[P, str]]:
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
                drawn[key] = _as_data_uri(height, lambda axes: draw(axes, *args, **kwargs))
            return drawn[key]

        return render

    return decorate
