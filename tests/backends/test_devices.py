"""What the engine does on a GPU, with the GPU's answers simulated."""

from types import SimpleNamespace

import pytest
import tiny
import torch
from edits import EDITS, PROMPTS, SEQUENCES, close
from engines import engine_of
from torch.nn.attention import SDPBackend, sdpa_kernel

from trimtab.backends.exact.generation import generate
from trimtab.backends.exact.limits import Limits
from trimtab.backends.exact.scoring import logprobs
from trimtab.core.edit import ORIGINAL
from trimtab.core.errors import BadInput
from trimtab.model.loading import choose_device
from trimtab.model.spec import ModelSpec

GB = 10**9


@pytest.fixture
def engine():
    return engine_of(tiny.model())


def in_every_pass(engine, action):
    engine.model.model.layers[3].self_attn.register_forward_hook(lambda _, __, output: action(output[0]))


def test_a_card_whose_driver_is_too_old_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_device(ModelSpec(id="m")).type == "cpu"
    assert "driver may be too old" in caplog.text
    with pytest.raises(BadInput, match="cannot start CUDA"):
        choose_device(ModelSpec(id="m", device="cuda"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert choose_device(ModelSpec(id="m")).type == "cuda"


@pytest.mark.parametrize(
    "message",
    [
        "MPS backend out of memory (MPS allocated: 17.9 GiB, other allocations: 1 MiB, max allowed: 18.1 GiB).",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8000000000 bytes.",
    ],
)
def test_every_devices_way_of_running_out_of_memory_shrinks_the_batch(engine, message):
    def scarce(activations):
        if activations.shape[:2].numel() > 40:
            raise RuntimeError(message)

    wanted, before = logprobs(engine, SEQUENCES, EDITS[:3]), engine.limits
    in_every_pass(engine, scarce)
    close(logprobs(engine, SEQUENCES, EDITS[:3]), wanted)
    assert engine.limits.batch_tokens < before.batch_tokens


def broken(_):
    raise RuntimeError("MPS does not support this operation")


def test_another_runtime_error_passes_through_and_leaves_the_settings_as_they_were(engine):
    before = engine.limits
    in_every_pass(engine, broken)
    with pytest.raises(RuntimeError, match="does not support"):
        generate(engine, PROMPTS[:1], [ORIGINAL], 2)
    assert engine.limits == before
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(("weights", "cache"), [(16, 41.4), (65, 12), (90, 0)])
def test_the_cache_takes_three_fifths_of_what_the_weights_leave(monkeypatch, weights, cache):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=85 * GB))
    assert Limits.of(torch.device("cuda"), weights * GB).cache_bytes == pytest.approx(cache * GB)


def test_the_limits_count_a_tied_matrix_once_and_nothing_that_is_offloaded():
    from trimtab.backends.exact.limits import weight_bytes_on

    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False, device=at) for at in ("cpu", "cpu", "meta")))
    model[1].weight = model[0].weight
    assert weight_bytes_on(torch.device("cpu"), model) == 8 * 8 * 4


def backends():
    cuda = torch.backends.cuda
    switches = {
        SDPBackend.CUDNN_ATTENTION: cuda.cudnn_sdp_enabled,
        SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled,
        SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled,
        SDPBackend.MATH: cuda.math_sdp_enabled,
    }
    return frozenset(backend for backend, enabled in switches.items() if enabled())


@pytest.mark.parametrize(
    ("hosts", "decoding"),
    [
        ({SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH}, {SDPBackend.MATH}),
        ({SDPBackend.MATH}, {SDPBackend.MATH}),
        ({SDPBackend.CUDNN_ATTENTION}, {SDPBackend.CUDNN_ATTENTION}),
    ],
)
def test_decoding_avoids_cudnn_and_leaves_the_programs_backends_as_they_were(engine, hosts, decoding):
    seen = set()
    in_every_pass(engine, lambda _: seen.add(backends()))
    with sdpa_kernel(list(hosts)):
        generate(engine, PROMPTS[:2], [ORIGINAL], 3)
        assert backends() == hosts
    assert seen == {frozenset(decoding)}
