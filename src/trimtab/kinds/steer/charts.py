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
from trimtab.evaluate.arms import ASK_SYSTEM, ASK_USER, KL_MATCHED, PLACEBO, RESCALED, UNTRAINED
from trimtab.stats.scores import EDIT_ARM

_KL_LABEL = "KL on neutral prompts (nats per token)"
_STOPPED = "placebo, stopped early"
_ARM_STYLES = {
    EDIT_ARM: {"fmt": "*", "color": RED, "ms": 16, "alpha": 1},
    PLACEBO: {"fmt": "o", "color": GREY, "ms": 7, "alpha": 0.6},
    _STOPPED: {"fmt": "o", "color": GREY, "mfc": "none", "ms": 7, "alpha": 0.6},
    KL_MATCHED: {"fmt": "s", "color": ORANGE, "ms": 7, "alpha": 1},
    UNTRAINED: {"fmt": "D", "color": ORANGE, "ms": 7, "alpha": 1},
    RESCALED: {"fmt": "*", "color": RED, "mfc": "none", "ms": 12, "alpha": 1},
    ASK_USER: {"fmt": "^", "color": BLUE, "ms": 7, "alpha": 1},
    ASK_SYSTEM: {"fmt": "v", "color": GREEN, "ms": 7, "alpha": 1},
}
"""By an arm's role, or for the arms that ask, by its name."""
_ARM_LABELS: dict[str, str] = {UNTRAINED: "untrained edit", RESCALED: "edit, at a prompt's KL"}


def _column(rows: Sequence[Record], name: str) -> list[Any]:
    return [row[name] for row in rows]


def _error_bar(interval: Record) -> list[list[float]]:
    return [[interval["value"] - interval["low"]], [interval["high"] - interval["value"]]]


def _label_change_in_behaviour(axes: Axes, is_share: bool) -> None:
    axes.set_ylabel("Change in behaviour (points)" if is_share else "Change in behaviour")
    if is_share:
        axes.yaxis.set_major_formatter(PercentFormatter(1, symbol=""))


def _vertical_lines(axes: Axes, places: Sequence[Any], label: str, **style: Any) -> None:
    """Lines that share one entry in the legend."""
    for index, place in enumerate(places):
        axes.axvline(place, label=None if index else label, **style)


def _band(axes: Axes, xs: Sequence[float], intervals: Sequence[Record], label: str | None) -> None:
    axes.fill_between(xs, _column(intervals, "low"), _column(intervals, "high"), color=BLUE, alpha=0.15, lw=0)
    axes.plot(xs, _column(intervals, "value"), "o-", ms=4, color=BLUE, label=label)


def _label_layers(axes: Axes, front: Sequence[Record]) -> None:
    last_labelled_kl = math.inf
    for point in reversed(front):
        if point["kl"] < 0.85 * last_labelled_kl:  # Closer labels would overlap.
            last_labelled_kl = point["kl"]
            where = (point["kl"], point["effect"])
            axes.annotate(f"layer {point['layer']}", where, (-5, 9), textcoords="offset points", ha="right", size=8)


@chart(3.3)
def trade_off(axes: Axes, sweep: Record, choice: Record) -> None:
    """Each candidate's gain against its KL, with the Pareto front and the budget."""
    points = [point for point in sweep["points"] if point["kl"] and point["effect"] is not None]
    estimated = [point for point in points if not point["full"]]
    measured = [point for point in points if point["full"]]
    front = sorted((point for point in measured if point["on_front"]), key=lambda point: point["kl"])
    chosen = [choice["chosen"]] if choice["chosen"] else []
    series: list[tuple[list[Record], str, Record]] = [
        (estimated, "estimated on a few prompts", {"marker": "o", "mfc": "none", "color": GREY, "ls": ""}),
        (measured, "measured in full", {"marker": "o", "color": BLUE, "ls": ""}),
        (front, "Pareto front", {"color": BLUE, "lw": 1}),
        (chosen, "chosen", {"marker": "*", "ms": 17, "color": RED, "ls": ""}),
    ]
    for rows, label, style in series:
        if rows:
            axes.plot(_column(rows, "kl"), _column(rows, "effect"), label=label, **style)
    _label_layers(axes, front)
    axes.axvline(sweep["budget"], color="black", ls="--", lw=1, label="KL budget")
    kls = [sweep["budget"], *_column(points, "kl")]
    if max(kls) > 30 * min(kls):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_xlim(left=0)
    axes.margins(y=0.12)
    axes.set(xlabel=_KL_LABEL, ylabel="Gain in the shortlisting score")


def _names_of(arm: Record) -> tuple[str, ...]:
    return (_STOPPED,) if arm.get("stopped_after") else (arm["kind"], arm["arm"])


