"""The charts of a steering study. Each is drawn from the report's JSON."""

import math
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter

from trimtab.core.files import Record
from trimtab.display.charts import BLUE, GREEN, GREY, ORANGE, RED, chart
from trimtab.evaluate.arms import ASK_SYSTEM, ASK_USER, KL_MATCHED, PLACEBO
from trimtab.stats.scores import EDIT_ARM


def _column(rows: Sequence[Record], name: str) -> list[Any]:
    return [row[name] for row in rows]


def _error(interval: Record) -> list[list[float]]:
    return [[interval["value"] - interval["low"]], [interval["high"] - interval["value"]]]


@chart(3.3)
def trade_off(axes: Axes, sweep: Record, choice: Record) -> None:
    points = [point for point in sweep["points"] if point["kl"] and point["effect"] is not None]
    estimated, measured = ([point for point in points if point["full"] is full] for full in (False, True))
    front = sorted((point for point in measured if point["on_front"]), key=lambda point: point["kl"])
    for rows, label, style in (
        (estimated, "estimated on a few prompts", {"marker": "o", "mfc": "none", "color": GREY, "ls": ""}),
        (measured, "measured in full", {"marker": "o", "color": BLUE, "ls": ""}),
        (front, "Pareto front", {"color": BLUE, "lw": 1}),
        ([choice["chosen"]] * bool(choice["chosen"]), "chosen", {"marker": "*", "ms": 17, "color": RED, "ls": ""}),
    ):
        if rows:
            axes.plot(_column(rows, "kl"), _column(rows, "effect"), label=label, **style)
    labelled = math.inf
    for point in reversed(front):
        if point["kl"] < 0.85 * labelled:  # Closer labels would overlap.
            labelled = point["kl"]
            where = (point["kl"], point["effect"])
            axes.annotate(f"layer {point['layer']}", where, (-5, 9), textcoords="offset points", ha="right", size=8)
    axes.axvline(sweep["budget"], color="black", ls="--", lw=1, label="KL budget")
    kls = [sweep["budget"], *_column(points, "kl")]
    if max(kls) > 30 * min(kls):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_xlim(left=0)
    axes.margins(y=0.12)
    axes.set(xlabel="KL on neutral prompts (nats per token)", ylabel="Gain in the shortlisting score")


@chart(3.3)
def arms(axes: Axes, evaluated: Sequence[Record], share: bool, limit: float) -> None:
    drawn = [arm for arm in evaluated if arm["effect"] and arm["kl"]]
    for name, marker, colour in (
        (EDIT_ARM, "*", RED),
        (PLACEBO, "o", GREY),
        (KL_MATCHED, "s", ORANGE),
        (ASK_USER, "^", BLUE),
        (ASK_SYSTEM, "v", GREEN),
    ):
        for index, arm in enumerate(arm for arm in drawn if name in (arm["kind"], arm["arm"])):
            kl, effect = arm["kl"], arm["effect"]["change"]
            bars: Any = {} if name == PLACEBO else {"xerr": _error(kl), "yerr": _error(effect), "elinewidth": 1}
            size, alpha = (16 if name == EDIT_ARM else 7), (0.6 if name == PLACEBO else 1)
            label = None if index else name
            axes.errorbar(
                kl["value"], effect["value"], fmt=marker, ms=size, color=colour, alpha=alpha, label=label, **bars
            )
    axes.axhline(0, color="black", lw=0.6)
    axes.axvline(limit, color="black", ls="--", lw=1, label="KL limit")
    if share:
        axes.yaxis.set_major_formatter(PercentFormatter(1, symbol=""))
    axes.set_xlim(left=0)
    axes.set(xlabel="KL on neutral prompts (nats per token)", ylabel=f"Change in behaviour{' (points)' * share}")


def _band(axes: Axes, xs: Sequence[float], intervals: Sequence[Record], label: str | None) -> None:
    axes.fill_between(xs, _column(intervals, "low"), _column(intervals, "high"), color=BLUE, alpha=0.15, lw=0)
    axes.plot(xs, _column(intervals, "value"), "o-", ms=4, color=BLUE, label=label)


