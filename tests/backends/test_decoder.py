"""The decoder: the properties that let a GPU replay its step, and rows that join and leave a running batch."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import graphs
import numpy as np
import plain
import pytest
import tiny
import torch
import transformers
from edits import EDITS, PROMPTS, ablate, add, unit
from engines import engine_of

from trimtab.backends.exact.decoding import graphs as capturing
from trimtab.backends.exact.decoding.decoder import Capacity, Decoder
from trimtab.backends.exact.decoding.planning import plans, rows_that_fit
from trimtab.backends.exact.decoding.rows import Request
from trimtab.backends.exact.decoding.step import DecodeStep
from trimtab.backends.exact.generation import generate
from trimtab.backends.exact.limits import Limits
from trimtab.core.edit import ORIGINAL, Edit, FeatureStep, Gate
from trimtab.model.families import FAMILIES
from trimtab.model.positions import Positions
from trimtab.model.spec import Sampling
from trimtab.model.tokens import Tokens

CAPTURED = [
    name for name in tiny.EVERY_FAMILY if FAMILIES[name].attention != "recurrent" and not FAMILIES[name].experts_axis
]
GB = 10**9


@pytest.fixture
def replays(monkeypatch, device):
    """Counts the steps that are replayed. Without CUDA, `tests/graphs.py` stands in for its graphs."""
    real_capture, count = capturing.cuda_capture, SimpleNamespace(steps=0, graphs=0)

    def capture(function):
        replay = (real_capture(device) or graphs.capture)(function)
        count.graphs += 1

        def counted():
            count.steps += 1
            replay()

        return counted

    monkeypatch.setattr(capturing, "cuda_capture", lambda _: capture)
    return count


def as_on_cuda(model, rows=64, steps_between_checks=3, **options):
    """An engine with the attention kernel that CUDA gets, and a cache that holds `rows` rows of up to 33 tokens."""
    engine = engine_of(model, **options)
    if engine.own_attention:
        engine.layout.decoder.set_attn_implementation("sdpa")
        engine.own_attention = False
    engine.limits = Limits(256, rows, 128, 2**28, steps_between_checks)
    return engine


def tokens_of(arms):
    return [[reply.tokens for reply in arm] for arm in arms]


def until(stop, reply):
    return reply[: reply.index(stop) + 1] if stop in reply else reply


@pytest.mark.parametrize("family", CAPTURED)
def test_a_replayed_step_gives_the_plain_tokens_and_never_waits_for_the_host(family, replays):
    model, edits, prompts = tiny.model(family), [ablate(1), add(1, 5, "reply")], PROMPTS[2:4]
    engine = as_on_cuda(model)
    written = generate(engine, prompts, edits, 4)
    assert engine.progress.decoding == capturing.CAPTURED
    assert (replays.graphs, replays.steps) == (1, 2)
    assert tokens_of(written) == [[plain.greedy(model, prompt, edit, 4) for prompt in prompts] for edit in edits]


def test_the_manual_names_the_families_that_are_captured():
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text()
    for family in tiny.EVERY_FAMILY:
        (line,) = (line for line in manual.splitlines() if line.startswith(f"| `{family}` |"))
        assert line.endswith("| yes |" if family in CAPTURED else "| no |")


@pytest.mark.parametrize(
    "waiting",
    [
        lambda states: states.sum().item(),
        lambda states: bool(states.any()),
        lambda states: states.tolist(),
        lambda states: states[states > 0],
        lambda states: states.nonzero(),
    ],
)
def test_if_a_capture_fails_the_run_goes_on_uncaptured_and_says_so(waiting, replays, caplog):
    model = tiny.model()
    engine = as_on_cuda(model)
    engine.layout.blocks[2].mlp.register_forward_hook(lambda _, __, states: (waiting(states), None)[1])
    written = generate(engine, PROMPTS[2:4], [add(1, 5)], 4)
    assert tokens_of(written) == [[plain.greedy(model, prompt, add(1, 5), 4) for prompt in PROMPTS[2:4]]]
    assert engine.progress.decoding.startswith("uncaptured, because a capture failed")
    generate(engine, PROMPTS[:1], [ORIGINAL], 4)
    assert caplog.text.count("Decoding goes on uncaptured") == 1
    assert replays.steps == 0


@pytest.mark.parametrize(("family", "reason"), [("qwen3_5_text", "recurrent layers"), ("mixtral", "experts")])
def test_a_model_that_cannot_be_captured_runs_the_same_step_uncaptured(family, reason, replays):
    model, edits = tiny.model(family), [add(1, 5), ORIGINAL]
    wholes = [[plain.greedy(model, prompt, edit, 5) for prompt in PROMPTS[1:4]] for edit in edits]
    model.generation_config.eos_token_id = [2, stop := wholes[0][2][1]]
    engine = as_on_cuda(model, rows=3)
    assert tokens_of(generate(engine, PROMPTS[1:4], edits, 5)) == [[until(stop, one) for one in arm] for arm in wholes]
    assert reason in engine.progress.decoding
    assert replays.graphs == 0


def test_replays_cover_every_kind_of_edit_with_gates_a_window_and_rows_that_leave_and_join(replays):
    model, prompts = tiny.model("gemma3_text"), PROMPTS[1:4]
    values = [plain.run(model, prompt.ids, 1, ORIGINAL)[1][3, -1].numpy() @ unit(5) for prompt in prompts]
    gated = replace(add(1, 6), gate=Gate(3, unit(5), -float(np.mean(values))))
    edits = [gated, EDITS[5], EDITS[7], EDITS[8]]
    wholes = [[plain.greedy(model, prompt, edit, 7) for prompt in prompts] for edit in edits]
    model.generation_config.eos_token_id = [2, stop := wholes[0][2][2]]
    written = generate(as_on_cuda(model, rows=6, steps_between_checks=2), prompts, edits, 7)
    assert tokens_of(written) == [[until(stop, reply) for reply in arm] for arm in wholes]
    assert len({len(reply.tokens) for arm in written for reply in arm}) > 1
    assert replays.steps > replays.graphs


def test_replays_sample_and_clamp_a_feature_as_uncaptured_steps_do(request):
    feature = Edit((FeatureStep(**vars(add(1, 4).steps[0]) | {"alpha": 1.0}, threshold=0.1),))
    job = (PROMPTS[1:4], [feature, ORIGINAL], 6)
    sampling = Sampling(top_p=0.9, frequency_penalty=2)
    engine = engine_of(tiny.model(), sampling=sampling)
    engine.failed_capture = "this test wants none"
    uncaptured = generate(engine, *job)
    replays = request.getfixturevalue("replays")
    assert generate(as_on_cuda(tiny.model(), rows=4, sampling=sampling), *job) == uncaptured
    assert replays.steps


def test_the_host_looks_at_the_rows_only_every_eighth_step_and_shapes_recur(monkeypatch):
    model = tiny.model()
    model.generation_config.eos_token_id = None
    model.lm_head.weight[2] = 0  # No reply ends.
    engine, events = as_on_cuda(model, steps_between_checks=8), []
    engine.failed_capture = "this test counts the calls"
    for owner, name in ((DecodeStep, "__call__"), (Decoder, "_release_finished")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda self, *shape, f=original: (events.append(shape), f(self, *shape))[1])
    generate(engine, PROMPTS[:1], [add(1, 1), add(1, 2)], 20)
    assert [len(event) for event in events] == [*[1] * 8, 0, *[1] * 8, 0, *[1] * 3, 0]
    assert {event[0][:2] for event in events if event} == {(2, 16), (2, 32)}


def test_rows_join_a_running_batch_and_each_gets_the_reply_that_it_would_get_alone(replays):
    model, edits = tiny.model("mistral"), [add(1, 5), ablate(1)]
    decoder = Decoder(as_on_cuda(model, steps_between_checks=2), edits, Capacity(rows=3, tokens=24, reply_tokens=9))
    arrivals = [
        {"first": Request(PROMPTS[3], 0, 9)},
        {"short": Request(PROMPTS[0], 1, 2), "the same": Request(PROMPTS[0], 1, 4)},
        {"late": Request(PROMPTS[2], 0, 5)},
    ]
    replies = {}
    for requests in arrivals:
        assert "first" not in replies
        decoder.join(requests)
        replies |= decoder.advance()
    while decoder.rows_in_use:
        replies |= decoder.advance()
    for name, (prompt, edit, tokens, _) in (arrivals[0] | arrivals[1] | arrivals[2]).items():
        assert replies[name] == plain.greedy(model, prompt, edits[edit], tokens)
    with pytest.raises(ValueError, match="do not fit"):
        decoder.join({"long": Request(PROMPTS[3], 0, 13)})


def test_a_row_that_overflowed_leaves_nothing_behind_for_the_next():
    model = tiny.model()
    decoder = Decoder(engine_of(model), [add(1, np.inf), ORIGINAL], Capacity(rows=1, tokens=16, reply_tokens=3))
    for request in (Request(PROMPTS[3], 0, 3), Request(PROMPTS[0], 1, 3)):
        decoder.join({"row": request})
        while decoder.rows_in_use:
            replies = decoder.advance()
    assert replies["row"] == plain.greedy(model, PROMPTS[0], ORIGINAL, 3)


def planned_for_8b(monkeypatch):
    """What planning asks of an engine, for Llama 3 8B in bfloat16 on a card of 80 GB. Also the weights' bytes."""
    config = transformers.LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128_256)
    with torch.device("meta"):
        weight_bytes = 2 * transformers.LlamaForCausalLM(config).num_parameters()
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * GB))
    limits = Limits.of(torch.device("cuda"), weight_bytes)
    sizes = {"depth": 32, "width": 4096, "dtype": torch.bfloat16}
    return SimpleNamespace(config=config, limits=limits, positions=Positions.of(config), **sizes), weight_bytes


