"""The one thread that runs models, and the way in which the server's event loop talks to it."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import torch

from trimtab.backends.exact.decoding.streaming import Written
from trimtab.backends.exact.limits import is_out_of_memory
from trimtab.serve.batching import Generation, Scheduler
from trimtab.serve.errors import ApiError

T = TypeVar("T")


def _failure(error: Exception) -> ApiError:
    """What a client is told of an error in the model's thread. The operator gets the whole error."""
    logging.getLogger(__name__).error("The model failed.", exc_info=error)
    if isinstance(error, RuntimeError) and is_out_of_memory(error):
        return ApiError(503, "out_of_memory", "The server ran out of memory. Try again, or send less.")
    return ApiError(500, "model_failed", "The model failed. The server's log has the cause.")


class ModelWorker:
    """Its thread takes jobs in turn. Each step of decoding is one job, which queues the next."""

    def __init__(self, most_rows: int, context: int) -> None:
        self.scheduler = Scheduler(most_rows, context)
        self._thread = ThreadPoolExecutor(1, "model", initializer=partial(torch.set_grad_enabled, False))
        self._is_stepping = False
        self._is_closed = False
        self._listeners: dict[Generation, asyncio.Queue[Written | ApiError]] = {}
        """Only the event loop uses these."""

    async def run(self, job: Callable[[], T]) -> T:
        """Run a job between two steps of decoding."""
        try:
            return await asyncio.wrap_future(self._thread.submit(job))
        except Exception as error:
            raise _failure(error) from None

    async def written(self, generation: Generation) -> AsyncGenerator[Written]:
        """A reply's tokens as they are written. If the caller stops listening, the reply's row is freed."""
        queue = self._listeners[generation] = asyncio.Queue()
        self._thread.submit(self._enqueue, generation, asyncio.get_running_loop())
        try:
            while not isinstance(news := await queue.get(), ApiError):
                yield news
                if news.finished:
                    return
            raise news
        finally:
            generation.cancelled = True
            del self._listeners[generation]

    def _deliver(self, news: dict[Generation, Written] | dict[Generation, ApiError]) -> None:
        for generation, one in news.items():
            if queue := self._listeners.get(generation):
                queue.put_nowait(one)

    def _enqueue(self, generation: Generation, loop: asyncio.AbstractEventLoop) -> None:
        self.scheduler.waiting.append(generation)
        if not self._is_stepping:
            self._is_stepping = True
            self._thread.submit(self._step, loop)

    def _step(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            for written in self.scheduler.step():
                loop.call_soon_threadsafe(self._deliver, written)
        except Exception as error:
            loop.call_soon_threadsafe(self._deliver, dict.fromkeys(self.scheduler.abandon(), _failure(error)))
        self._is_stepping = bool(self.scheduler.running or self.scheduler.waiting) and not self._is_closed
        if self._is_stepping:
            self._thread.submit(self._step, loop)

    async def close(self) -> None:
        self._is_closed = True
        await asyncio.to_thread(self._thread.shutdown, cancel_futures=True)
