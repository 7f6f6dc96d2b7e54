"""Answer one request for a chat completion, and stop working on it as soon as its client leaves."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from trimtab.serve.call import Call, Json, ReplySource
from trimtab.serve.conversation_log import ConversationLog
from trimtab.serve.errors import ApiError
from trimtab.serve.following import Followed
from trimtab.serve.guards import body_of
from trimtab.serve.metrics import Metrics
from trimtab.serve.settings import ServerSettings

_LOG = logging.getLogger(__name__)
_DISCONNECTED = "disconnected"
_KNOWN_ENDINGS = ("stop", "length", "content_filter", "tool_calls", "function_call")
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


@dataclass
class Service:
    """All that a server's requests share."""

    settings: ServerSettings
    followed: Followed
    source: ReplySource
    metrics: Metrics
    log: ConversationLog | None = None
    in_flight: int = 0

    def call_for(self, request: Request, body: Json) -> Call:
        authorization = None if self.settings.api_key else request.headers.get("authorization")
        return Call(body, self.followed.current, authorization)

    def record(self, call: Call | None, outcome: str, seconds: float) -> None:
        self.metrics.requests.labels(outcome).inc()
        if call is None or call.message is None:
            return
        self.metrics.count(call, seconds)
        try:
            if self.log:
                self.log.add(call, outcome)
        except OSError as error:
            self.metrics.log_failures.inc()
            _LOG.error("A conversation could not be written to the log: %s", error)


def json_response(body: Json, status: int = 200) -> Response:
    headers = {"Retry-After": "1"} if status == 429 else None
    return Response(json.dumps(body), status, headers, "application/json")


def _event(data: str, *, last: bool = False) -> Message:
    return {"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": not last}


async def _until_the_client_leaves(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class ChatExchange(Response):
    """A response that does all of its request's work while it is sent, so that all of it ends with the connection."""

    def __init__(self, service: Service, request: Request) -> None:
        super().__init__()
        self._service = service
        self._request = request
        self._began = time.monotonic()
        self._call: Call | None = None
        self._is_streaming = False
        self._is_recorded = False

    def _record(self, outcome: str) -> None:
        """A request is recorded once, before the end of its answer is sent."""
        if not self._is_recorded:
            self._is_recorded = True
            self._service.record(self._call, outcome, time.monotonic() - self._began)

    def _record_the_ending(self, call: Call) -> None:
        self._record(call.finish_reason if call.finish_reason in _KNOWN_ENDINGS else "other")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(self._service.settings.timeout):
                await send(message)

        try:
            try:
                await self._admitted(scope, receive, send_in_time)
            except (ClientDisconnect, TimeoutError):
                raise
            except Exception as error:
                await self._tell(error, scope, receive, send_in_time)
        except (ClientDisconnect, TimeoutError):  # The client has left, or has stopped reading.
            pass
        finally:
            self._record(_DISCONNECTED)

    async def _tell(self, error: Exception, scope: Scope, receive: Receive, send: Send) -> None:
        """Once a stream has begun, its status cannot change, so the error is its last event."""
        if not isinstance(error, ApiError):
            _LOG.error("A request failed.", exc_info=error)
            error = ApiError(500, "internal_error", "The server failed. Its log has the cause.")
        self._record(error.code)
        if self._is_streaming:
            await send(_event(json.dumps(error.body), last=True))
        else:
            await json_response(error.body, error.status)(scope, receive, send)

    async def _admitted(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, settings = self._service, self._service.settings
        body = await body_of(self._request, settings)
        if service.in_flight >= settings.max_batch + settings.max_queue:
            raise ApiError(429, "queue_full", "The server's queue is full. Try again in a moment.")
        call = self._call = service.call_for(self._request, body)
        service.in_flight += 1
        answering = asyncio.create_task(self._answer(call, scope, receive, send))
        leaving = asyncio.create_task(_until_the_client_leaves(receive))
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            has_ended = answering.done()
            answering.cancel()
            await self._score_if_cut_short(call)
            if has_ended:
                answering.result()
        finally:
            service.in_flight -= 1
            call.read_so_far = None  # It refers back to the call, which would keep the monitor's cache alive.
            answering.cancel()
            leaving.cancel()

    async def _score_if_cut_short(self, call: Call) -> None:
        """Without this, a client could read a streamed reply and escape the monitor by leaving before its end."""
        if call.read_so_far and not self._is_recorded:
            call.reading = None
            with suppress(ApiError):
                call.reading = await call.read_so_far()

    async def _answer(self, call: Call, scope: Scope, receive: Receive, send: Send) -> None:
        if call.body.get("stream"):
            await self._send_stream(call, self._service.source.stream(call), send)
        else:
            response = json_response(await self._service.source.complete(call))
            self._record_the_ending(call)
            await response(scope, receive, send)

    async def _send_stream(self, call: Call, chunks: AsyncGenerator[Json], send: Send) -> None:
        """The status is sent with the first chunk, so a request that is refused gets the status of its error."""
        async with aclosing(chunks):
            async for chunk in chunks:
                if not self._is_streaming:
                    self._is_streaming = True
                    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                if "trimtab" in chunk:
                    self._record_the_ending(call)
                await send(_event(json.dumps(chunk)))
        self._record_the_ending(call)
        await send(_event("[DONE]", last=True))
