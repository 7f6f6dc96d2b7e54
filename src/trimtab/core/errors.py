"""Errors that are told to the user as a sentence, with no traceback."""

from collections.abc import Iterable
from importlib.util import find_spec


class Problem(Exception):
    """Something outside trimtab stopped the work, such as a server that does not answer."""

    exit_code = 1


class Damaged(Problem):
    """Something stored is missing, or no longer has the hash on record."""


class BadInput(Problem):
    """The user's input is at fault. The message names the file, the row or key, and the remedy."""

    exit_code = 2


class Interrupted(Problem):
    """The user pressed Ctrl-C. The exit code is the one that shells give a command which SIGINT has stopped."""

    exit_code = 130

    def __init__(self) -> None:
        super().__init__("Interrupted. What was finished is kept, so run the command again to go on from there.")


def needs(module: str, extra: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise BadInput(f"{purpose} needs the `{extra}` extra. In trimtab's folder: pip install '.[{extra}]'")


def listing(items: Iterable[object], limit: int = 12) -> str:
    """Name the first few items and count the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
