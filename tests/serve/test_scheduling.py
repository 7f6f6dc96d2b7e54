"""The batch of a server, without HTTP: rows that come, go and wait, and what is read in their passes."""

from dataclasses import replace

import graphs
import numpy as np
import plain
import pytest
import tiny
import torch
from edits import PROMPTS, ablate, add, unit
from engines import engine_of, on_device

from trimtab.backends.exact import watching
from trimtab.backends.exact.decoding import graphs as capturing
from trimtab.backends.exact.decoding.rows import TokenReader
from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.generation import generate
from trimtab.backends.exact.growing_text import GrowingText
from trimtab.backends.exact.limits import Limits
from trimtab.backends.exact.watching import Watched, projections
from trimtab.core.edit import ORIGINAL, Gate
from trimtab.methods.monitors import AlarmRule
from trimtab.model.locating import locate
from trimtab.model.spec import ModelSpec, Sampling
from trimtab.model.tokens import Tokens
from trimtab.serve import batching
from trimtab.serve.batching import Generation, Scheduler
from trimtab.serve.deployment import Deployment, ServedMonitor


def first_two(states):
    return states[..., :2]


def deployed(engine, edit, layer=2):
    monitor = ServedMonitor("m", AlarmRule(layer, "max", 1, "all", False), TokenReader(layer, first_two))
    return Deployment("d", "1", engine, edit, monitor)


def unending(family="llama"):
    model = tiny.model(family)
    model.generation_config.eos_token_id = None
    return model


def written_by(scheduler, arrivals):
    """Each generation's readings. One generation arrives before each step."""
    arrivals, readings, finished = list(arrivals), {one: [] for one in arrivals}, set()
    with torch.no_grad():
        while arrivals or scheduler.waiting or scheduler.running:
            scheduler.waiting.extend([arrivals.pop(0)] if arrivals else [])
            for news in scheduler.step():
                assert finished.isdisjoint(news)
                for one, written in news.items():
                    readings[one].append(written.readings)
                finished |= {one for one, written in news.items() if written.finished}
    assert finished == readings.keys()
    return {one: np.concatenate(parts) for one, parts in readings.items()}


