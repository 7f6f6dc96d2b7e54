"""What a run tells its watcher: progress through long jobs, and the tokens that models have processed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

Listener = Callable[[str, int, int], None]
"""Called with what is being done, how many parts are finished, and how many there are."""


@dataclass
class Progress:
    listener: Listener | None = None
    forward_tokens: int = 0
    decoding: str | None = None
    """Whether the latest replies were written by CUDA graphs, and if not, why."""
    unanswered: int = 0
    """Questions for which a judge's endpoint gave something other than a completion."""

    def track(self, parts: Sequence[T], doing: str) -> Iterator[T]:
        for finished, part in enumerate(parts):
            self.tell(doing, finished, len(parts))
            yield part
        self.tell(doing, len(parts), len(parts))

    def tell(self, doing: str, finished: int, total: int) -> None:
        if self.listener and total:
            self.listener(doing, finished, total)
