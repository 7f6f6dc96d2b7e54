"""Progress on standard error: a line for each step, and under a long step, how much time is left."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from trimtab.core.progress import Listener
from trimtab.display.control_characters import inert
from trimtab.pipelines.plain_text import console, duration

Clock = Callable[[], float]

_SECONDS_BEFORE_AN_ESTIMATE = 3
"""A loop's first moments say little about its pace."""
_SHORT_LOOP_SECONDS = 15
"""A long step may consist of many short loops. The end of one of those would be taken for the end of the step."""
_FIRST_LINE_SECONDS, _LONGEST_GAP_SECONDS = 15, 300
"""In a file, a step's first line of progress comes after the shorter time. The gap then doubles, up to the longer."""


@dataclass
class _Loop:
    """Work that a step does in parts, such as batches of prompts."""

    doing: str
    total: int
    began: float
    finished_at_first: int
    """The parts that were finished when it began, as in training that resumes from a checkpoint."""
    finished: int
    advanced: float
    """When the latest part was finished."""

    def seconds_left(self) -> float | None:
        """The time that the remaining parts take at the pace so far, if that pace is known and the loop is long."""
        parts, seconds = self.finished - self.finished_at_first, self.advanced - self.began
        if parts <= 0 or seconds < _SECONDS_BEFORE_AN_ESTIMATE:
            return None
        left = seconds / parts * (self.total - self.finished)
        return left if seconds + left >= _SHORT_LOOP_SECONDS else None


class Steps:
    """Follows a run's steps, and the loops of the current one."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._named: set[str] = set()
        self._loops: list[_Loop] = []
        """The unfinished loops, each inside the one before it."""
        self._began = clock()

    def begin(self, name: str) -> bool:
        """Begin a step, and say whether its name is new."""
        is_new = name not in self._named
        self._named.add(name)
        self._loops = []
        self._began = self._clock()
        return is_new

    def advance(self, doing: str, finished: int, total: int) -> None:
        """Note how far a loop has come. That ends any loops inside it."""
        now = self._clock()
        names = [loop.doing for loop in self._loops]
        depth = names.index(doing) if doing in names else len(names)
        outer, known = self._loops[:depth], self._loops[depth : depth + 1]
        if finished >= total:
            self._loops = outer
        elif known and known[0].total == total and known[0].finished <= finished:
            known[0].finished, known[0].advanced = finished, now
            self._loops = [*outer, *known]
        else:
            self._loops = [*outer, _Loop(doing, total, now, finished, finished, now)]

    @property
    def seconds(self) -> float:
        """How long the current step has taken so far."""
        return self._clock() - self._began

    def status(self) -> str:
        """The time left in the outermost loop that has an estimate. If none has, the time that the step has taken."""
        loops = self._loops  # A terminal's own thread calls this, while the run goes on.
        for loop in loops:
            if (left := loop.seconds_left()) is not None:
                return f"{loop.doing}: {100 * loop.finished // loop.total}% done, about {duration(left)} left"
        return f"{loops[-1].doing if loops else 'Working'}: {duration(self.seconds)} so far"


class ProgressDisplay:
    """A listener that prints each step's name once. Where no line can be redrawn, it prints the status at times."""

    def __init__(self, screen: Console, clock: Clock = time.monotonic) -> None:
        self._screen = screen
        self._steps = Steps(clock)
        self._spinner = Spinner("dots")
        self._gap = self._next_line = float(_FIRST_LINE_SECONDS)

    def __call__(self, doing: str, finished: int, total: int) -> None:
        """A total of 0 begins a step. Any other tells how far a loop of that step has come."""
        if total == 0:
            self._begin(doing)
        else:
            self._advance(doing, finished, total)

    def _begin(self, name: str) -> None:
        self._gap = self._next_line = _FIRST_LINE_SECONDS
        if self._steps.begin(name):
            self._print(name)

    def _advance(self, doing: str, finished: int, total: int) -> None:
        self._steps.advance(doing, finished, total)
        is_due = finished < total and self._steps.seconds >= self._next_line
        if is_due and not self._screen.is_interactive:
            self._print(f"  {self._steps.status()}")
            self._gap = min(2 * self._gap, _LONGEST_GAP_SECONDS)
            self._next_line = self._steps.seconds + self._gap

    def _print(self, line: str) -> None:
        self._screen.print(inert(line), soft_wrap=True)

    def live_line(self) -> RenderableType:
        """The line that a terminal redraws under the latest step."""
        self._spinner.update(text=Text(inert(self._steps.status())))
        return self._spinner


@contextmanager
def progress() -> Iterator[Listener]:
    """Show progress on standard error while the block runs."""
    screen = console(stderr=True)
    display = ProgressDisplay(screen)
    if not screen.is_interactive:
        yield display
        return
    with Live(console=screen, get_renderable=display.live_line, transient=True):
        yield display
