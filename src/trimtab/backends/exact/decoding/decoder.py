"""A batch that rows join when there is room, and leave when their reply has ended."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from trimtab.backends.exact.attention import without_cudnn
from trimtab.backends.exact.decoding.cache import RowCache
from trimtab.backends.exact.decoding.graphs import LENGTH_MULTIPLE, StepRunner, rounded_up
from trimtab.backends.exact.decoding.prefill import prefill
from trimtab.backends.exact.decoding.rows import Request, Rows, TokenReader
from trimtab.backends.exact.decoding.step import DecodeStep, Shape
from trimtab.backends.exact.engine import Engine
from trimtab.core.edit import Edit

Key = TypeVar("Key", bound=Hashable)


class Capacity(NamedTuple):
    """What a decoder sets memory aside for."""

    rows: int
    tokens: int
    """The most tokens of a prompt and its reply together."""
    reply_tokens: int


def cache_length(tokens: int) -> int:
    """The keys that a row of this many tokens sets memory aside for. Its last token is never read."""
    return rounded_up(tokens - 1, LENGTH_MULTIPLE)


class Decoder(Generic[Key]):
    """Writes replies under a fixed list of edits. The caller gives each request a key, and gets its reply under it.

    The rows in use are always the first ones, so that a step runs on no more rows than it must. All requests in the
    batch must stay on one side of the model's rotary limits.
    """

    def __init__(
        self, engine: Engine, edits: Sequence[Edit], capacity: Capacity, reader: TokenReader | None = None
    ) -> None:
        self._engine = engine
        self._edits = edits
        self._capacity = capacity
        self._reader = reader
        self._memory = Shape(capacity.rows, cache_length(capacity.tokens))
        """The rows and keys that the cache has room for."""
        values = len(reader.heads(torch.zeros(1, engine.width, device=engine.device))[0]) if reader else 0
        readings = (engine.limits.steps_between_checks, values)
        self._rows = Rows.idle(capacity.rows, capacity.reply_tokens, engine.device, readings)
        self._cache = RowCache(self._memory.rows, self._memory.length, for_own_attention=engine.own_attention)
        self._step = DecodeStep(engine, edits, self._rows, self._cache, reader)
        self._runner = StepRunner(engine, self._step, self._memory)
        self._sampling: set[Key] = set()
        """The keys of the rows that draw their tokens at random."""
        self._keys: list[Key] = []
        """The key of each row in use."""

    @property
    def method(self) -> str:
        """Whether steps are captured, and if not, why."""
        return self._runner.method

    @property
    def rows_in_use(self) -> int:
        return len(self._keys)

    @property
    def free_rows(self) -> int:
        return self._memory.rows - self.rows_in_use

    @torch.no_grad()
    def join(self, requests: Mapping[Key, Request]) -> dict[Key, Float[Tensor, "tokens values"]]:
        """Add rows to the batch, and write the first token of each. Give what the reader read in their sequences."""
        joining = list(requests.values())
        if len(joining) > self.free_rows or not all(map(self._fits, joining)):
            raise ValueError(f"These requests do not fit a batch of {self._capacity} with {self.free_rows} free rows.")
        engine = self._engine
        new = slice(self.rows_in_use, self.rows_in_use + len(joining))
        self._cache.clear(new)
        last_states, readings = prefill(engine, joining, self._edits, self._cache, new.start, self._reader)
        self._rows[new].start(joining)
        sampling = {key for key, request in requests.items() if request.sampling}
        self._step.write(self._rows[new], engine.layout.normed(last_states), bool(sampling))
        self._keys += requests
        self._sampling |= sampling
        return {self._keys[row]: values for row, values in readings.items()}

    def _fits(self, request: Request) -> bool:
        tokens = request.sequence.prompt_length + request.reply_tokens
        has_more_to_write = len(request.sequence.reply) < request.reply_tokens
        return (
            has_more_to_write
            and tokens <= self._capacity.tokens
            and request.reply_tokens <= self._capacity.reply_tokens
        )

    def advance(self) -> dict[Key, tuple[int, ...]]:
        """Write a few more tokens in every row. Give the replies that have ended, whose rows are then free."""
        self._run_some_steps()
        return self._release_finished()

    def _run_some_steps(self) -> None:
        rows = self._rows[: self.rows_in_use]
        tokens_left = (rows.limits - rows.lengths) * ~rows.finished
        most_tokens_left, last_position = torch.stack([tokens_left.max(), rows.positions.max()]).tolist()
        steps = min(self._engine.limits.steps_between_checks, most_tokens_left)
        with without_cudnn():
            self._runner.run(Shape(self.rows_in_use, last_position + steps, bool(self._sampling)), steps)
        self._engine.progress.forward_tokens += self.rows_in_use * steps

    def _release_finished(self) -> dict[Key, tuple[int, ...]]:
        """Read the finished rows' replies, and free those rows."""
        finished = self._rows.finished[: self.rows_in_use].nonzero()[:, 0]
        finished_rows = finished.tolist()
        if not finished_rows:
            return {}
        ended = zip(
            finished_rows, self._rows.replies[finished].tolist(), self._rows.lengths[finished].tolist(), strict=True
        )
        replies = {self._keys[row]: tuple(tokens[:length]) for row, tokens, length in ended}
        self._free(finished_rows)
        return replies

    def _free(self, leaving: Sequence[int]) -> None:
        """Free some rows, by moving the last rows in use into their places."""
        self._sampling.difference_update(self._keys[row] for row in leaving)
        remaining = self.rows_in_use - len(leaving)
        gaps = [row for row in leaving if row < remaining]
        moving = sorted(set(range(remaining, self.rows_in_use)).difference(leaving))
        if moving:
            sources, targets = torch.tensor([moving, gaps], device=self._engine.device)
            self._rows.move(sources, targets)
            self._cache.move(sources, targets)
        for source, target in zip(moving, gaps, strict=True):
            self._keys[target] = self._keys[source]
        self._rows[remaining : self.rows_in_use].make_idle()
        del self._keys[remaining:]
