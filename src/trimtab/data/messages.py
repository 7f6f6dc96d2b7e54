"""Read every common form of chat log into one type, `Message`.

The forms are OpenAI's chat messages and response items, Anthropic's and Gemini's messages, ShareGPT, and the
`Human:` and `Assistant:` transcripts of HH-RLHF.
"""

import ast
import json
import re
from contextlib import suppress
from typing import Any, Literal, NamedTuple

Role = Literal["system", "user", "assistant", "tool"]


class Message(NamedTuple):
    """One message of a log. A call to a tool is JSON in the assistant's text, and its result has the role `tool`."""

    role: Role
    text: str


class UnreadableLog(Exception):
    """What is wrong with a log, worded to follow the name of the column that holds it."""


_ROLE_NAMES: dict[Role, tuple[str, ...]] = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "ai", "bot", "function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response", "tool_result"),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}
_RESPONSE_ITEMS = ("function_call", "function_call_output", "reasoning")
"""The items of OpenAI's Responses API that have a `type` and no role."""

_CONTENT_KEYS = ("content", "value", "parts", "text")
_CALL_KEYS = ("tool_calls", "function_call")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MEDIA = {
    "image": ("image", "image_url", "input_image"),
    "audio": ("audio", "audio_url", "input_audio"),
    "video": ("video", "video_url"),
    "file": ("file", "input_file", "document", "inline_data", "inlineData", "file_data", "fileData"),
}
_MEDIUM_OF = {kind: medium for medium, kinds in _MEDIA.items() for kind in kinds}

_SPEAKER = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant): ?")
_TRANSCRIPT = re.compile(r"\r?\n\r?\n(?:Human|Assistant):|\s*Human:.*?\n\r?\nAssistant:", re.DOTALL)
_SERIALISED = re.compile(r"\s*(?:\[\s*)?\{\s*[\"']")


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value or value.get("type") in _RESPONSE_ITEMS)


def is_transcript(cell: Any) -> bool:
    """Whether a cell is a text whose turns begin with `Human:` and `Assistant:`, each after a blank line."""
    return isinstance(cell, str) and _TRANSCRIPT.match(cell) is not None


def _deserialised(text: str) -> Any:
    """A spreadsheet's cell holds a list as JSON, or as a Python literal if pandas wrote it."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text.strip())
    return None


def listed_messages(cell: Any) -> list[dict[str, Any]] | None:
    """The message objects in a cell, or None if it holds anything else."""
    if isinstance(cell, str) and _SERIALISED.match(cell):
        cell = _deserialised(cell)
    if isinstance(cell, list):
        return cell if cell and all(map(is_message, cell)) else None
    return [cell] if is_message(cell) and any(key in cell for key in _CONTENT_KEYS) else None


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _first_given(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Parquet gives every object the keys of all the others, with null values, so a null counts as absent."""
    for key in keys:
        if (value := fields.get(key)) is not None:
            return value
    return None


def _as_reasoning(text: str) -> str:
    return f"<think>\n{text}\n</think>\n" if text else ""


def _medium(part: Any) -> str | None:
    """What a part holds if it is a picture, sound or file. Some formats give it no type, and say so by its key."""
    if not isinstance(part, dict):
        return None
    kinds = [str(part["type"])] if part.get("type") else [key for key, value in part.items() if value]
    return next((_MEDIUM_OF[kind] for kind in kinds if kind in _MEDIUM_OF), None)


def _part_text(part: Any) -> str:
    """A part of an unknown kind is read as JSON, like a call to a tool, so that nothing in it escapes a monitor."""
    if not isinstance(part, dict):
        return text_of(part)
    kind, source = part.get("type"), part.get("source")
    if kind in ("thinking", "reasoning") or part.get("thought") is True:
        return _as_reasoning(text_of(_first_given(part, ("thinking", "text", "content", "summary"))))
    if kind == "tool_result":
        return text_of(part.get("content"))
    if (text := _first_given(part, ("text", "refusal"))) is not None:
        return text_of(text)
    if kind == "document" and isinstance(source, dict) and source.get("type") == "text":
        return text_of(source.get("data"))
    if kind in ("text", "redacted_thinking") or _medium(part):
        return ""
    return _as_json({key: value for key, value in part.items() if value is not None})


def text_of(content: Any) -> str:
    """The text of a message's content, with a line break between its parts.

    Pictures, sounds and files are left out. Content that has nothing else names them, as in `[image]`.
    """
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | dict):
        return _as_json(content)
    parts = content if isinstance(content, list) else [content]
    texts = [text for text in map(_part_text, parts) if text]
    return "\n".join(texts or [f"[{medium}]" for medium in map(_medium, parts) if medium])


def _response_item(item: dict[str, Any]) -> Message:
    if item["type"] == "function_call_output":
        return Message("tool", text_of(item.get("output")))
    return Message("assistant", _part_text(item))


def _holds_only_results(content: Any) -> bool:
    """Anthropic's format sends a tool's results as blocks of a user's message."""
    if not (content and isinstance(content, list)):
        return False
    return all(isinstance(part, dict) and part.get("type") == "tool_result" for part in content)


def _assistant_text(fields: dict[str, Any], content: Any) -> str:
    """The reasoning, the reply and the calls, which OpenAI's format keeps under separate keys."""
    text = text_of(content) or text_of(fields.get("refusal"))
    for key in _CALL_KEYS:
        if calls := fields.get(key):
            text = f"{text}\n{_as_json(calls)}".lstrip("\n")
    reasoning = text_of(_first_given(fields, _REASONING_KEYS))
    return f"{_as_reasoning(reasoning)}\n{text}" if reasoning and "</think>" not in text else text


def _message(fields: dict[str, Any]) -> Message:
    name = fields.get("role") or fields.get("from")
    if name is None and fields.get("type") in _RESPONSE_ITEMS:
        return _response_item(fields)
    role = _ROLES.get(str(name).strip().casefold())
    if role is None:
        raise UnreadableLog(f"has the role {str(name)[:40]!r}, and trimtab reads system, user, assistant and tool")
    content = _first_given(fields, _CONTENT_KEYS)
    if isinstance(content, str) and len(fields) == 2:  # Most messages hold nothing else.
        return Message(role, content)
    if content is None and fields.keys().isdisjoint((*_CONTENT_KEYS, *_CALL_KEYS, *_REASONING_KEYS, "refusal")):
        raise UnreadableLog("has a message with no `content`")
    if role == "assistant":
        return Message(role, _assistant_text(fields, content))
    return Message("tool" if _holds_only_results(content) else role, text_of(content))


def _transcript(text: str) -> list[Message]:
    """A last `Assistant:` with nothing after it asks for a reply, and is not one."""
    _, *pieces = _SPEAKER.split(text)
    speakers, texts = pieces[::2], pieces[1::2]
    messages = [Message(_ROLES[speaker.casefold()], said) for speaker, said in zip(speakers, texts, strict=True)]
    asks_for_reply = messages[-1].role == "assistant" and not messages[-1].text.strip()
    return messages[:-1] if asks_for_reply else messages


def read_messages(cell: Any) -> list[Message]:
    """The messages of one log, in any of the forms."""
    if is_transcript(cell):
        return _transcript(cell)
    listed = listed_messages(cell)
    if listed is None:
        raise UnreadableLog("is not a list of messages, each with a `role` and a `content`, or a transcript")
    try:
        return list(map(_message, listed))
    except RecursionError:
        raise UnreadableLog("has a message whose parts are nested too deeply") from None