def assert_as_alone(model, generations, readings):
    for one in generations:
        edit, layer = one.deployment.edit, one.deployment.monitor.rule.layer
        assert tuple(one.tokens) == generate(one.deployment.engine, [one.prompt], [edit], one.most_tokens)[0][0].tokens
        streams = plain.run(model, (*one.prompt.ids, *one.tokens[:-1]), len(one.prompt), edit)[1]
        np.testing.assert_allclose(readings[one], first_two(streams[layer]), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "edit", "layer"),
    [
        ("llama", add(1, 5, "reply"), 2),
        ("llama", add(2, 5), 2),
        ("llama", add(3, 5), 1),
        ("llama", ablate(1), tiny.DEPTH),
        ("gemma3_text", add(1, 5), 3),
        ("qwen3_5_text", add(1, 5), 2),
    ],
)
def test_rows_that_outgrow_the_memory_wait_and_still_get_the_tokens_and_readings_that_they_would_alone(
    family, edit, layer, monkeypatch
):
    monkeypatch.setattr(batching, "_FEWEST_KEYS", 16)
    monkeypatch.setattr(batching, "rows_that_fit", lambda _, tokens: 64 // (tokens - 1))
    model = unending(family)
    deployment = deployed(engine_of(model), edit, layer)
    generations = [Generation(deployment, prompt, 14 + index) for index, prompt in enumerate(PROMPTS[:4])]
    joins, join = [], batching.Batch.join
    monkeypatch.setattr(batching.Batch, "join", lambda batch, joining: joins.extend(joining) or join(batch, joining))
    assert_as_alone(model, generations, written_by(Scheduler(4, 64), generations))
    assert len(joins) > len(generations)


def test_a_captured_step_reads_the_monitor_and_samples_for_some_rows_only(monkeypatch, device):
    captured = []
    capture = capturing.cuda_capture(device) or graphs.capture
    monkeypatch.setattr(capturing, "cuda_capture", lambda _: lambda step: captured.append(step) or capture(step))
    model = unending()
    engine = engine_of(model)
    engine.layout.decoder.set_attn_implementation("sdpa")
    engine.own_attention, engine.limits = False, Limits(256, 64, 128, 2**28, steps_between_checks=4)
    deployment = deployed(engine, add(1, 5))
    greedy = [Generation(deployment, prompt, 6 + 3 * index) for index, prompt in enumerate(PROMPTS[1:4])]
    samplings = [Sampling(seed=1), Sampling(temperature=0.7, top_p=0.8, top_k=5, frequency_penalty=1, seed=2)]
    drawn = [Generation(deployment, PROMPTS[2], 7, sampling) for sampling in samplings]
    readings = written_by(Scheduler(8, 64), [greedy[0], *drawn, *greedy[1:]])
    assert captured
    assert engine.failed_capture is None
    assert_as_alone(model, greedy, readings)
    for one in drawn:
        alone = engine_of(model, sampling=one.sampling)
        assert tuple(one.tokens) == generate(alone, [one.prompt], [deployment.edit], 7)[0][0].tokens


def test_replies_that_cross_a_rotary_limit_or_have_a_gate_or_another_deployment_are_as_generate_writes_them():
    config = tiny.CONFIGS["llama"]()
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "original_max_position_embeddings": 12}
    config.rope_parameters = {"rope_type": "longrope", "rope_theta": 10000.0, "factor": 4.0, **factors}
    model = tiny.model(config=config)
    engine = engine_of(model)
    values = [plain.run(model, prompt.ids, 1, ORIGINAL)[1][3, -1].numpy() @ unit(5) for prompt in PROMPTS[:4]]
    gated = replace(add(1, 6), gate=Gate(3, unit(5), -float(np.mean(values))))
    deployments = [deployed(engine, gated), deployed(engine, add(2, 4))]
    generations = [Generation(deployment, prompt, 12) for deployment in deployments for prompt in PROMPTS[:4]]
    written_by(Scheduler(3, 64), generations)
    expected = generate(engine, PROMPTS[:4], [one.edit for one in deployments], 12)
    assert [tuple(one.tokens) for one in generations] == [reply.tokens for arm in expected for reply in arm]


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2", "qwen3_5_text"])
def test_a_growing_text_is_read_as_a_scan_reads_it_and_only_its_new_tokens_are_run(family, monkeypatch):
    monkeypatch.setattr(watching, "_LONGEST_PASS", 24)
    engine, edit = engine_of(tiny.model(family)), add(1, 5, "reply")
    ids = tuple(np.random.default_rng(0).integers(6, 60, 60).tolist())
    growing = GrowingText(engine, TokenReader(2, first_two), edit)
    run = []
    for text in (ids[:10], ids[:13], (*ids[:12], 7, 8), ids[:12], ids[:30], ids[:31], (*ids[:20], *ids[5:])):
        shown = Watched(text, range(3, len(text)), prompt_length=8)
        before = engine.progress.forward_tokens
        ours = growing.values(shown)
        run.append(engine.progress.forward_tokens - before)
        np.testing.assert_allclose(ours, projections(engine, [shown], [2], [first_two], edit)[0][0], atol=2e-3)
    if family != "qwen3_5_text":  # A recurrent state cannot be cut back.
        assert run[:6] == [10, 3, 2, 0, 19, 1]


def test_reading_under_an_edit_follows_its_scope_and_its_gate():
    model = tiny.model()
    sequences = [Tokens((*prompt.ids, 9, 10, 11), len(prompt)) for prompt in PROMPTS[1:4]]
    values = [plain.run(model, prompt.ids, 1, ORIGINAL)[1][3, -1].numpy() @ unit(5) for prompt in PROMPTS[1:4]]
    edit = add(1, 6, "reply")
    gated = replace(edit, gate=Gate(3, unit(5), -float(np.mean(values))))
    texts = [Watched(one.ids, range(1, len(one)), prompt_length=one.prompt_length) for one in sequences]
    found = projections(engine_of(model), texts, [2], [first_two], gated)
    for one, value, (ours,) in zip(sequences, values, found, strict=True):
        acting = edit if value > np.mean(values) else ORIGINAL
        np.testing.assert_allclose(
            ours, first_two(plain.run(model, one.ids, one.prompt_length, acting)[1][2, 1:]), atol=2e-3
        )


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "qwen3_5_text"])
def test_the_first_blocks_alone_give_the_same_readings(family, tmp_path):
    model = tiny.model(family)
    tiny.save(tmp_path, model)
    part = Engine.load_up_to(locate(ModelSpec(id=str(tmp_path), dtype="float32")), 2)
    text = Watched(PROMPTS[3].ids, range(1, len(PROMPTS[3])))
    assert len(part.layout.blocks) == 3 < tiny.DEPTH
    whole = Engine(on_device(model), part.encoder)
    np.testing.assert_allclose(*(projections(one, [text], [2], [first_two])[0] for one in (part, whole)), atol=1e-4)
