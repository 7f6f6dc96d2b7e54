"""Tell a webhook that a night failed."""

import json
import os
import time
import urllib.request
from http.client import HTTPException
from typing import Any

from trimtab.resources.settings import Nightly

_TRIES = 3


def notify(settings: Nightly, study: str, night: dict[str, Any]) -> str:
    """What became of the call, in words that never hold the URL, which is often a secret."""
    if not (url := os.environ.get("TRIMTAB_WEBHOOK") or settings.webhook):
        return "none is set"
    text = f"trimtab: the nightly check of {study} failed. {night['summary']}"
    for mark, escape in (("&", "&amp;"), ("<", "&lt;"), (">", "&gt;")):  # Chat tools read these as markup.
        text = text.replace(mark, escape)
    body = json.dumps({"text": text, "study": study, **night}).encode()
    for attempt in range(_TRIES):
        time.sleep(attempt)
        try:
            urllib.request.urlopen(urllib.request.Request(url, body, {"Content-Type": "application/json"}), timeout=10)
        except (OSError, ValueError, HTTPException) as error:
            cause = getattr(error, "code", type(error).__name__)
        else:
            return "delivered"
    return f"not delivered ({cause})"
