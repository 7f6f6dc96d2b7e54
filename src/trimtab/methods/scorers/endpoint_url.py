"""The URL of an endpoint, and how to keep a token in it from being stored, shown or logged."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated
from urllib.parse import quote, unquote, urlsplit

from pydantic import AfterValidator, ValidationInfo

_HOST = re.compile(r"https?://[\w.:\[\]-]+")
_VERSION = re.compile(r"v\d{1,2}(?:(?:alpha|beta)\d?)?")
_API_WORDS = frozenset(
    {"api", "openai", "inference", "compatibility", "compatible-mode", "engines", "paas", "serving-endpoints"}
)
_HTTP_LIBRARIES = ("httpx", "httpcore", "openai")


def _is_api_prefix(segment: str) -> bool:
    return not segment or segment in _API_WORDS or bool(_VERSION.fullmatch(segment))


def is_public(url: str) -> bool:
    """Whether a URL is only a host and a well-known API prefix, which leaves no room for a token."""
    host = _HOST.match(url)
    if host is None:
        return False
    after_host, *segments = url[host.end() :].split("/")
    return not after_host and all(map(_is_api_prefix, segments))


def _refuse_unless_public(url: str, info: ValidationInfo) -> str:
    """The settings of a stored result are exempt, because that result must keep opening."""
    stored = (info.context or {}).get("stored", False)
    if not (stored or is_public(url)):
        raise ValueError(
            "give a plain http(s) URL such as http://127.0.0.1:8000/v1, with no key or password in it, and no path "
            "but a usual one such as /v1, /api/v1 or /openai/v1. It is stored with the results. Put any other URL in "
            "an environment variable, and name that variable in `url_env`"
        )
    return url.rstrip("/")


PublicUrl = Annotated[str, AfterValidator(_refuse_unless_public)]


def private_parts(url: str) -> set[str]:
    """The pieces of a URL that may be a token, in each spelling that a server or a log may give them."""
    parts = urlsplit(url)
    segments = [segment for segment in parts.path.split("/") if not _is_api_prefix(segment)]
    query_values = [pair.split("=", 1)[-1] for pair in parts.query.split("&")]
    pieces = {piece for piece in (*segments, *query_values, parts.username, parts.password) if piece}
    decoded = {unquote(piece) for piece in pieces}
    return pieces | decoded | {quote(piece, safe="") for piece in decoded}


def redacted(text: str, secrets: Iterable[str]) -> str:
    longest_first = sorted(secrets, key=len, reverse=True)
    return re.sub("|".join(map(re.escape, longest_first)), "[hidden]", text) if longest_first else text


@contextmanager
def redacting_logs(secrets: set[str]) -> Iterator[None]:
    """Keep secrets out of the HTTP libraries' log lines, which give the whole URL of each request."""

    def redact(record: logging.LogRecord) -> bool:
        record.msg, record.args = redacted(record.getMessage(), secrets), ()
        return True

    # A logger's filter does not see its children's records, so each logger gets it.
    names = [name for name in list(logging.root.manager.loggerDict) if name.startswith(_HTTP_LIBRARIES)]
    for name in names:
        logging.getLogger(name).addFilter(redact)
    try:
        yield
    finally:
        for name in names:
            logging.getLogger(name).removeFilter(redact)
