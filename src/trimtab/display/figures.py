"""How figures are written, in the verdict's sentences and in the report."""

from collections.abc import Mapping
from typing import Any

from trimtab.stats.intervals import Interval

_MINUS = "\u2212"
METRICS = {"auroc": "AUROC", "accuracy": "accuracy", "r2": "R²"}


def number(value: float | None, *, signed: bool = False) -> str:
    """A figure with two decimals. A large one has none, and a small one has two significant digits."""
    if value is None:
        return "not measured"
    if abs(value) >= 1000:
        digits = "0f"
    elif abs(value) >= 0.1 or value == 0:
        digits = "2f"
    else:
        digits = "2g"
    sign = "+" if signed and value else ""
    text = f"{abs(value):{sign}.{digits}}"
    return _MINUS + text.removeprefix("+") if value < 0 else text


def level(value: float | None, share: bool) -> str:
    """A score, as a percentage if it is a share."""
    return f"{value:.0%}" if share and value is not None else number(value)


def _points(change: float) -> str:
    points = round(100 * change, 1)
    return f"{points:+.1f}".replace("-", _MINUS) if points else "0.0"


def _bounds(bounds: Interval | Mapping[str, Any]) -> list[float]:
    """The value and its two bounds, from an Interval or from its JSON."""
    values = vars(bounds) if isinstance(bounds, Interval) else bounds
    return [values[name] for name in ("value", "low", "high")]


def interval(bounds: Interval | Mapping[str, Any] | None, share: bool = False, signed: bool = False) -> str:
    """A value and its 95% interval. A signed share is a change, so it is in percentage points."""
    if bounds is None:
        return "not measured"
    if share and signed:
        return "{} points ({} to {})".format(*map(_points, _bounds(bounds)))
    written = [level(one, True) if share else number(one, signed=signed) for one in _bounds(bounds)]
    return "{} ({} to {})".format(*written)


def rate(bounds: Interval | Mapping[str, Any] | None) -> str:
    """A share that may be small, and its interval."""
    return "{:.1%} ({:.1%} to {:.1%})".format(*_bounds(bounds)) if bounds else "not measured"


def plural(noun: str) -> str:
    """The plural of a regular English noun."""
    if noun.endswith("y") and noun[-2:-1] not in "aeiou":
        return f"{noun[:-1]}ies"
    return f"{noun}es" if noun.endswith(("s", "x", "ch", "sh")) else f"{noun}s"
