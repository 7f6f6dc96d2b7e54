"""The decoder as a server uses it: tokens are given as they are written, and the cache's size follows the rows."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float

from trimtab.backends.exact.decoding.decoder import Decoder, Key, cache_length
from trimtab.backends.exact.decoding.graphs import StepRunner
from trimtab.backends.exact.decoding.rows import Request
from trimtab.backends.exact.decoding.step import Shape


class Written(NamedTuple):
    """What has happened in one row since it was last reported."""

    tokens: list[int]
    readings: Float[np.ndarray, "tokens values"]
    """The reader's values at the tokens that the model has been run on. A token is run one step after it is written."""
    finished: bool


class StreamingDecoder(Decoder[Key]):
    """Its capacity is only a bound. Before rows join, `reserve` must say how much memory to set aside."""

    def reserve(self, rows: int, tokens: int) -> None:
        """Set memory aside for this many rows of this many tokens. It must hold the next steps of those in use."""
        memory = Shape(rows, cache_length(tokens))
        if memory != self._memory:
            self._memory = memory
            self._runner = StepRunner(self._engine, self._step, memory)  # The old graphs point into the old memory.
            self._cache.resize(memory.rows, memory.length)

    def start(self, requests: Mapping[Key, Request]) -> dict[Key, Written]:
        """Add rows. Give each one's first token, with the readings of its whole sequence."""
        first_row = self.rows_in_use
        readings = self.join(requests)
        rows = self._rows[first_row : self.rows_in_use]
        nothing = torch.empty(0, 0)
        news = zip(requests, rows.tokens.tolist(), rows.finished.tolist(), strict=True)
        written = {key: Written([token], readings.get(key, nothing).numpy(), ended) for key, token, ended in news}
        self.leave([key for key, one in written.items() if one.finished])
        return written

    def write(self) -> dict[Key, Written]:
        """Write a few more tokens in every row, and give them. The rows that finish are freed."""
        rows = self._rows[: self.rows_in_use]
        lengths_before = rows.lengths.clone()
        self._run_some_steps()

        recent = rows.readings.shape[1]
        columns = lengths_before[:, None] + torch.arange(recent, device=lengths_before.device)
        tokens = rows.replies.gather(1, columns.clamp(max=rows.replies.shape[1] - 1))
        readings = rows.readings.take_along_dim((columns[..., None] - 1) % recent, dim=1).cpu().numpy()
        counts = rows.lengths - lengths_before
        news = zip(self._keys, tokens.tolist(), readings, counts.tolist(), rows.finished.tolist(), strict=True)
        written = {key: Written(ids[:count], values[:count], ended) for key, ids, values, count, ended in news}
        self.leave([key for key, one in written.items() if one.finished])
        return written

    def leave(self, keys: Collection[Key]) -> None:
        """Free the rows of these keys, whether or not their replies have ended."""
        if keys:
            self._free([row for row, key in enumerate(self._keys) if key in keys])
