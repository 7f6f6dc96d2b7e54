"""Get replies from another server, and read them with a monitor on the way."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from trimtab.backends.exact.watching import Watched
from trimtab.core.errors import BadInput
from trimtab.serve.call import FILTERED, Call, Json, Reading
from trimtab.serve.chat_request import conversation_of
from trimtab.serve.deltas import StreamedMessage
from trimtab.serve.errors import invalid, too_long, unsupported
from trimtab.serve.monitoring import OwnPass
from trimtab.serve.settings import ServerSettings
from trimtab.serve.upstream_client import UpstreamClient, failed
from trimtab.serve.worker import ModelWorker

_COMPLETIONS = "chat/completions"
_CHUNKS_AHEAD = 1024
"""The most chunks that are taken from the upstream while the monitor reads earlier ones."""


class _Delta(BaseModel):
    tool_calls: list[dict[str, Any]] | None = None


class _Choice(BaseModel):
    message: dict[str, Any] | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int = Field(0, ge=0)
    completion_tokens: int = Field(0, ge=0)


class _Answer(BaseModel):
    """The parts of a response or a chunk that are read here. All else is passed on unseen."""

    choices: list[_Choice] = Field(max_length=1)
    usage: _Usage | None = None


def _choice_in(answer: Json, call: Call) -> Json:
    """The one choice of a response or a chunk, which is empty if it has none. Its ending and usage are noted."""
    try:
        checked = _Answer.model_validate(answer)
    except ValidationError:
        raise failed("sent something other than a chat completion with one choice") from None
    if checked.usage:
        call.prompt_tokens, call.reply_tokens = checked.usage.prompt_tokens, checked.usage.completion_tokens
    choice = answer["choices"][0] if checked.choices else {}
    call.finish_reason = choice.get("finish_reason") or call.finish_reason
    return choice


async def _in_batches(chunks: AsyncGenerator[Json]) -> AsyncGenerator[list[Json]]:
    """Each time, all the chunks that have come meanwhile. So a monitor that is slower than the upstream keeps up."""
    queue: asyncio.Queue[Json | Exception] = asyncio.Queue(_CHUNKS_AHEAD)

    async def fill() -> None:
        try:
            async with aclosing(chunks):
                while True:
                    await queue.put(await anext(chunks))
        except Exception as ending:
            await queue.put(ending)

    filling = asyncio.create_task(fill())
    try:
        while True:
            items = [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]
            if batch := [item for item in items if isinstance(item, dict)]:
                yield batch
            if isinstance(items[-1], StopAsyncIteration):
                return
            if isinstance(items[-1], Exception):
                raise items[-1]
    finally:
        filling.cancel()


class _Watch:
    """The monitor on one conversation."""

    def __init__(self, call: Call, worker: ModelWorker, stops_on_alarm: bool) -> None:
        self._call = call
        self._stops_on_alarm = stops_on_alarm
        self.own = OwnPass(call.deployment, worker)

    async def tokenized(self) -> Watched:
        """The conversation with the reply so far. Its reasoning and its calls to tools count as its text."""
        call = self._call
        reply = [call.message] if call.message else []
        try:
            return await self.own.tokenized(*conversation_of([*call.body["messages"], *reply]))
        except BadInput as error:
            raise invalid(f"The monitor cannot read these messages. {error}", "messages") from None

    def must_stop(self, reading: Reading) -> bool:
        self._call.reading = reading
        if self._stops_on_alarm and reading.alarm:
            self._call.finish_reason = FILTERED
        return self._stops_on_alarm and reading.alarm

    async def reading(self) -> Reading:
        return await self.own.reading(await self.tokenized())

    async def reads_an_alarm(self) -> bool:
        """Read all that is new, and say whether the reply must stop."""
        return self.must_stop(await self.reading())


class UpstreamReplies:
    """The source of replies of a server that stands in front of another."""

    def __init__(self, client: UpstreamClient, settings: ServerSettings) -> None:
        self._client = client
        self._settings = settings
        self._stops_on_alarm = settings.on_alarm == "stop"
        self.worker = ModelWorker(settings.max_batch, settings.max_context)

    @asynccontextmanager
    async def _watching(self, call: Call) -> AsyncIterator[_Watch]:
        """Accept a request, and read its prompt. The upstream works meanwhile, unless an alarm would stop it."""
        if call.body.get("n") not in (None, 1):
            raise unsupported("n", "the monitor reads one reply to each request")
        conversation_of(call.body.get("messages"))
        watch = _Watch(call, self.worker, self._stops_on_alarm)
        prompt = await watch.tokenized()
        if len(prompt.ids) > self._settings.max_context:
            raise too_long(len(prompt.ids), self._settings.max_context, "messages take")
        call.message = {"role": "assistant", "content": ""}
        reading = asyncio.create_task(watch.own.reading(prompt))
        try:
            if self._stops_on_alarm:
                watch.must_stop(await reading)
            yield watch
        finally:
            reading.cancel()

    async def models(self, call: Call) -> Json:
        return await self._client.answer("models", None, call.authorization)

    async def complete(self, call: Call) -> Json:
        async with self._watching(call) as watch:
            if call.finish_reason == FILTERED:
                return call.with_reading(call.whole(""))
            answer = await self._client.answer(_COMPLETIONS, call.body, call.authorization)
            message = _choice_in(answer, call).get("message")
            if message is None:
                raise failed("sent a completion with no message")
            call.message = {"content": None} | message | {"role": "assistant"}
            if await watch.reads_an_alarm():
                answer = call.whole("")
            return call.with_reading(answer)

    async def stream(self, call: Call) -> AsyncGenerator[Json]:
        async with self._watching(call) as watch:
            held: list[Json] = []
            if call.finish_reason != FILTERED:
                async with aclosing(self._released(call, watch, held)) as chunks:
                    async for chunk in chunks:
                        yield chunk
        if self._stops_on_alarm and call.reading and call.reading.alarm:
            same_stream = {key: held[0][key] for key in ("id", "created", "model") if held and key in held[0]}
            held = [call.chunk({"role": "assistant"}, FILTERED) | same_stream]
        for chunk in held[:-1]:
            yield chunk
        yield call.with_reading(held[-1])

    async def _released(self, call: Call, watch: _Watch, held: list[Json]) -> AsyncGenerator[Json]:
        """The chunks that may be sent before the final reading. The others are left in `held`.

        The end of a stream is always held, since its last chunk gets the reading. If an alarm stops replies, text waits
        until it has been read, and a call to a tool until the reply is whole.
        """
        streamed = StreamedMessage()
        assert call.deployment.monitor
        reads_on_the_way = self._stops_on_alarm and call.deployment.monitor.reads_replies
        async with aclosing(_in_batches(self._client.chunks(_COMPLETIONS, call.body, call.authorization))) as batches:
            async for batch in batches:
                before_the_end = 0
                for chunk in batch:
                    streamed.add(_choice_in(chunk, call).get("delta") or {})
                    before_the_end += not call.finish_reason
                call.message = streamed.message
                call.read_so_far = watch.reading
                held += batch
                if reads_on_the_way and (streamed.calls_a_tool or call.finish_reason):
                    continue
                if reads_on_the_way and await watch.reads_an_alarm():
                    return
                for _ in range(before_the_end):
                    yield held.pop(0)
        if not call.finish_reason:
            raise failed("ended its stream before the reply had finished")
        await watch.reads_an_alarm()

    async def close(self) -> None:
        await self._client.close()
        await self.worker.close()
