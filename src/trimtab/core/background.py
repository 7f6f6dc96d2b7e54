"""Work that runs in other threads while the main thread gets on with something else."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib import import_module
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_SHORT_WAIT_SECONDS = 0.25

_NEEDED_LATER: ContextVar[tuple[str, ...]] = ContextVar("modules needed later", default=())


@contextmanager
def needing_later(*modules: str) -> Iterator[None]:
    """Name the modules that `map_while_importing` may import within this block, those needed soonest first."""
    before = _NEEDED_LATER.set(modules)
    try:
        yield
    finally:
        _NEEDED_LATER.reset(before)


def map_while_importing(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Apply a function to each item in other threads. If that takes a while, import what is needed later meanwhile.

    The function must import nothing itself, since two threads that import can deadlock or see a module half made.
    """
    pool = ThreadPoolExecutor()
    try:
        started = [pool.submit(function, item) for item in items]
        wait(started, _SHORT_WAIT_SECONDS)
        for module in _NEEDED_LATER.get():
            if all(one.done() for one in started):
                break
            with suppress(Exception):  # The code that needs the module imports it again, and gets the error.
                import_module(module)
        return [one.result() for one in started]
    finally:
        pool.shutdown(cancel_futures=True)


def map_one_ahead(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, but another thread works on the next item while the caller uses a result.

    The items are taken in the caller's thread. An error comes after the results before it, as it does from `map`.
    """
    remaining = iter(items)
    started: deque[Future[R]] = deque()
    with ThreadPoolExecutor(1) as pool:
        while True:
            try:
                item = next(remaining)
            except StopIteration:
                break
            except Exception:
                yield from (one.result() for one in started)
                raise
            started.append(pool.submit(function, item))
            if len(started) > 1:
                yield started.popleft().result()
        yield from (one.result() for one in started)
