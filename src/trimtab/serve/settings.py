"""What an operator decides about a server."""

from dataclasses import dataclass, field
from typing import Literal

OnAlarm = Literal["flag", "stop"]


@dataclass(frozen=True)
class ServerSettings:
    on_alarm: OnAlarm = "flag"
    api_key: str | None = field(default=None, repr=False)
    """The key that clients must send. Without one, the server answers only on loopback."""
    max_body: int = 2**20
    """The most bytes in a request."""
    max_context: int = 8192
    """The most tokens in a conversation and its reply together."""
    max_batch: int = 32
    """The most replies that are written at once."""
    max_queue: int = 96
    """The most requests that may wait besides those."""
    timeout: float = 60
    """The seconds to wait for a client that has stopped sending or reading."""
