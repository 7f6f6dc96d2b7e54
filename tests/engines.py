"""The exact engine on a tiny model, with batch sizes that exercise both its shared and its divided paths."""

import copy

import tiny
import torch

from trimtab.backends.exact import attention
from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.limits import Limits
from trimtab.model.tokens import Encoder

BATCH_SIZES = {"large": Limits(256, 4096, 128, 2**28), "small": Limits(6, 40, 3, 30_000)}


def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def on_device(model):
    """A copy of a model on the device that the tests run on. The model stays on the CPU, to serve as the oracle."""
    return model if device().type == "cpu" else copy.deepcopy(model).to(device())


def engine_of(model, **options):
    return Engine(on_device(model), Encoder(tiny.tokenizer()), **options)


def exact_engine(model, size, monkeypatch):
    if size == "large":  # Only then is a tree long enough for attention to take its queries in several chunks.
        monkeypatch.setattr(attention, "_QUERIES", 4)
    engine = engine_of(model)
    engine.limits = BATCH_SIZES[size]
    return engine
