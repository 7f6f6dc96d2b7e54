"""With a GPU's kernel and sizes, a pass holds many rows, gives the plain results, and hands them over in one copy."""

import random

import numpy as np
import plain
import pytest
import tiny
import torch
from edits import EDITS, close
from engines import engine_of
from torch.overrides import TorchFunctionMode

from trimtab.backends.exact.capture import capture, spans
from trimtab.backends.exact.limits import Limits
from trimtab.backends.exact.scoring import divergence, logprobs
from trimtab.backends.exact.watching import Watched, projections, readings
from trimtab.core.edit import ORIGINAL
from trimtab.methods.monitors import MonitorHeads
from trimtab.model.spec import Reading
from trimtab.model.tokens import Tokens

LIMITS = Limits(row_tokens=32, batch_tokens=512, logit_rows=16, cache_bytes=2**20)
"""A GPU's, in proportion to these short sequences."""


def drawn(prompts, replies_each):
    draw = random.Random(0)

    def words(least, most):
        return tuple(draw.choices(range(6, 60), k=draw.randint(least, most)))

    sequences = []
    for _ in range(prompts):
        prompt = (1, *words(8, 12))
        sequences += [Tokens(prompt + words(1, 4), len(prompt)) for _ in range(replies_each)]
    return sequences


SEQUENCES = {"little shared": drawn(24, 1), "prompts shared": drawn(8, 3)}


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@pytest.fixture(scope="module")
def engine(model):
    engine = engine_of(model)
    engine.layout.decoder.set_attn_implementation("sdpa")
    engine.own_attention = False
    engine.limits = LIMITS
    return engine


@pytest.fixture(scope="module", params=SEQUENCES)
def sequences(request):
    return SEQUENCES[request.param]


@pytest.fixture(scope="module")
def plain_streams(model, sequences):
    return [plain.run(model, one.ids, one.prompt_length, ORIGINAL)[1] for one in sequences]


class Copies(TorchFunctionMode):
    """Counts the calls that would copy a tensor from a GPU to the host."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.Tensor.cpu
        return function(*args, **kwargs or {})


def test_rows_that_share_little_run_with_no_mask_and_little_padding(engine):
    sequences = drawn(400, 1)
    batches = engine.fill_passes(sequences)
    sizes = [batch.ids.numel() for batch in batches]
    assert all(engine.inputs(batch).mask is None for batch in batches)
    assert max(sizes) <= LIMITS.batch_tokens
    assert np.median(sizes) > 0.9 * LIMITS.batch_tokens
    assert sum(sizes) < 1.07 * sum(map(len, sequences))


def test_shared_prompts_run_once_in_trees_that_are_stacked(engine):
    sequences = drawn(100, 3)
    batches = engine.fill_passes(sequences)
    sizes = [batch.ids.numel() for batch in batches]
    assert all(batch.tree for batch in batches)
    assert 0.9 * LIMITS.batch_tokens < max(sizes) <= LIMITS.batch_tokens
    assert sum(sizes) < 0.6 * sum(map(len, sequences))
    assert all(len(batch.ids) == 1 for batch in engine.lay_out(sequences))


def test_a_capture_equals_the_plain_one_with_one_copy_for_each_pass(engine, sequences, plain_streams):
    with Copies() as copies:
        captured = capture(engine, sequences, [spans(one, Reading(pool="reply")) for one in sequences])
    assert copies.count == len(engine.fill_passes(sequences)) <= 3
    for index, (sequence, streams) in enumerate(zip(sequences, plain_streams, strict=True)):
        close(captured.pooled[:, index, 0], streams[:, sequence.prompt_length :].mean(1))
        close(captured.norms[:, index], streams[:, 1:].norm(dim=-1).median(1).values)


def test_a_scan_equals_the_plain_one_with_one_copy_for_each_pass(engine, sequences, plain_streams):
    texts = [Watched(one.ids, range(2, len(one))) for one in sequences]
    heads = np.random.default_rng(0).standard_normal((2, tiny.WIDTH + 1, 3), np.float32) / tiny.WIDTH
    modules = [MonitorHeads(own).module(engine.device) for own in heads]
    with Copies() as copies:
        *projected, unread = projections(engine, [*texts, Watched((1, 7), [])], [1, 3], modules)
    assert copies.count <= 3
    assert unread.shape == (2, 0, 3)
    pooled = readings(engine, texts, [1, 3], pool=lambda states: states.amax(1, keepdim=True))
    for by_token, greatest, streams in zip(projected, pooled, plain_streams, strict=True):
        read = streams[[1, 3], 2:].numpy()
        close(by_token, read @ heads[:, :-1] + heads[:, -1:])
        close(greatest[:, 0], read.max(1))


def test_scores_equal_the_plain_ones_with_no_more_copies_for_more_edits(engine, model, sequences):
    edits = [EDITS[0], ORIGINAL, EDITS[4]]
    expected = torch.stack([plain.logprobs(model, sequences, edit) for edit in edits])
    close(logprobs(engine, sequences, edits), expected)
    for score in (logprobs, divergence):
        with Copies() as for_one:
            score(engine, sequences, edits[:1])
        with Copies() as for_three:
            score(engine, sequences, edits)
        assert 0 < for_one.count == for_three.count <= 5
