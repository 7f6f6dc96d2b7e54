"""Errors of the disk and of SQLite, told as one sentence with a remedy.

Each library wraps these errors in a class of its own, and Dagster hands them on as text. So they are recognised by the
words that the operating system and SQLite use for them.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trimtab.core.errors import BadInput, Problem

_FULL = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "database or disk is full", "disk I/O error")
_READ_ONLY = (os.strerror(errno.EROFS), "readonly database", "unable to open database file")
_DENIED = os.strerror(errno.EACCES)
_LOCKED = "database is locked"


def problem_in(text: str, home: Path) -> Problem | None:
    """The problem that an error's text describes, or None if it is not one of these."""
    if any(words in text for words in _FULL):
        return Problem(
            f"The disk is full, so trimtab cannot write to {home} or to the temporary folder. Free some space, "
            "perhaps with `trimtab gc --yes`, and try again. What was finished is kept."
        )
    if any(words in text for words in _READ_ONLY) or (_DENIED in text and str(home) in text):
        return BadInput(f"trimtab cannot write to {home}. Make it writable, or set TRIMTAB_HOME to a copy of it.")
    if _LOCKED in text:
        return Problem(f"Another program has locked a database in {home}. Close that program, and try again.")
    return None


def _text_of(error: BaseException | None) -> str:
    return "" if error is None else f"{error}\n{_text_of(error.__cause__ or error.__context__)}"


@contextmanager
def explained(home: Path) -> Iterator[None]:
    """Turn these errors into a Problem, and let all others pass."""
    try:
        yield
    except Problem:
        raise
    except Exception as error:
        if problem := problem_in(_text_of(error), home):
            raise problem from None
        raise
