"""How figures are written, in the verdict's sentences and in the report."""

from collections.abc import Mapping
from typing import Any

from trimtab.stats.intervals import Interval

METRICS = {"auroc": "AUROC", "accuracy": "accuracy", "r2": "R²"}


def number(value: float | None, *, signed: bool = False) -> str:
    if value is None:
        return "not measured"
    digits = "0f" if abs(value) >= 1000 else "2f" if abs(value) >= 0.1 or value == 0 else "2g"
    return f"{value + 0.0:{'+' if signed and value else ''}.{digits}}".replace("-", "\u2212", value < 0)


def level(value: float | None, share: bool) -> str:
    """A score: a percentage if it is a share."""
    return f"{value:.0%}" if share and value is not None else number(value)


def interval(bounds: Interval | Mapping[str, Any] | None, share: bool = False, signed: bool = False) -> str:
    """A value and its 95% interval. A signed share is a change, so it is in percentage points."""
    if bounds is None:
        return "not measured"
    values = vars(bounds) if isinstance(bounds, Interval) else bounds

    def written(value: float) -> str:
        if not (share and signed):
            return level(value, True) if share else number(value, signed=signed)
        points = round(100 * value, 1)
        return f"{points:+.1f}".replace("-", "\u2212") if points else "0.0"

    value, low, high = (written(values[name]) for name in ("value", "low", "high"))
    return f"{value}{' points' if share and signed else ''} ({low} to {high})"


def rate(bounds: Interval | Mapping[str, Any] | None) -> str:
    """A share that may be small, and its interval."""
    values = vars(bounds) if isinstance(bounds, Interval) else bounds
    return "{value:.1%} ({low:.1%} to {high:.1%})".format(**values) if values else "not measured"


def plural(noun: str) -> str:
    """The plural of a regular English noun."""
    if noun.endswith("y") and noun[-2:-1] not in "aeiou":
        return f"{noun[:-1]}ies"
    return f"{noun}es" if noun.endswith(("s", "x", "ch", "sh")) else f"{noun}s"
