"""The exact engine on a tiny model, with batch sizes that exercise both its shared and its divided paths."""

import tiny

from trimtab.backends.exact import attention
from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.limits import Limits
from trimtab.model.tokens import Encoder

BATCH_SIZES = {"large": Limits(256, 4096, 128, 2**28), "small": Limits(6, 40, 3, 30_000)}


def exact_engine(model, size, monkeypatch):
    if size == "large":  # Only then is a tree long enough for attention to take its queries in several chunks.
        monkeypatch.setattr(attention, "_QUERIES", 4)
    engine = Engine(model, Encoder(tiny.tokenizer()))
    engine.limits = BATCH_SIZES[size]
    return engine
