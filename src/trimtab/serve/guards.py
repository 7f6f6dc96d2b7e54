"""Who may use the server, and how much a request may send."""

import asyncio
import hmac
import ipaddress

from fastapi import Request
from pydantic_core import from_json

from trimtab.serve.call import Json
from trimtab.serve.errors import ApiError
from trimtab.serve.settings import ServerSettings


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def require_access(request: Request, settings: ServerSettings) -> None:
    """Without a key, a request must name a loopback host, or a web page could reach the server by its own name."""
    if settings.api_key is None:
        host = request.headers.get("host", "").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if not is_loopback(name):
            message = "This server has no API key, so it answers only as localhost or 127.0.0.1."
            raise ApiError(403, "host_not_allowed", message)
        return
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode("latin-1"), settings.api_key.encode()):
        raise ApiError(401, "invalid_api_key", "The API key is missing or wrong. Send `Authorization: Bearer KEY`.")


async def _bytes_of(request: Request, limit: int) -> bytearray:
    too_large = ApiError(413, "request_too_large", f"A request may have at most {limit:,} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > limit:
            raise too_large
    return body


async def body_of(request: Request, settings: ServerSettings) -> Json:
    """A request's JSON object. Other types of content are refused, since a web page can send those to any server."""
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "unsupported_media_type", "Send JSON, with the header `Content-Type: application/json`.")
    try:
        async with asyncio.timeout(settings.timeout):
            body = from_json(await _bytes_of(request, settings.max_body), allow_inf_nan=False)
    except TimeoutError:
        raise ApiError(408, "request_timeout", f"The request did not arrive in {settings.timeout:g} seconds.") from None
    except ValueError as error:
        raise ApiError(400, "invalid_json", f"The request is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise ApiError(400, "invalid_json", "The request must be a JSON object.")
    return body