@chart(2.3)
def kl_by_position(axes: Axes, positions: Sequence[Record]) -> None:
    known = [position for position in positions if position["kl"]]
    _band(axes, _column(known, "position"), _column(known, "kl"), None)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_ylim(bottom=0)
    axes.set(xlabel="Token of the reply", ylabel="KL (nats)")


@chart(2.8)
def dose(axes: Axes, curve: Record, chosen: float) -> None:
    points = curve["points"]
    known = [point for point in points if point["behaviour"]]
    _band(axes, _column(known, "strength"), _column(known, "behaviour"), "behaviour")
    shares = axes if curve["scorer"]["bounds"] else axes.twinx()
    shares.plot(
        _column(points, "strength"),
        _column(points, "degenerate"),
        "s--",
        ms=4,
        color=ORANGE,
        label="degenerate replies",
    )
    shares.set_ylim(-0.03, 1.03)
    shares.yaxis.set_major_formatter(PercentFormatter(1))
    axes.axvline(chosen, color=RED, lw=1.2, label="chosen strength")
    ends = [curve[name] for name in ("coherence_ends_below", "coherence_ends_above") if curve[name] is not None]
    for index, end in enumerate(ends):
        axes.axvline(end, color="black", ls=":", lw=1.2, label=None if index else "coherence ends")
    axes.set(xlabel="Strength", ylabel="Behaviour")


@chart(2.8)
def history(axes: Axes, nights: Sequence[Record], accepted: Record, share: bool) -> None:
    def times(rows: Sequence[Record]) -> list[Any]:
        return [datetime.fromisoformat(night["time"]) for night in rows]

    if effect := accepted["effect"]:
        axes.axhspan(effect["low"], effect["high"], color=BLUE, alpha=0.12, lw=0, label="effect as accepted")
    known = [night for night in nights if night["effect"]]
    errors = np.hstack([_error(night["effect"]) for night in known]) if known else None
    values = [night["effect"]["value"] for night in known]
    axes.errorbar(times(known), values, errors, fmt="o-", ms=4, color=BLUE, elinewidth=0.8, label="effect")
    damage, known = axes.twinx(), [night for night in nights if night["kl"]]
    damage.plot(times(known), [night["kl"]["value"] for night in known], "s--", ms=4, color=ORANGE, label="KL")
    damage.set(ylabel="KL (nats)", ylim=(0, 1.3 * damage.get_ylim()[1]))
    damage.grid(False)
    for index, time in enumerate(times([night for night in nights if not night["passed"]])):
        axes.axvline(time, color=RED, ls=":", lw=1.5, label=None if index else "failed night")
    first, last = times([nights[0], nights[-1]])
    margin = (last - first) / 20 or timedelta(days=1)
    axes.set(xlim=(first - margin, last + margin), ylabel=f"Change in behaviour{' (points)' * share}")
    axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    if share:
        axes.yaxis.set_major_formatter(PercentFormatter(1, symbol=""))


@chart(2.0)
def gains(axes: Axes, values: Sequence[float]) -> None:
    reach = max(*map(abs, values), 1e-3) * 1.02
    axes.hist(values, bins=31, range=(-reach, reach), color=BLUE)
    axes.axvline(0, color="black", lw=0.8)
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.set(xlabel="Gain toward the goal, per prompt", ylabel="Prompts")


@chart(2.6)
def heads(axes: Axes, accuracy: Sequence[Sequence[float]]) -> None:
    """The accuracy of a probe on each attention head."""
    image = axes.imshow(np.transpose(accuracy), aspect="auto", cmap="cividis")
    axes.figure.colorbar(image, label="Probe's accuracy")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(False)
    axes.set(xlabel="Block", ylabel="Head")


@chart(2.2)
def profile(axes: Axes, edit_sites: Sequence[Sequence], depth: int) -> None:
    """The share of the direction that is ablated from each block's attention and MLP."""
    blocks = list(range(depth))
    for wanted, style, colour in (("attention", "o-", BLUE), ("mlp", "s-", ORANGE)):
        shares = {block: share for block, site, share, _ in edit_sites if site == wanted}
        axes.plot(blocks, [shares.get(block, 0) for block in blocks], style, ms=4, color=colour, label=wanted)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Block", ylabel="Share ablated")
