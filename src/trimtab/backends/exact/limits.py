"""How much work a device takes at once."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

_CACHE_SHARE = 0.6
"""The share of a CUDA card's memory, after the weights, that the key-value cache may take. The rest is for a pass's own
tensors and for a local judge."""

_OUT_OF_MEMORY = ("MPS backend out of memory", "DefaultCPUAllocator: can't allocate memory")
"""Only CUDA's allocator has an error class of its own. The others raise a RuntimeError with these words."""


@dataclass(frozen=True)
class Limits:
    """The sizes of batches.

    In bfloat16 a result depends slightly on what shares its batch. So that runs repeat, these sizes follow from the
    device's total memory and the model's weights, and never from the memory that happens to be free.
    """

    row_tokens: int
    """The tokens in one prefix tree beyond its first sequence, or in one batch of padded rows."""
    batch_tokens: int
    """The tokens in one pass, counted once for each edit."""
    logit_rows: int
    """The positions that are unembedded at once."""
    cache_bytes: int
    """The memory for the key-value cache."""
    steps_between_checks: int = 1
    """How many tokens are written before the host looks for finished rows, for which it must wait for the device."""

    @classmethod
    def of(cls, device: torch.device, weight_bytes: int) -> "Limits":
        """The limits for a device that holds this many bytes of weights."""
        if device.type == "cpu":  # Sized to stay in the processor's caches.
            return cls(row_tokens=1024, batch_tokens=1536, logit_rows=128, cache_bytes=7 * 2**27)
        if device.type == "mps":  # Its memory is also the whole machine's, so the cache takes little of it.
            cache_bytes = torch.mps.recommended_max_memory() // 8
            return cls(1024, batch_tokens=4096, logit_rows=1024, cache_bytes=cache_bytes, steps_between_checks=8)
        left = max(0, torch.cuda.get_device_properties(device).total_memory - weight_bytes)
        cache_bytes = int(_CACHE_SHARE * left)
        return cls(1024, batch_tokens=16384, logit_rows=1024, cache_bytes=cache_bytes, steps_between_checks=8)

    def halved(self) -> "Limits":
        """The limits to try after the device has run out of memory."""
        halves = {name: max(1, limit // 2) for name, limit in vars(self).items()}
        return Limits(**halves | {"steps_between_checks": self.steps_between_checks})


def weight_bytes_on(device: torch.device, model: Any) -> int:
    """The memory that a model takes on one device. Tied weights count once, and offloaded ones not at all."""
    return sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers()) if tensor.device == device)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Whether an error says that a device, of any type, has run out of memory."""
    return isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY)
