"""Make a stage's shards side by side, so that the model need not wait while one is tokenized, written or hashed.

Each call of the stage runs in a thread, and hands the model's work to the main thread with `ctx.in_main_thread`. So the
model does one thing at a time, and Ctrl-C stops it at once.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from queue import SimpleQueue
from typing import Any, TypeVar

from trimtab.core.artifact import Artifact
from trimtab.stages.stage import Stage
from trimtab.stages.stage_context import StageContext

A = TypeVar("A", bound=Artifact)
T = TypeVar("T")

_SHARDS_AT_ONCE = 4
"""One is being tokenized, one is in the model, and two are being written."""


class _MainThread:
    """Runs the jobs that other threads hand to it."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._stopped: Future[Any] = Future()

    def run(self, job: Callable[[], T]) -> T:
        """From another thread, wait until the main thread has run a job."""
        answer: Future[T] = Future()
        self._jobs.put(lambda: answer.set_result(job()))
        wait([answer, self._stopped], return_when=FIRST_COMPLETED)
        if not answer.done():
            raise CancelledError
        return answer.result()

    def work_until(self, call: Future[T]) -> T:
        """Run jobs until a call has ended, and give its result. A job's error is raised here."""
        call.add_done_callback(lambda _: self._jobs.put(lambda: None))  # This ends the wait for a further job.
        while not call.done():
            job = self._jobs.get()
            job()
        return call.result()

    def stop(self) -> None:
        """Refuse the jobs that are waiting, and any that come later."""
        self._stopped.set_result(None)


def overlapped(ctx: StageContext, stage: Stage[..., A], calls: Sequence[Sequence[Any]], doing: str) -> list[A]:
    """The artifacts of a stage for each list of arguments, in order. After an error, finished shards are kept."""
    stage.code_hash()  # It is remembered. Python 3.11 cannot safely parse source code in two threads at once.
    main_thread = _MainThread()
    pool = ThreadPoolExecutor(_SHARDS_AT_ONCE)
    try:
        started = [pool.submit(stage, ctx.for_thread(main_thread.run), *arguments) for arguments in calls]
        artifacts = [main_thread.work_until(call) for call in ctx.progress.track(started, doing)]
    finally:
        main_thread.stop()
        pool.shutdown(cancel_futures=True)
    for artifact in artifacts:
        ctx.trace(artifact)
    return artifacts
