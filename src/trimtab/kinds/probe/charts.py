"""The charts of probes, erasers and lenses."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Arc
from matplotlib.ticker import MaxNLocator

from trimtab.core.files import Record
from trimtab.display.charts import BLUE, GREEN, GREY, ORANGE, RED, chart
from trimtab.display.figures import METRICS

_COLOURS = (BLUE, ORANGE, GREEN, RED, "#CC79A7", "#56B4E9", "black", GREY)


def _line(axes: Axes, points: Sequence[Record], x: str, y: str, style: str, colour: str, label: str) -> None:
    axes.plot([point[x] for point in points], [point[y] for point in points], style, ms=4, color=colour, label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


@chart(2.8)
def depth(axes: Axes, probes: Record, chance: float) -> None:
    for position, colour in zip(dict.fromkeys(point["position"] for point in probes["curve"]), cycle(_COLOURS)):
        own = [point for point in probes["curve"] if point["position"] == position]
        _line(axes, own, "layer", "score", "o-", colour, f"linear, at {position}")
    _line(axes, probes["mlp_curve"], "layer", "score", "s", "black", "MLP")
    axes.plot(probes["chosen"]["layer"], probes["chosen"]["score"], "*", ms=16, color=RED, label="chosen")
    if probes["expected_layer"] is not None:
        axes.axvline(probes["expected_layer"], color=GREY, ls=":", label="expected layer")
    axes.axhline(chance, color="black", ls="--", lw=1, label="chance")
    axes.set(xlabel="Layer", ylabel=f"{METRICS[probes['metric']]} on select")


@chart(1.9)
def against(axes: Axes, nulls: Sequence[float | None], own: float, others: str, name: str, unit: str) -> None:
    axes.hist([value for value in nulls if value is not None], bins=30, color=GREY, label=others)
    axes.axvline(own, color=RED, lw=2, label=name)
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.set(xlabel=unit, ylabel="Count")


@chart(3.4)
def components(axes: Axes, points: Record, names: Sequence[str]) -> None:
    flat, targets = np.array(points["pca"]), np.array(points["targets"])
    if targets.ndim == 2:
        axes.figure.colorbar(
            axes.scatter(flat[:, 0], flat[:, 1], c=targets[:, 0], s=12, cmap="cividis"), label=names[0]
        )
    else:
        commonest = np.argsort(-np.bincount(targets[targets >= 0]), kind="stable")
        for label, colour, marker in zip(commonest, _COLOURS, "os^Dv<>P", strict=False):
            axes.scatter(
                flat[targets == label, 0],
                flat[targets == label, 1],
                s=12,
                color=colour,
                marker=marker,
                alpha=0.7,
                label=names[label][:24],
            )
    axes.set(xlabel="First principal component", ylabel="Second")


@chart(4.2)
def predictions(axes: Axes, points: Record, names: Sequence[str]) -> None:
    """Two targets make a map, with the first running up, as latitude does. Otherwise the first, against its truth."""
    truth, guess = np.array(points["targets"]), np.array(points["outputs"])
    if len(names) == 2:
        axes.plot(*np.stack([truth, guess]).transpose(2, 0, 1)[::-1], color="#D9DDE3", lw=0.4, zorder=1)
        axes.scatter(truth[:, 1], truth[:, 0], s=9, color=BLUE, label="true", zorder=2)
        axes.scatter(
            guess[:, 1], guess[:, 0], s=11, color=ORANGE, marker="x", linewidths=0.8, label="predicted", zorder=2
        )
        axes.set(xlabel=names[1], ylabel=names[0])
    else:
        axes.scatter(truth[:, 0], guess[:, 0], s=9, color=BLUE)
        axes.axline((truth[0, 0], truth[0, 0]), slope=1, color="black", lw=0.8)
        axes.set(xlabel=names[0], ylabel="Predicted")


@chart(2.3)
def structure(axes: Axes, found: Record) -> None:
    for rank, colour, marker in zip(
        sorted({point["rank"] for point in found["curve"]})[::-1], cycle(_COLOURS), cycle("os^Dv")
    ):
        own = [point for point in found["curve"] if point["rank"] == rank]
        _line(axes, own, "layer", "uuas", f"{marker}-", colour, f"rank {rank}")
    axes.set(xlabel="Layer", ylabel="UUAS on select")


@chart(3.0)
def tree(axes: Axes, drawn: Record) -> None:
    for edges, colour, (start, end), side in (
        (drawn["gold"], "black", (0, 180), 1),
        (drawn["found"], BLUE, (180, 360), -1),
    ):
        for edge in edges:
            right, span = edge in drawn["gold"], edge[1] - edge[0]
            style: Record = {"color": colour if right else RED, "ls": "-" if right else "--"}
            axes.add_patch(Arc((sum(edge) / 2, 0.2 * side), span, span**0.6, theta1=start, theta2=end, **style))
    for index, word in enumerate(drawn["words"]):
        axes.text(index, 0, word[:12], ha="center", va="center", size=7.5)
    reach = 0.3 + max(b - a for a, b in drawn["gold"] + drawn["found"]) ** 0.6 / 2
    axes.set(xlim=(-0.7, len(drawn["words"]) - 0.3), ylim=(-reach, reach))
    axes.axis("off")


@chart(2.0)
def rounds(axes: Axes, scores: Sequence[float], chance: float, metric: str) -> None:
    _line(axes, [{"round": i, "score": s} for i, s in enumerate(scores)], "round", "score", "o-", BLUE, "a new probe")
    axes.axhline(chance, color="black", ls="--", lw=1, label="chance")
    axes.set(xlabel="Rounds of INLP", ylabel=f"{METRICS[metric]} on select")


@chart(2.6)
def heads(axes: Axes, accuracy: Sequence[Sequence[float]]) -> None:
    axes.figure.colorbar(axes.imshow(np.transpose(accuracy), aspect="auto", cmap="cividis"), label="Probe's accuracy")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(False)
    axes.set(xlabel="Block", ylabel="Head")


@chart(2.2)
def profile(axes: Axes, levers: Sequence[Sequence], depth: int) -> None:
    for site, style, colour in (("attention", "o-", BLUE), ("mlp", "s-", ORANGE)):
        shares = {layer: share for layer, own, share, _ in levers if own == site}
        _line(axes, [{"x": at, "y": shares.get(at, 0)} for at in range(depth)], "x", "y", style, colour, site)
    axes.set(xlabel="Block", ylabel="Share ablated")
