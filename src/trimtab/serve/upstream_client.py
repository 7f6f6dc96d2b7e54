"""Call another OpenAI-compatible server, and turn each way in which it can fail into a clear error."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import httpx2

from trimtab.core.errors import BadInput
from trimtab.serve.call import Json
from trimtab.serve.errors import ApiError

_SECONDS_TO_CONNECT = 10
_LONGEST_MESSAGE = 500


class UpstreamRefusal(ApiError):
    """The upstream has refused a request, and the client gets its own status and words."""

    def __init__(self, status: int, body: Json) -> None:
        super().__init__(status, "upstream_refused", "The upstream refused the request.")
        self._body = body

    @property
    def body(self) -> Json:
        return self._body


def failed(what: str) -> ApiError:
    return ApiError(502, "upstream_failed", f"The upstream {what}.")


def _parsed(text: str | bytes) -> Json:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise failed("sent something other than a JSON object")
    return found


def _words_of(error: object) -> str:
    message = error.get("message", error) if isinstance(error, dict) else error
    return str(message)[:_LONGEST_MESSAGE]


def _error_for(response: httpx2.Response) -> ApiError:
    status = response.status_code
    try:
        body = _parsed(response.content)
    except ApiError:
        return failed(f"answered with status {status}")
    if response.is_client_error:
        return UpstreamRefusal(status, body)
    return failed(f"answered with status {status}: {_words_of(body.get('error', body))}")


def api_root(url: str) -> str:
    """The address under which a server has `chat/completions`. For a bare host, that is `/v1`."""
    try:
        parts = urlsplit(url)
        is_plain = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_plain = False
    if not is_plain or parts.query or parts.fragment or parts.username is not None:
        raise BadInput(
            "Give `--upstream` a plain http(s) URL, such as http://127.0.0.1:8080/v1. "
            "Put any key in TRIMTAB_UPSTREAM_API_KEY."
        )
    return url.rstrip("/") if parts.path.strip("/") else f"{url.rstrip('/')}/v1"


class UpstreamClient:
    """It follows no redirect and uses no proxy, so conversations go only to the address that was given."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self._api_key = api_key
        self._timeout = timeout
        self._client = httpx2.AsyncClient(
            base_url=api_root(url),
            timeout=httpx2.Timeout(timeout, connect=min(timeout, _SECONDS_TO_CONNECT)),
            # A connection that was kept may be closed by the upstream just as it is used again.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )

    @asynccontextmanager
    async def _response(
        self, path: str, body: Json | None, authorization: str | None
    ) -> AsyncIterator[httpx2.Response]:
        headers = {}
        if self._api_key:
            headers[b"Authorization"] = f"Bearer {self._api_key}".encode()
        elif authorization:
            headers[b"Authorization"] = authorization.encode("latin-1")  # These are the bytes that the client sent.
        try:
            async with self._client.stream(
                "GET" if body is None else "POST", path, json=body, headers=headers
            ) as response:
                if not response.is_success:
                    await response.aread()
                    raise _error_for(response)
                yield response
        except (httpx2.ConnectError, httpx2.ConnectTimeout):
            raise failed("could not be reached") from None
        except httpx2.TimeoutException:
            message = f"The upstream sent nothing for {self._timeout:g} seconds."
            raise ApiError(504, "upstream_timeout", message) from None
        except httpx2.SSEError:
            raise failed("did not send a stream of events") from None
        except httpx2.HTTPError:
            raise failed("broke off its answer") from None

    async def answer(self, path: str, body: Json | None, authorization: str | None) -> Json:
        async with self._response(path, body, authorization) as response:
            return _parsed(await response.aread())

    async def chunks(self, path: str, body: Json, authorization: str | None) -> AsyncGenerator[Json]:
        async with self._response(path, body, authorization) as response:
            async for event in httpx2.EventSource(response):
                if event.data.strip() == "[DONE]":
                    return
                if event.data:
                    chunk = _parsed(event.data)
                    if chunk.get("error"):
                        raise failed(f"failed during its reply: {_words_of(chunk['error'])}")
                    yield chunk

    async def close(self) -> None:
        await self._client.aclose()
