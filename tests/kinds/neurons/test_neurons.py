"""Neuron sweeps, on tiny models."""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import plain
import planted
import pytest
import reports
import tiny
import torch
import yaml
from commands import result_of
from edits import SEQUENCES, close
from engines import engine_of
from scipy import stats

import trimtab
from trimtab.backends.exact.scoring import logprobs
from trimtab.core.edit import ORIGINAL
from trimtab.kinds.neurons import sweeper
from trimtab.kinds.neurons.blocks import beyond_chance, summarise_block
from trimtab.kinds.neurons.confirming import against_rivals
from trimtab.kinds.neurons.sweeper import Sweeper, SweptUnit, push
from trimtab.methods.clusters import clusters

BLOCK, NEURON = 1, 7
AXIS = torch.eye(tiny.WIDTH)


def write_sweep(folder, model, **settings):
    planted.write_csv(folder / "prompts.csv", [{"prompt": row["prompt"]} for row in planted.rows(40)])
    neurons = {"blocks": [BLOCK], "tokens": 6, "random": 96, "survey": {"blocks": [0, 3], "neurons": 20}}
    study = {"model": {"id": str(model), "dtype": "float32"}, "prompts": "prompts.csv", "neurons": neurons | settings}
    path = folder / "neurons.yaml"
    path.write_text(yaml.safe_dump(study))
    return path


def parts_of(result):
    return json.loads(Path(result["report"]).with_suffix(".json").read_text())["parts"]


def down_projection(model, block):
    mlp = plain.modules(model)[0][block].mlp
    return mlp.down_proj if hasattr(mlp, "down_proj") else mlp.c_proj


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_adding_c_times_a_write_vector_is_adding_c_to_the_neuron(family):
    engine, model = engine_of(tiny.model(family)), tiny.model(family)
    c = 7.5
    write_vector = engine.layout.neuron_writes(BLOCK)[NEURON].cpu().numpy()
    original, pushed = logprobs(engine, SEQUENCES, [ORIGINAL, push(write_vector, BLOCK, c)])

    def add_to_the_neuron(_, inputs):
        return inputs[0] + c * (torch.arange(inputs[0].shape[-1]) == NEURON)

    with down_projection(model, BLOCK).register_forward_pre_hook(add_to_the_neuron):
        close(pushed, plain.logprobs(model, SEQUENCES, ORIGINAL))
    assert np.abs(pushed - original).max() > 0.1


@pytest.fixture(scope="module")
def planted_neuron(tmp_path_factory):
    """One neuron, and nothing else, writes the coordinate that the sad words need a great deal of."""
    model = planted.model()
    for name, weight in model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            weight[0] = 0
    model.get_input_embeddings().weight[:, 0] = 0
    model.lm_head.weight[tiny.tokenizer().convert_tokens_to_ids(planted.SAD)] *= 0.6
    model.lm_head.weight[tiny.tokenizer().convert_tokens_to_ids(planted.SAD), 0] = 0.55
    down_projection(model, BLOCK).weight[:, NEURON] = 0.001 * AXIS[0]
    return tiny.save(tmp_path_factory.mktemp("planted_neuron"), model)


def test_a_planted_neuron_ranks_first_is_confirmed_and_can_be_searched_for(tmp_path, planted_neuron, browser):
    path = write_sweep(tmp_path, planted_neuron)
    result = result_of("run", path)
    best = parts_of(result)["neuron_sweep"]["catalogue"][0]
    assert (best["neuron"], best["beats"]) == (NEURON, True)
    assert set(best["words"]) <= set(planted.SAD)
    assert [lever["neuron"] for lever in result["neurons"]["levers"]] == [NEURON]
    assert parts_of(result)["neuron_verdict"]["tried"][0]["lead"]["low"] > 0
    assert trimtab.load_direction(path).vector.argmax() == 0
    assert len(Path(result["report"]).with_name("neurons.csv").read_text().splitlines()) == 1 + 48
    assert result_of("audit", path)["passed"]
    page = browser.new_page()
    page.goto(Path(result["report"]).as_uri())
    page.fill("#search", f"{BLOCK}.{NEURON}")
    assert page.locator("#catalogue tbody tr:visible").count() == 1
    assert "were confirmed" in reports.first_page(browser, result["report"])["worked"]


