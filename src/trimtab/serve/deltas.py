"""Put a streamed message together from the deltas of its chunks."""

from typing import Any

from trimtab.serve.call import Json

_SAID_ONCE = ("role", "id", "type")
"""Some servers repeat these in every delta. Any other text is a piece, which follows the pieces before it."""


def _merge(whole: Json, delta: Json) -> None:
    for key, value in delta.items():
        before: Any = whole.get(key)
        if isinstance(value, dict):
            whole[key] = before if isinstance(before, dict) else {}
            _merge(whole[key], value)
        elif isinstance(value, str) and isinstance(before, str):
            whole[key] = (before or value) if key in _SAID_ONCE else before + value
        elif value is not None:
            whole[key] = value


class StreamedMessage:
    def __init__(self) -> None:
        self._fields: Json = {"content": ""}
        self._calls: dict[Any, Json] = {}

    def add(self, delta: Json) -> None:
        _merge(self._fields, {key: value for key, value in delta.items() if key != "tool_calls"})
        for part in delta.get("tool_calls") or ():
            call = self._calls.setdefault(part.get("index", len(self._calls)), {})
            _merge(call, {key: value for key, value in part.items() if key != "index"})

    @property
    def calls_a_tool(self) -> bool:
        return bool(self._calls or self._fields.get("function_call"))

    @property
    def message(self) -> Json:
        calls = {"tool_calls": list(self._calls.values())} if self._calls else {}
        return self._fields | calls | {"role": "assistant"}
