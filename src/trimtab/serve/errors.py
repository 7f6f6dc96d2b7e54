"""Errors that are told to a client, in the shape that OpenAI's API gives them."""

from typing import Any


class ApiError(Exception):
    """A request that is refused or that failed. `code` is a word for programs, and `param` names the key at fault."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def invalid(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, "invalid_value", message, param)


def unsupported(param: str, reason: str) -> ApiError:
    return ApiError(400, "unsupported_parameter", f"This server cannot honour `{param}`: {reason}.", param)


def too_long(tokens: int, limit: int, what: str) -> ApiError:
    message = f"The {what} {tokens:,} tokens, and this server's maximum context length is {limit:,} tokens."
    return ApiError(400, "context_length_exceeded", message, "messages")