def test_a_sweep_that_is_cut_short_resumes(tmp_path, planted_neuron, home, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sweeper, "clusters", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            planted.built(write_sweep(tmp_path, planted_neuron), home, "neuron_sweep")
    resumed = planted.built(write_sweep(tmp_path, planted_neuron), home, "neuron_sweep").ctx.progress.forward_tokens
    assert 0 < resumed < 0.5 * 12 * (48 + 96 + 80) * 12  # The survey's 80 units alone.


def test_the_workers_parts_leave_the_sweep_nothing_to_generate(tmp_path, planted_neuron, home):
    run = planted.built(write_sweep(tmp_path, planted_neuron, random=19, survey=None), home, "activations")
    sweep = run.graph.assets["neuron_sweep"]
    for worker in range(2):
        run.do_part(sweep, slice(worker, None, 2))
    by_the_workers = run.ctx.progress.forward_tokens
    assert run.build(sweep).result.candidates[0].neuron == NEURON
    assert run.ctx.progress.forward_tokens == by_the_workers


def untrained(folder, seed=0, neurons=200):
    """An untrained model's neurons write in random directions. It needs many words for any to be rare."""
    config, words = tiny.CONFIGS["llama"](), [f"w{i}" for i in range(2000)]
    config.vocab_size, config.intermediate_size = len(tiny.SPECIAL + words), neurons
    torch.manual_seed(seed)
    tiny.save(folder, tiny.auto_class(config).from_config(config))
    tiny.tokenizer(words=words).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("models", "neurons", "most"), [(1, 200, 0), pytest.param(40, 576, 2, marks=pytest.mark.reproduce)]
)
def test_neurons_that_write_in_random_directions_are_not_confirmed(tmp_path, home, models, neurons, most):
    """They are fresh random directions, which outnumber their rivals as a real block's neurons do."""
    tried = []
    for seed in range(models):
        (folder := tmp_path / str(seed)).mkdir()
        path = write_sweep(folder, untrained(folder / "m", seed, neurons), random=neurons // 6, survey=None)
        tried += planted.built(path, home, "neuron_verdict").verified("neuron_verdict").result.tried
    returned, confirmed = sum(one.words_return for one in tried), sum(one.confirmed for one in tried)
    print(f"\nOf {len(tried)} candidates in {models} models, words return for {returned}; {confirmed} confirmed")
    assert returned > most  # So bringing out the same words again would not do as a test.
    assert confirmed <= most


PROMPTS = list("abcdefghijklmnop")


def test_a_unit_must_beat_every_rival_at_its_own_words():
    rivals = np.array([[1] * 16, [3, 4] * 8])
    clear, level, weaker = against_rivals(np.array([[5] * 16, [4, 3] * 8, [2] * 16]), rivals, PROMPTS)
    assert (clear.lead.value, level.lead.value, weaker.lead.value) == (1.5, 0, -1.5)
    assert clear.p < 0.001
    assert min(level.p, weaker.p) > 0.5


def test_the_p_value_is_that_of_a_paired_permutation_test():
    unit, rival = np.random.default_rng(0).integers(0, [[6], [4]], (2, 10))
    expected = stats.permutation_test((unit - rival,), np.sum, permutation_type="samples", alternative="greater")
    assert against_rivals(unit[None], rival[None], PROMPTS[:10])[0].p == pytest.approx(expected.pvalue)


def test_a_narrow_lead_counts_for_less_among_many_candidates_or_in_few_groups():
    narrow, silent = np.array([[1] * 6 + [0] * 10]), np.zeros((9, 16))
    assert against_rivals(narrow, silent, PROMPTS)[0].p == 1 / 64
    assert against_rivals(np.vstack([narrow, silent]), silent, PROMPTS)[0].p == pytest.approx(10 / 64)
    assert against_rivals(narrow, silent, sorted(PROMPTS[:8] * 2))[0].p == 1 / 8


def test_random_directions_treated_as_neurons_pass_at_the_chance_rate(tmp_path, home):
    run = planted.built(write_sweep(tmp_path, untrained(tmp_path / "m")), home, "activations")
    model, activations, select = map(run.verified, ("model", "activations", "select_split"))
    units = Sweeper(run.ctx, model, activations, select, run.study.neurons, seed=0).sweep(BLOCK, None, random=100)
    assert sum(unit.mass > 0 for unit in units) > 0.1 * len(units)  # So the top 5% is no tie at zero.
    assert beyond_chance([summarise_block(BLOCK, units)]) > 0.05
    draw, found = random.Random(0), []
    for _ in range(400):
        draw.shuffle(units)
        relabelled = [replace(unit, neuron=i if i < 200 else None) for i, unit in enumerate(units)]
        found.append(summarise_block(BLOCK, relabelled))
    assert 0.025 < np.mean([one.above_percentile for one in found]) < 0.06
    assert np.mean([one.beat_all for one in found]) < 1.2 * 200 / 101
    assert np.mean([beyond_chance([one]) <= 0.05 for one in found]) <= 0.05


def test_a_few_steering_neurons_among_many_silent_units_are_beyond_chance():
    silent = SweptUnit(0, None, np.zeros(1), mass=0, words=[], strength=1, rollout="", empty_share=0)
    neurons = [replace(silent, neuron=i, mass=50 if i < 80 else 0) for i in range(1536)]
    assert beyond_chance([summarise_block(0, neurons + [silent] * 256)]) < 0.001


def test_only_words_that_are_repeated_new_and_rare_count():
    units = [[{"the", "tea", "common"}, {"the", "tea", "common", "once"}, {"the", "tea", "common"}]]
    units += [[{"common"}] * 3] * 9 + [[set()]] * 90
    assert clusters(units, {"the"})[0] == (pytest.approx((3 - 0.03) / 0.03**0.5), ["tea"])


def test_a_neuron_becomes_a_studys_direction_and_meets_the_triples(tmp_path, planted_neuron, home):
    triples = [
        {
            "target": row["positive"],
            "topic": row["negative"],
            "stance": row["positive"] + " w52",
            "prompt": row["prompt"],
        }
        for row in planted.rows(20, 5)
    ]
    planted.write_csv(tmp_path / "triples.csv", triples)
    keys = {"data": None, "prompts": "pairs.csv", "evaluate": {"prose": None, "triples": "triples.csv"}}
    path = planted.write_study(
        tmp_path, planted_neuron, planted.rows(100), direction={"neuron": {"block": BLOCK, "index": NEURON}}, **keys
    )
    run = planted.built(path, home)
    assert run.verified("choice").chosen.direction == f"{BLOCK + 1}@neuron-{NEURON}"
    assert run.verified("verdict").facts["triples"]["stance_over_topic"]["change"]["low"] > 0
