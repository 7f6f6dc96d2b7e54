"""Divide many requests among decoders, and decide in which order they join."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from trimtab.backends.exact.decoding.decoder import Capacity, cache_length
from trimtab.backends.exact.decoding.rows import Request
from trimtab.backends.exact.engine import Engine

REFILL_SHARE = 0.25
"""New rows join when this share of a batch is free, because a pass over a few prompts costs nearly as much."""
_SHORTEST_SHARE = 0.75
"""Once a batch is full, requests under this share of its length wait for a batch with more and shorter rows."""


class Plan(NamedTuple):
    """The work of one decoder."""

    capacity: Capacity
    blocks: list[list[Request]]
    """The requests, in the order in which they join. Those of a block join together."""


def _recurrent_values(config: Any) -> int:
    """The size of one recurrent layer's state, which is float32, counted in values of two bytes."""
    return 2 * config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim


def rows_that_fit(engine: Engine, tokens: int) -> int:
    """How many rows of this many tokens the memory that is set aside for the key-value cache holds."""
    config = engine.config
    head_size = getattr(config, "head_dim", None) or engine.width // config.num_attention_heads
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    recurrent_layers = list(getattr(config, "layer_types", None) or ()).count("linear_attention")
    values = (engine.depth - recurrent_layers) * 2 * heads * head_size * cache_length(tokens)
    if recurrent_layers:
        values += recurrent_layers * _recurrent_values(config)
    rows = engine.limits.cache_bytes // (values * engine.dtype.itemsize)
    return max(1, min(rows, engine.limits.batch_tokens))


def _tokens(request: Request) -> int:
    return request.sequence.prompt_length + request.reply_tokens


def _blocks(requests: Sequence[Request], rows: int) -> list[list[Request]]:
    """Keep together requests that share work: one prompt's edits or, if there are more edits, one edit's prompts."""
    by_sequence, by_edit = defaultdict(list), defaultdict(list)
    for request in requests:
        by_sequence[request.sequence].append(request)
        by_edit[request.edit].append(request)
    groups = by_edit.values() if len(by_edit) > len(by_sequence) else by_sequence.values()
    size = max(1, int(REFILL_SHARE * rows))
    return [group[start : start + size] for group in groups for start in range(0, len(group), size)]


def plans(engine: Engine, requests: Sequence[Request]) -> Iterator[Plan]:
    """Requests of similar length go together, the longest first. The plans depend on nothing that varies by run."""
    by_frequencies = defaultdict(list)
    for request in sorted(requests, key=_tokens, reverse=True):
        by_frequencies[engine.positions.frequencies(len(request.sequence))].append(request)
    for waiting in by_frequencies.values():
        while waiting:
            tokens = _tokens(waiting[0])
            rows = min(rows_that_fit(engine, tokens), len(waiting))
            similar = sum(_tokens(request) >= _SHORTEST_SHARE * tokens for request in waiting)
            count = max(rows, similar)
            members, waiting = waiting[:count], waiting[count:]
            reply_tokens = max(request.reply_tokens for request in members)
            yield Plan(Capacity(rows, tokens, reply_tokens), _blocks(members, rows))
