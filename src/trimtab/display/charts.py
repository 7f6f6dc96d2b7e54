"""The base of every chart. Series differ in shape as well as in colour (Okabe and Ito's palette)."""

import base64
import io
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

P = ParamSpec("P")

BLUE, ORANGE, GREEN, RED, GREY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#6B7280"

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


def chart(height: float) -> Callable[[Callable[Concatenate[Axes, P], None]], Callable[P, str]]:
    """Turn a function that draws on axes into one that returns a data URI. As an image, a chart can run nothing."""

    def decorate(draw: Callable[Concatenate[Axes, P], None]) -> Callable[P, str]:
        @wraps(draw)
        def render(*args: P.args, **kwargs: P.kwargs) -> str:
            with matplotlib.rc_context(_STYLE):
                figure = Figure(figsize=(8.4, height), layout="constrained")
                axes = figure.subplots()
                draw(axes, *args, **kwargs)
                if axes.get_legend_handles_labels()[0]:
                    figure.legend(loc="outside right upper")
                svg = io.BytesIO()
                figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
            return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()

        return render

    return decorate
