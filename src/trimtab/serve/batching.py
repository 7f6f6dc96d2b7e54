"""Decide which requests are in the decoder's batch, and how much memory it holds for them.

Requests join in the order in which they came. A row is given memory as it grows, and not for the longest reply that it
might write. If the rows outgrow the memory, the newest go back to the queue, and later go on from where they were.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from trimtab.backends.exact.decoding.decoder import Capacity
from trimtab.backends.exact.decoding.planning import rows_that_fit
from trimtab.backends.exact.decoding.rows import Request, TokenReader
from trimtab.backends.exact.decoding.step import stop_tokens_of
from trimtab.backends.exact.decoding.streaming import StreamingDecoder, Written
from trimtab.backends.exact.gates import closed
from trimtab.core.edit import ORIGINAL
from trimtab.model.spec import Sampling
from trimtab.model.tokens import Tokens
from trimtab.serve.deployment import Deployment

_FEWEST_KEYS = 128
_EDITED, _UNEDITED = 0, 1
"""The indices of the decoder's two edits. A prompt on which an edit's gate is closed gets the second."""


@dataclass(eq=False)
class Generation:
    """One reply that is wanted."""

    deployment: Deployment
    prompt: Tokens
    most_tokens: int
    sampling: Sampling | None = None
    cancelled: bool = False
    """Any thread may set this. The reply then leaves the batch or the queue at the next step."""
    tokens: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def group(self) -> tuple[Deployment, int]:
        """Only replies of one deployment, and with the same rotary frequencies, can share a batch."""
        return self.deployment, self.deployment.engine.positions.frequencies(self.length)


class Batch:
    """The replies of one group that are being written."""

    def __init__(self, first: Generation, most_rows: int, context: int) -> None:
        self.group = first.group
        self.members: list[Generation] = []
        """In the order in which they joined."""
        deployment = first.deployment
        self._engine = deployment.engine
        self._edit = deployment.edit
        self._most_rows = most_rows
        self._context = context
        self._stop_tokens = stop_tokens_of(self._engine)
        reader: TokenReader | None = deployment.monitor.reader if deployment.monitor else None
        # One token more than the context may be written, since it is only there to have the one before it read.
        capacity = Capacity(most_rows, context + 1, context)
        self._decoder: StreamingDecoder[Generation] = StreamingDecoder(
            self._engine, [self._edit, ORIGINAL], capacity, reader
        )
        self._least_keys = _FEWEST_KEYS
        if self._engine.device.type == "cuda":  # There, spare memory costs no time, and a resize drops the graphs.
            while self._least_keys < context and self._rows_with(2 * self._least_keys) == most_rows:
                self._least_keys *= 2
        self._keys = self._least_keys

    def _rows_with(self, keys: int) -> int:
        return min(self._most_rows, rows_that_fit(self._engine, keys + 1))

    def _keys_for(self, generations: list[Generation]) -> int:
        """The keys to set aside in each row, so that all of these can take their next steps. It is a power of two."""
        longest = max(one.length for one in generations) + self._engine.limits.steps_between_checks
        return max(self._least_keys, 1 << (min(longest, self._context) - 1).bit_length())

    def holds(self, generations: list[Generation]) -> bool:
        return len(generations) <= self._rows_with(self._keys_for(generations))

    def remove(self, leaving: list[Generation]) -> None:
        self._decoder.leave(leaving)
        self.members = [one for one in self.members if one not in leaving]

    def _reserve(self, generations: list[Generation]) -> None:
        """Memory shrinks only when far less is needed, or when more rows are, so that it seldom changes."""
        keys = self._keys_for(generations)
        if keys > self._keys or 4 * keys <= self._keys or len(generations) > self._rows_with(self._keys):
            self._keys = keys
        self._decoder.reserve(self._rows_with(self._keys), self._keys + 1)

    def _request(self, generation: Generation, gate_is_closed: bool) -> Request:
        """A request for as much of the reply as can be written before the rotary frequencies change."""
        prompt = generation.prompt
        last = len(prompt) + generation.most_tokens - 1
        last_read = self._engine.positions.last_with_same_frequencies(generation.length, last)
        edit = _UNEDITED if gate_is_closed else _EDITED
        sequence = prompt.answered(tuple(generation.tokens))
        return Request(sequence, edit, last_read + 1 - len(prompt), generation.sampling)

    def join(self, joining: list[Generation]) -> dict[Generation, Written]:
        """Read some prompts, and write the next token of each."""
        self._reserve(self.members + joining)
        (gates,) = closed(self._engine, [one.prompt for one in joining], [self._edit])
        requests = {one: self._request(one, is_closed) for one, is_closed in zip(joining, gates, strict=True)}
        self.members += joining
        written = self._decoder.start(requests)
        for one in joining:
            if one.tokens:  # It has been in a batch before, where all but its last token were read.
                written[one] = written[one]._replace(readings=written[one].readings[-1:])
        return self._noted(written)

    def write(self) -> dict[Generation, Written]:
        """Write a few more tokens of every member."""
        self._reserve(self.members)
        return self._noted(self._decoder.write())

    def _noted(self, written: dict[Generation, Written]) -> dict[Generation, Written]:
        """A row that finished only at a rotary limit has left the batch, but its reply has not finished."""
        self.members = [one for one in self.members if not (one in written and written[one].finished)]
        noted = {}
        for one, news in written.items():
            one.tokens += news.tokens
            has_ended = one.tokens[-1] in self._stop_tokens or len(one.tokens) == one.most_tokens
            noted[one] = news._replace(finished=has_ended)
        return noted


class Scheduler:
    """The queue and the batch. Only one thread may use it."""

    def __init__(self, most_rows: int, context: int) -> None:
        self._most_rows = most_rows
        self._context = context
        self.waiting: deque[Generation] = deque()
        self._batch: Batch | None = None
        self._joining: list[Generation] = []

    @property
    def running(self) -> list[Generation]:
        return self._batch.members if self._batch else []

    def abandon(self) -> set[Generation]:
        """After a failure, drop the batch and give the replies that were in it. Those that wait are kept."""
        failed = {*self.running, *self._joining}
        self._batch, self._joining = None, []
        return failed

    def _make_room(self, batch: Batch) -> None:
        batch.remove([one for one in batch.members if one.cancelled])
        while batch.members and not batch.holds(batch.members):
            newest = batch.members[-1]
            batch.remove([newest])
            self.waiting.appendleft(newest)

    def _admit(self) -> None:
        """Take the first requests that fit. A long prompt is read alone, since the running rows wait meanwhile."""
        first = self.waiting[0]
        if not self.running:
            self._joining.append(self.waiting.popleft())
            if self._batch is None or self._batch.group != first.group:
                self._batch = None  # Its memory is freed before the next batch takes any.
                self._batch = Batch(first, self._most_rows, self._context)
        assert self._batch
        most_tokens = first.deployment.engine.limits.batch_tokens
        while self.waiting and self.waiting[0].group == self._batch.group:
            together = [*self._joining, self.waiting[0]]
            is_too_long = len(together) > 1 and sum(one.length for one in together) > most_tokens
            if is_too_long or not self._batch.holds(self.running + together):
                break
            self._joining.append(self.waiting.popleft())

    def _told(self, written: dict[Generation, Written]) -> dict[Generation, Written]:
        """A reply that has left the batch unfinished goes on as soon as it can."""
        self.waiting.extendleft(one for one, news in written.items() if not news.finished and one not in self.running)
        return written

    def step(self) -> Iterator[dict[Generation, Written]]:
        """Let requests join and leave, and write a few tokens. Give what was written as soon as it is there."""
        self.waiting = deque(one for one in self.waiting if not one.cancelled)
        if self._batch:
            self._make_room(self._batch)
        if self.waiting:
            self._admit()
        if self._batch and self._joining:
            written = self._batch.join(self._joining)
            self._joining = []
            yield self._told(written)
            self._make_room(self._batch)
        if self._batch and self.running:
            yield self._told(self._batch.write())
