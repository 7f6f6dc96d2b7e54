"""Text for a terminal, which is printed as it is: never as Rich markup, and with no control characters."""

import re
from typing import Any

from rich.console import Console


def console(**where: Any) -> Console:
    """A console that gives brackets and colons no meaning."""
    return Console(**where, markup=False, highlight=False, emoji=False)


def inert(text: str) -> str:
    """Without the control characters that a terminal obeys."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def duration(seconds: float) -> str:
    """A length of time, in the unit that suits it."""
    if seconds > 5400:
        return f"{seconds / 3600:.1f} hours"
    count, unit = (round(seconds / 60), "minute") if seconds >= 60 else (max(1, int(seconds)), "second")
    return f"{count} {unit}" if count == 1 else f"{count} {unit}s"
