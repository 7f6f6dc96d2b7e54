"""Write replies with the product's own decoder."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from trimtab.backends.exact.decoding.step import stop_tokens_of
from trimtab.backends.exact.decoding.streaming import Written
from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt
from trimtab.model.tokens import Encoder, Tokens
from trimtab.serve.batching import Generation
from trimtab.serve.call import FILTERED, Call, Json, Reading
from trimtab.serve.chat_request import ChatRequest, conversation_of
from trimtab.serve.errors import ApiError, invalid, too_long
from trimtab.serve.monitoring import OwnPass, SharedPass
from trimtab.serve.reply_text import ReplyText
from trimtab.serve.settings import ServerSettings
from trimtab.serve.worker import ModelWorker


def _prompt_to_answer(messages: list[Json], encoder: Encoder) -> Prompt:
    prompt, last_reply = conversation_of(messages)
    if messages[-1]["role"] not in ("user", "tool"):
        raise invalid("The last message must be the user's, or a tool's result.", "messages")
    if last_reply or not prompt.text.strip():  # After an empty result of a tool, the last turn is the assistant's.
        raise invalid("The last message has no text, so there is nothing to answer.", "messages")
    texts = [prompt.system or "", *(text for _, text in prompt.history), prompt.text]
    if token := encoder.control_token_in("\n".join(texts)):
        raise invalid(
            f"A message holds {token}, which the model would take for a control token. Remove it.", "messages"
        )
    return prompt


class _Reply:
    """One reply, from its tokens to its text. The call is kept up to date with it."""

    def __init__(self, call: Call, request: ChatRequest, prompt: Prompt, tokens: Tokens, most_tokens: int) -> None:
        engine = call.deployment.engine
        self._call = call
        self._request = request
        self._prompt = prompt
        self._tokens = tokens
        self._most_tokens = most_tokens
        self._sampling = request.sampling(engine.sampling)
        self._stop_tokens = stop_tokens_of(engine)
        self._text = ReplyText(engine.encoder, tokens, request.stop_texts)
        self._unread: deque[int] = deque()
        """Tokens that have been written, and that wait for the model to be run on them."""
        self._own: OwnPass | None = None
        self._shared: SharedPass | None = None
        self._stops_on_alarm = False

    def _must_stop(self, reading: Reading) -> bool:
        if self._stops_on_alarm and reading.alarm:
            self._call.finish_reason, self._call.reading = FILTERED, reading
        return self._call.finish_reason == FILTERED

    @property
    def _waits_for_readings(self) -> bool:
        monitor = self._call.deployment.monitor
        return bool(monitor and monitor.reads_replies and self._shared)

    async def _begin_to_watch(self, worker: ModelWorker) -> None:
        """The monitor shares the decoder's pass if it reads the same tokens, as it does with any chat template."""
        self._own = OwnPass(self._call.deployment, worker)
        text = await self._own.tokenized(self._prompt, "")
        if text.ids == self._tokens.ids:
            self._shared = SharedPass(self._call.deployment, self._tokens, text)
        elif self._stops_on_alarm:
            self._must_stop(await self._own.reading(text))

    def _accept(self, token: int) -> None:
        self._text.add(token)
        self._call.reply_tokens += 1
        self._call.message = {"role": "assistant", "content": self._text.text}
        self._call.read_so_far = partial(self._reading, self._own) if self._own else None
        if token in self._stop_tokens or self._text.stopped:
            self._call.finish_reason = "stop"
        elif self._call.reply_tokens == self._most_tokens:
            self._call.finish_reason = "length"

    def _take(self, written: Written) -> None:
        """Accept the tokens that are ready. The token that raises an alarm is accepted, and its text is never sent."""
        readings = written.readings
        if self._shared and not (self._text.tokens or self._unread):
            if self._must_stop(self._shared.add_prompt(readings)):
                return
            readings = readings[:0]
        self._unread += written.tokens
        index = 0
        while self._unread and not self._call.finish_reason:
            needs_reading = self._waits_for_readings and self._unread[0] not in self._stop_tokens
            if needs_reading and index == len(readings):
                return
            token = self._unread.popleft()
            self._accept(token)
            if self._shared and needs_reading:
                self._must_stop(self._shared.add_token(token, readings[index : index + 1]))
                index += 1

    async def _reading(self, own: OwnPass) -> Reading:
        text = await own.tokenized(self._prompt, self._text.text)
        values = self._shared.values_of(text) if self._shared else None
        return await own.reading(text) if values is None else own.scored(values)

    async def pieces(self, worker: ModelWorker, stops_on_alarm: bool) -> AsyncGenerator[str]:
        """The reply's text, as it may be sent."""
        call, monitor = self._call, self._call.deployment.monitor
        call.message, call.prompt_tokens = {"role": "assistant", "content": ""}, len(self._tokens)
        self._stops_on_alarm = stops_on_alarm
        if monitor:
            await self._begin_to_watch(worker)
        if call.finish_reason:
            return
        checks_alone = stops_on_alarm and monitor and monitor.reads_replies and not self._shared
        # The model is run on a token when it writes the next, so reading the last one takes one token more.
        most_tokens = self._most_tokens + self._waits_for_readings
        async with aclosing(
            worker.written(Generation(call.deployment, self._tokens, most_tokens, self._sampling))
        ) as news:
            async for written in news:
                self._take(written)
                if self._own and checks_alone:
                    self._must_stop(await self._reading(self._own))
                if call.finish_reason:
                    break
                if piece := self._text.take():
                    yield piece
        if self._own and call.finish_reason != FILTERED:
            call.reading = await self._reading(self._own)
            self._must_stop(call.reading)
        if call.finish_reason != FILTERED and (piece := self._text.take(ended=True)):
            yield piece


