"""A job's tensors are freed when it ends. The garbage collector does not see a GPU fill up, so it cannot be awaited."""

import gc
import weakref

import pytest
import tiny
import torch
from edits import PROMPTS, SEQUENCES, add
from engines import engine_of

from trimtab.backends.exact.capture import capture
from trimtab.backends.exact.decoding.cache import RowCache
from trimtab.backends.exact.generation import generate
from trimtab.backends.exact.scoring import logprobs
from trimtab.backends.exact.watching import Watched, projections
from trimtab.model.interventions import StackedSteps

HEADS = [lambda states: states[:, :3]]
JOBS = {
    "capture": lambda engine: capture(engine, PROMPTS, [[range(1)]] * len(PROMPTS)),
    "score": lambda engine: logprobs(engine, SEQUENCES, [add(1, 5)]),
    "scan": lambda engine: projections(engine, [Watched(PROMPTS[3].ids, [1, 2])], [tiny.DEPTH], HEADS),
    "generate": lambda engine: generate(engine, PROMPTS, [add(1, 5)], 3),
}


@pytest.fixture(autouse=True)
def no_garbage_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("job", JOBS)
def test_no_activations_outlive_their_job(job):
    engine, outputs = engine_of(tiny.model()), []
    engine.layout.blocks[-1].register_forward_hook(lambda _, __, output: outputs.append(weakref.ref(output)))
    JOBS[job](engine)
    assert outputs
    assert all(output() is None for output in outputs)


@pytest.mark.parametrize("in_a_step", [False, True])
def test_a_cache_is_freed_before_the_next_even_after_running_out_of_memory(monkeypatch, in_a_step):
    engine, caches, held = engine_of(tiny.model()), weakref.WeakSet(), []
    make_cache, apply_steps = RowCache.__init__, StackedSteps.forward

    def counted(cache, *args, **options):
        make_cache(cache, *args, **options)
        caches.add(cache)
        held.append(len(caches))

    def failing_at_first(steps, stream, batch):
        if len(held) == 1 and in_a_step == (stream.shape[1] == 1):
            raise torch.OutOfMemoryError
        return apply_steps(steps, stream, batch)

    monkeypatch.setattr(RowCache, "__init__", counted)
    monkeypatch.setattr(StackedSteps, "forward", failing_at_first)
    JOBS["generate"](engine)
    JOBS["generate"](engine)
    assert held == [1, 1, 1]
