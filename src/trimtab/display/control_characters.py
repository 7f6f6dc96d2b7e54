"""Users' and models' text, made safe to show where a terminal may get it."""

import re


def inert(text: str) -> str:
    """Without the control characters that a terminal obeys, and without the bytes of a file's name that are no text."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)
