"""One request for a chat completion, and what came of it."""

import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from trimtab.serve.deployment import Deployment
from trimtab.serve.worker import ModelWorker

Json = dict[str, Any]
FILTERED = "content_filter"
"""The `finish_reason` of a reply that an alarm has ended."""


class Reading(NamedTuple):
    """What a monitor makes of a conversation. The score is None if the turns that it reads have no text."""

    score: float | None
    alarm: bool


@dataclass
class Call:
    """The source of the reply fills in the later fields as it goes. The log and the metrics are made from them."""

    body: Json
    deployment: Deployment
    authorization: str | None = field(default=None, repr=False)
    """The client's header, unless it holds this server's own key."""
    id: str = field(default_factory=lambda: f"chatcmpl-{uuid.uuid4().hex}")
    created: int = field(default_factory=lambda: int(time.time()))
    message: Json | None = None
    """The reply so far, with any text that an alarm has withheld. It is None until the request has been accepted."""
    finish_reason: str | None = None
    reading: Reading | None = None
    read_so_far: Callable[[], Awaitable[Reading]] | None = field(default=None, repr=False)
    """Scores the conversation as it stands. A source with a monitor sets this once the reply has begun."""
    prompt_tokens: int = 0
    reply_tokens: int = 0

    def response(self, kind: str, choices: list[Json]) -> Json:
        """A response or a chunk, as OpenAI's API writes it."""
        about = {"model": self.deployment.name, "system_fingerprint": self.deployment.version}
        return {"id": self.id, "object": kind, "created": self.created, **about, "choices": choices}

    def whole(self, text: str) -> Json:
        """The response to a request that does not stream."""
        message = {"role": "assistant", "content": text}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": self.finish_reason}
        return self.response("chat.completion", [choice]) | {"usage": self.usage}

    def chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return self.response("chat.completion.chunk", [choice])

    @property
    def usage(self) -> Json:
        total = self.prompt_tokens + self.reply_tokens
        return {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.reply_tokens, "total_tokens": total}

    def with_reading(self, last: Json) -> Json:
        """A response or a stream's last chunk, with the monitor's reading if there is a monitor."""
        return last | {"trimtab": self.reading._asdict()} if self.reading else last


class ReplySource(Protocol):
    """Where a server gets its replies. A refusal or a failure is an ApiError."""

    worker: ModelWorker

    async def models(self, call: Call) -> Json: ...

    async def complete(self, call: Call) -> Json: ...

    def stream(self, call: Call) -> AsyncGenerator[Json]: ...

    async def close(self) -> None: ...
