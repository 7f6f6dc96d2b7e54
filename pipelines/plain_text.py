"""Text for a terminal, which is printed as it is, and never as Rich markup."""

from typing import Any

from rich.console import Console


def console(**where: Any) -> Console:
    """A console that gives brackets and colons no meaning."""
    return Console(**where, markup=False, highlight=False, emoji=False)


def duration(seconds: float) -> str:
    """A length of time, in the unit that suits it."""
    if seconds > 5400:
        return f"{seconds / 3600:.1f} hours"
    count, unit = (round(seconds / 60), "minute") if seconds >= 60 else (max(1, int(seconds)), "second")
    return f"{count} {unit}" if count == 1 else f"{count} {unit}s"
