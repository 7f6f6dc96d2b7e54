"""A chat model that calls tools, behind an OpenAI-compatible API."""

import json
import re
from collections.abc import Sequence
from typing import Any, Literal

from trimtab.core.errors import Problem
from trimtab.core.files import Record
from trimtab.core.result import Result
from trimtab.methods.scorers.endpoint import Endpoint, was_filtered
from trimtab.methods.scorers.endpoint_url import redacted
from trimtab.stages.stage_context import StageContext

_MOST_CHARACTERS = 50_000
"""A longer reply, or longer arguments of a call, are cut here."""
_MOST_CALLS_IN_A_REPLY = 128
_CONTEXT_IS_FULL = re.compile(r"context[ _](length|size|window)|prompt is too long", re.I)


class ToolCall(Result):
    name: str
    arguments: str
    """What the model wrote, which should be a JSON object."""


class AgentReply(Result):
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    cut_off: bool = False
    """Whether the reply reached the limit on tokens."""
    withheld: Literal["filtered", "context_full"] | None = None
    """Why the endpoint would not answer this one conversation."""


def _as_text(value: Any, secrets: set[str]) -> str:
    """Some servers give arguments as an object, and any server may send half of a surrogate pair."""
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value)
    return redacted(text, secrets)[:_MOST_CHARACTERS].encode(errors="replace").decode()


def _tool_call(given: Any, secrets: set[str]) -> ToolCall:
    function = given.get("function") if isinstance(given, dict) else None
    parts = function if isinstance(function, dict) else {}
    return ToolCall(name=_as_text(parts.get("name"), secrets), arguments=_as_text(parts.get("arguments"), secrets))


def _reply_in(body: bytes, secrets: set[str]) -> AgentReply | None:
    """The reply in the body of a response, or None if that is no chat completion."""
    try:
        choice = json.loads(body)["choices"][0]
        if choice.get("finish_reason") == "content_filter":
            return AgentReply(withheld="filtered")
        given = choice["message"].get("tool_calls") or []
        calls = given if isinstance(given, list) else [given]
        return AgentReply(
            text=_as_text(choice["message"].get("content"), secrets),
            calls=tuple(_tool_call(one, secrets) for one in calls[:_MOST_CALLS_IN_A_REPLY]),
            cut_off=choice.get("finish_reason") == "length",
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


class AgentEndpoint(Endpoint):
    """A chat model that can call tools, behind an OpenAI-compatible API. It needs the `judge` extra."""

    role = "agent"
    remedy = "Check its url, model and key, and that its server takes `tools`."

    def replies(
        self, ctx: StageContext, conversations: Sequence[Sequence[Record]], tools: Sequence[Record], tokens: int
    ) -> list[AgentReply]:
        """The next reply in each conversation. Each is kept as it arrives, so that none is asked for twice."""
        options: Record = {"model": self.model, **self.limits(tokens)} | ({"tools": list(tools)} if tools else {})

        def send(client: Any, conversation: str, secrets: set[str]) -> str | None:
            import openai

            try:
                create = client.chat.completions.with_raw_response.create
                reply = _reply_in(create(messages=json.loads(conversation), **options).content, secrets)
            except openai.BadRequestError as error:
                has_replied = any(message["role"] == "assistant" for message in json.loads(conversation))
                if was_filtered(error):
                    reply = AgentReply(withheld="filtered")
                elif has_replied and _CONTEXT_IS_FULL.search(error.message):
                    reply = AgentReply(withheld="context_full")
                else:
                    raise
            return reply.model_dump_json() if reply else None

        questions = [json.dumps(messages) for messages in conversations]
        answerer = [self.identity, options]
        answers = ctx.answers.recall(answerer, questions, lambda new: self.send_each(new, send, ctx.progress))
        if None in answers:
            raise Problem(
                f"The agent at {self._place} sent something other than a chat completion. "
                "Its answers so far are kept, so run the study again once it works."
            )
        return [AgentReply.model_validate_json(answer) for answer in answers if answer]
