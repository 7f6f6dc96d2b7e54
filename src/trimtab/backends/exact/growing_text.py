"""Read a text again and again as it grows, and run the model only on the tokens that are new."""

from typing import Any, ClassVar
from weakref import WeakSet

import numpy as np
import torch
from jaxtyping import Float
from transformers import DynamicCache

from trimtab.backends.exact.decoding.planning import rows_that_fit
from trimtab.backends.exact.decoding.rows import TokenReader
from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.traced_model import Inputs
from trimtab.backends.exact.watching import Watched, gate_is_closed, longest_pass, projections
from trimtab.core.edit import ORIGINAL, Edit
from trimtab.model.interventions import Interventions
from trimtab.model.tokens import Tokens


class GrowingText:
    """Gives what `projections` gives. It keeps the keys and values of the text's last window between readings."""

    _with_a_cache: ClassVar[WeakSet["GrowingText"]] = WeakSet()

    def __init__(self, engine: Engine, reader: TokenReader, edit: Edit = ORIGINAL) -> None:
        self._engine = engine
        self._reader = reader
        self._edit = edit
        self._interventions: Interventions | None = None
        self._ids: tuple[int, ...] = ()
        self._values = np.empty((0, 0), np.float32)
        """For each of `_ids`."""
        self._cache: Any = None
        self._window_start = 0
        """The index in the text of the cache's second token. Its first is always the text's first."""

    def _can_go_on(self, text: Watched) -> bool:
        """Whether a token's activations stay as they are when more tokens follow, and a cache can be cut back."""
        family, positions = self._engine.family, self._engine.positions
        is_causal = not family.masked_head and family.attention != "recurrent"
        return is_causal and not positions.frequencies(len(text.ids)) and positions.fits_a_row(len(text.ids))

    def _run(self, text: Watched, start: int, end: int) -> Float[np.ndarray, "tokens values"]:
        """The values from `start` up to `end`, which lie in the present window."""
        kept = start - self._window_start + 1
        if self._cache is None:
            self._cache, kept = DynamicCache(), 0
        elif surplus := self._cache.get_seq_length() - kept:
            self._cache.crop(-surplus)
        device = self._engine.device
        indices = torch.tensor([0, *range(self._window_start, end)][kept:])
        inputs = Inputs(
            positions=torch.arange(kept, kept + len(indices), device=device)[None],
            in_reply=(indices >= text.prompt_length - 1).to(device)[None],
            edit_of_row=torch.zeros(1, dtype=torch.long, device=device),
            ids=torch.tensor(text.ids[:end])[indices].to(device)[None],
            mask=None,
        )
        layer = self._reader.layer
        stream = self._engine.forward(inputs, [layer], self._interventions, cache=self._cache)[layer]
        return self._reader.heads(stream[0, start - end :].float()).cpu().numpy()

    def _keep_the_cache_if_it_fits(self) -> None:
        """All texts' caches together get the memory that a decoder's would. A text without one is read again."""
        others = [one for one in self._with_a_cache if one is not self and one._cache is not None]
        tokens = sum(len(one._ids) - one._window_start + 1 for one in (self, *others))
        if self._reader.layer and rows_that_fit(self._engine, tokens + 1) > 1:
            self._with_a_cache.add(self)
        else:
            self._cache = None

    @torch.no_grad()
    def values(self, text: Watched) -> Float[np.ndarray, "tokens values"]:
        """The reader's values at the tokens that are read. The text's prompt must be the same at every call."""
        if not (text.read and self._can_go_on(text)):
            return projections(self._engine, [text], [self._reader.layer], [self._reader.heads], self._edit)[0][0]
        if self._interventions is None:
            acting = ORIGINAL if gate_is_closed(self._engine, [text], self._edit)[0] else self._edit
            self._interventions = Interventions.from_edits([acting], self._engine.layout)

        ids = text.ids[: text.read[-1] + 1]
        start = max(1, Tokens(ids, 1).shared_length(Tokens(self._ids, 1)))
        if start == len(ids):
            return self._values[np.subtract(text.read, 1)]
        parts = [self._values[: start - 1]] if start > 1 else []
        window = longest_pass(self._engine) - 1
        while start < len(ids):
            window_start = start - (start - 1) % window
            if window_start != self._window_start:
                self._window_start, self._cache = window_start, None
            end = min(len(ids), window_start + window)
            parts.append(self._run(text, start, end))
            start = end
        self._ids, self._values = ids, np.concatenate(parts)
        self._keep_the_cache_if_it_fits()
        return self._values[np.subtract(text.read, 1)]