def test_an_8b_model_on_80_gb_gets_over_1000_rows_of_128_tokens_and_leaves_room_for_an_8b_judge(monkeypatch):
    engine, weight_bytes = planned_for_8b(monkeypatch)
    rows = rows_that_fit(engine, 128)
    assert weight_bytes > 16 * GB
    assert rows > 1000
    token_bytes = 2 * 32 * 2 * 8 * 128  # Keys and values, at every layer.
    prefill_bytes = engine.limits.batch_tokens * (token_bytes + 2 * 3 * 14336)
    logit_bytes = engine.limits.logit_rows * 128_256 * (2 + 4 + 4)
    assert 2 * weight_bytes + rows * 128 * token_bytes + prefill_bytes + logit_bytes < 80 * GB


def test_one_long_prompt_does_not_shrink_the_batch_of_the_short_ones(monkeypatch):
    engine, _ = planned_for_8b(monkeypatch)
    short = [Request(Tokens((index,) * 32, 32), 0, 96) for index in range(3000)]
    long_plan, short_plan = plans(engine, [*short, Request(Tokens((1,) * 1900, 1900), 0, 96)])
    assert long_plan.capacity.rows < 200
    assert short_plan.capacity == (rows_that_fit(engine, 128), 128, 96)
    assert sum(len(block) for plan in (long_plan, short_plan) for block in plan.blocks) == 3001


def test_no_prompts_get_no_replies_even_under_a_gate():
    gated = replace(add(1, 6), gate=Gate(3, unit(5), 0.0))
    assert generate(engine_of(tiny.model()), [], [gated, ORIGINAL], 3) == [[], []]


def test_progress_is_not_told_from_the_first_few_replies_alone():
    engine, told = engine_of(tiny.model()), []
    engine.progress.listener = lambda doing, finished, total: told.append(finished)
    generate(engine, [Tokens((5, 6 + index), 2) for index in range(20)], [ORIGINAL], 3)
    assert told == [0, *range(5, 21)]
