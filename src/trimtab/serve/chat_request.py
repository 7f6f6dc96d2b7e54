"""Read a request for a chat completion. Its messages are read just as `trimtab scan` reads a log's."""

import secrets
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from trimtab.core.example import Prompt
from trimtab.data.conversations import exchange_of, prompt_of
from trimtab.data.messages import UnreadableLog, read_messages
from trimtab.model.spec import Sampling
from trimtab.serve.call import Json
from trimtab.serve.errors import invalid, unsupported

_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "presence_penalty": (0,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "store": (False,),
}
"""Parameters that the decoder lacks, each with the values that ask nothing of it."""
_LOWEST_TEMPERATURE = 1e-4
"""Below this, dividing the logits could overflow, and the likeliest token would be drawn anyway."""

_StopText = Annotated[str, Field(min_length=1, max_length=256)]


def conversation_of(messages: Any) -> tuple[Prompt, str]:
    """The prompt that some messages make up, and the assistant's turn after it, which may be empty."""
    if not (isinstance(messages, list) and messages):
        raise invalid("`messages` must be a list with at least one message.", "messages")
    try:
        exchange = exchange_of(read_messages(messages))
    except UnreadableLog as problem:
        raise invalid(f"`messages` {problem}.", "messages") from None
    if exchange.prompt is None:
        raise invalid("`messages` has no message from the user.", "messages")
    return prompt_of(exchange.prompt, exchange.history), exchange.reply or ""


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _TextPart(_Strict):
    type: Literal["text"]
    text: str


class _Message(BaseModel):
    """Clients send earlier replies back with all their keys, so other keys are allowed."""

    model_config = ConfigDict(strict=True)

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart] | None = None


class _StreamOptions(_Strict):
    include_usage: bool = False


class ChatRequest(_Strict):
    """The parameters that the product's own decoder honours."""

    messages: list[_Message] = Field(min_length=1)
    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: _StopText | Annotated[list[_StopText], Field(max_length=4)] = []
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=1)
    frequency_penalty: float | None = Field(None, ge=0, le=2)
    seed: int | None = None
    user: str = ""

    @classmethod
    def of(cls, body: Json) -> Self:
        """A parameter that is null counts as absent."""
        given = {key: value for key, value in body.items() if value is not None}
        asking = {key: value for key, value in given.items() if value not in _NEUTRAL_VALUES.get(key, ())}
        for key in asking:
            if key not in cls.model_fields:
                raise unsupported(key[:64], "leave it out, or use a server that has it, behind `--upstream`")
        try:
            return cls.model_validate(asking)
        except ValidationError as error:
            fault = error.errors()[0]
            key = str(fault["loc"][0])
            if "content" in fault["loc"]:
                raise invalid("A message's `content` must be a text, or a list of parts of text.", key) from None
            raise invalid(f"`{key}` is not valid: {fault['msg']}.", key) from None

    @property
    def most_tokens(self) -> int | None:
        limits = [limit for limit in (self.max_tokens, self.max_completion_tokens) if limit]
        return min(limits, default=None)

    @property
    def stop_texts(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def sampling(self, evaluated: Sampling | None) -> Sampling | None:
        """How to draw tokens. What the request leaves open is as the study had it, which by default is greedy."""
        usual = evaluated or Sampling()
        if self.top_k and self.top_k > usual.top_k:
            raise unsupported("top_k", f"it draws from at most {usual.top_k} tokens")
        given = self.model_dump(include={"temperature", "top_p", "top_k", "frequency_penalty"}, exclude_none=True)
        asks_to_sample = evaluated is not None or self.top_p is not None or self.top_k is not None
        temperature = given.get("temperature", usual.temperature if asks_to_sample else 0)
        penalty = given.get("frequency_penalty", usual.frequency_penalty)
        if temperature < _LOWEST_TEMPERATURE:
            return Sampling(top_k=1, frequency_penalty=penalty) if penalty else None
        seed = secrets.randbits(64) if self.seed is None else self.seed % 2**64
        return usual.model_copy(update=given | {"seed": seed})