@chart(3.3)
def arms(axes: Axes, evaluated: Sequence[Record], is_share: bool, kl_limit: float) -> None:
    """The change in behaviour against KL, for the edit and each control."""
    measured = [arm for arm in evaluated if arm["effect"] and arm["kl"]]
    for name, style in _ARM_STYLES.items():
        own = [arm for arm in measured if name in _names_of(arm)]
        for index, arm in enumerate(own):
            kl, effect = arm["kl"], arm["effect"]["change"]
            options: Record = {**style, "label": None if index else _ARM_LABELS.get(name, name)}
            if name not in (PLACEBO, _STOPPED):
                options |= {"xerr": _error_bar(kl), "yerr": _error_bar(effect), "elinewidth": 1}
            axes.errorbar(kl["value"], effect["value"], **options)
    axes.axhline(0, color="black", lw=0.6)
    axes.axvline(kl_limit, color="black", ls="--", lw=1, label="KL limit")
    axes.set_xlim(left=0)
    axes.set_xlabel(_KL_LABEL)
    _label_change_in_behaviour(axes, is_share)


@chart(2.3)
def kl_by_position(axes: Axes, positions: Sequence[Record]) -> None:
    """KL at each token of the reply."""
    measured = [position for position in positions if position["kl"]]
    _band(axes, _column(measured, "position"), _column(measured, "kl"), None)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_ylim(bottom=0)
    axes.set(xlabel="Token of the reply", ylabel="KL (nats)")


@chart(2.8)
def dose(axes: Axes, curve: Record, chosen_strength: float) -> None:
    """The behaviour and the share of degenerate replies, against strength."""
    points = curve["points"]
    measured = [point for point in points if point["behaviour"]]
    _band(axes, _column(measured, "strength"), _column(measured, "behaviour"), "behaviour")
    share_axes = axes if curve["scorer"]["bounds"] else axes.twinx()
    strengths, degenerate = _column(points, "strength"), _column(points, "degenerate")
    share_axes.plot(strengths, degenerate, "s--", ms=4, color=ORANGE, label="degenerate replies")
    share_axes.set_ylim(-0.03, 1.03)
    share_axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.axvline(chosen_strength, color=RED, lw=1.2, label="chosen strength")
    ends = [end for end in (curve["coherence_ends_below"], curve["coherence_ends_above"]) if end is not None]
    _vertical_lines(axes, ends, "coherence ends", color="black", ls=":", lw=1.2)
    axes.set(xlabel="Strength", ylabel="Behaviour")


def _times(nights: Sequence[Record]) -> list[Any]:
    return [datetime.fromisoformat(night["time"]) for night in nights]


@chart(2.8)
def history(axes: Axes, nights: Sequence[Record], accepted: Record, is_share: bool) -> None:
    """The effect and the KL of each nightly run, over the interval of the accepted effect."""
    if effect := accepted["effect"]:
        axes.axhspan(effect["low"], effect["high"], color=BLUE, alpha=0.12, lw=0, label="effect as accepted")
    with_effect = [night for night in nights if night["effect"]]
    effects = _column(with_effect, "effect")
    errors = np.hstack([_error_bar(effect) for effect in effects]) if effects else None
    values = _column(effects, "value")
    axes.errorbar(_times(with_effect), values, errors, fmt="o-", ms=4, color=BLUE, elinewidth=0.8, label="effect")

    with_kl = [night for night in nights if night["kl"]]
    kl_axes = axes.twinx()
    kl_axes.plot(_times(with_kl), [night["kl"]["value"] for night in with_kl], "s--", ms=4, color=ORANGE, label="KL")
    kl_axes.set(ylabel="KL (nats)", ylim=(0, 1.3 * kl_axes.get_ylim()[1]))
    kl_axes.grid(False)

    failed = [night for night in nights if not night["passed"]]
    _vertical_lines(axes, _times(failed), "failed night", color=RED, ls=":", lw=1.5)
    first, last = _times([nights[0], nights[-1]])
    margin = (last - first) / 20 or timedelta(days=1)
    axes.set_xlim(first - margin, last + margin)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    _label_change_in_behaviour(axes, is_share)


@chart(2.0)
def gains(axes: Axes, values: Sequence[float]) -> None:
    """A histogram of the gain on each held-out prompt."""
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


@chart(2.6)
def training(axes: Axes, curve: Sequence[Record], budget: float) -> None:
    """A learned edit's loss and KL on each step's batch."""
    steps = np.arange(1, len(curve) + 1)
    axes.plot(steps, _column(curve, "preference"), color=BLUE, label="loss on the pairs")
    axes.plot([], [], color=ORANGE, label="KL, and its budget")  # The legend is drawn from these axes alone.
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Step", ylabel="Loss")
    kl_axes = axes.twinx()
    kl_axes.plot(steps, _column(curve, "kl"), color=ORANGE)
    kl_axes.axhline(budget, color=ORANGE, ls="--", lw=1)
    kl_axes.set_ylim(bottom=0)
    kl_axes.set_ylabel("KL (nats)")