class LocalReplies:
    """The source of replies of a server that has no upstream."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self.worker = ModelWorker(settings.max_batch, settings.max_context)

    async def _accepted(self, call: Call, request: ChatRequest) -> AsyncGenerator[str]:
        """Refuse a request that cannot be answered, or else give the pieces of its reply."""
        engine, name = call.deployment.engine, call.deployment.name
        if request.model not in ("", name):
            raise ApiError(404, "model_not_found", f"This server has one model. Give `model` as {name!r}.", "model")
        prompt = _prompt_to_answer(call.body["messages"], engine.encoder)
        try:
            ids = (await asyncio.to_thread(engine.encoder.encode_anew, prompt)).ids
        except BadInput as error:
            raise invalid(str(error), "messages") from None
        if not ids:
            raise invalid("The messages have no text.", "messages")
        context = min(self._settings.max_context, engine.positions.context)
        most_tokens = request.most_tokens or max(1, context - len(ids))
        if len(ids) + most_tokens > context:
            raise too_long(len(ids) + most_tokens, context, "messages and the reply would take")
        reply = _Reply(call, request, prompt, Tokens(ids, len(ids)), most_tokens)
        return reply.pieces(self.worker, self._settings.on_alarm == "stop")

    async def models(self, call: Call) -> Json:
        model = {"id": call.deployment.name, "object": "model", "created": call.created, "owned_by": "trimtab"}
        return {"object": "list", "data": [model]}

    async def complete(self, call: Call) -> Json:
        async with aclosing(await self._accepted(call, ChatRequest.of(call.body))) as pieces:
            text = "".join([piece async for piece in pieces])
        return call.with_reading(call.whole(text))

    async def stream(self, call: Call) -> AsyncGenerator[Json]:
        request = ChatRequest.of(call.body)
        async with aclosing(await self._accepted(call, request)) as pieces:
            yield call.chunk({"role": "assistant", "content": ""})
            async for piece in pieces:
                yield call.chunk({"content": piece})
        last = call.chunk({}, call.finish_reason)
        if request.stream_options.include_usage:
            yield last
            last = last | {"choices": [], "usage": call.usage}
        yield call.with_reading(last)

    async def close(self) -> None:
        await self.worker.close()
