"""Neuron sweeps, neuron sets, dictionary features and injection, on tiny models."""

import json
import random
from pathlib import Path

import numpy as np
import plain
import planted
import pytest
import tiny
import torch
import yaml
from commands import result_of
from edits import PROMPTS, SEQUENCES, close
from safetensors.numpy import save_file

import trimtab
from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.patching import neuron_values, patched_leads
from trimtab.backends.exact.scoring import logprobs
from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.errors import BadInput
from trimtab.kinds.features.fit import _feature
from trimtab.kinds.neurons import fit as sweeping
from trimtab.kinds.neurons.evaluate import beyond_chance
from trimtab.methods.clusters import clusters
from trimtab.methods.dictionary import Saved
from trimtab.methods.operations import Operation
from trimtab.model.tokens import Encoder

BLOCK, NEURON = 1, 7
AXIS = torch.eye(tiny.WIDTH)


def write(folder, model, prompts, **keys):
    planted.write_csv(folder / "prompts.csv", [{"prompt": prompt} for prompt in prompts])
    study = {"model": {"id": str(model), "dtype": "float32"}, "prompts": "prompts.csv", **keys}
    (path := folder / f"{next(iter(keys))}.yaml").write_text(yaml.safe_dump(study))
    return path


def parts_of(result):
    return json.loads(Path(result["report"]).with_suffix(".json").read_text())["parts"]


def down(model, block):
    mlp = plain.modules(model)[0][block].mlp
    return mlp.down_proj if hasattr(mlp, "down_proj") else mlp.c_proj


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_adding_c_times_a_write_vector_is_adding_c_to_the_neuron(family):
    engine, model, c = Engine(tiny.model(family), Encoder(tiny.tokenizer())), tiny.model(family), 7.5
    ours = logprobs(
        engine, SEQUENCES, [ORIGINAL, sweeping.push(engine.layout.neuron_writes(BLOCK)[NEURON].numpy(), BLOCK, c)]
    )
    with down(model, BLOCK).register_forward_pre_hook(
        lambda _, given: given[0] + c * (torch.arange(given[0].shape[-1]) == NEURON)
    ):
        close(ours[1], plain.logprobs(model, SEQUENCES, ORIGINAL))
    assert np.abs(ours[1] - ours[0]).max() > 0.1


@pytest.fixture(scope="module")
def lever(tmp_path_factory):
    """One neuron, and nothing else, writes the coordinate that the sad words need a great deal of."""
    model = planted.model()
    for name, weight in model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            weight[0] = 0
    model.get_input_embeddings().weight[:, 0] = 0
    model.lm_head.weight[tiny.tokenizer().convert_tokens_to_ids(planted.SAD)] *= 0.6
    model.lm_head.weight[tiny.tokenizer().convert_tokens_to_ids(planted.SAD), 0] = 0.55
    down(model, BLOCK).weight[:, NEURON] = 0.001 * AXIS[0]
    return tiny.save(tmp_path_factory.mktemp("lever"), model)


def sweep(folder, model):
    keys = {"blocks": [BLOCK], "tokens": 6, "random": 96, "survey": {"blocks": [0, 3], "neurons": 20}}
    return write(folder, model, [row["prompt"] for row in planted.rows(40)], neurons=keys)


def test_a_planted_neuron_ranks_first_is_confirmed_and_can_be_searched_for(tmp_path, lever, browser):
    result = result_of("run", path := sweep(tmp_path, lever))
    best = parts_of(result)["neuron_sweep"]["catalogue"][0]
    assert (best["neuron"], best["beats"]) == (NEURON, True)
    assert set(best["words"]) <= set(planted.SAD)
    assert result["neurons"]["levers"][0]["neuron"] == NEURON
    assert trimtab.load_direction(path).vector.argmax() == 0
    assert len(Path(result["report"]).with_name("neurons.csv").read_text().splitlines()) == 1 + 48
    assert result_of("audit", path)["passed"]
    page = browser.new_page()
    page.goto(Path(result["report"]).as_uri())
    page.fill("#search", f"{BLOCK}.{NEURON}")
    assert page.locator("#catalogue tbody tr:visible").count() == 1


def test_a_sweep_that_is_cut_short_resumes(tmp_path, lever, home, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sweeping, "clusters", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            planted.built(sweep(tmp_path, lever), home, "neuron_sweep")
    resumed = planted.built(sweep(tmp_path, lever), home, "neuron_sweep").ctx.progress.forward_tokens
    assert 0 < resumed < 0.5 * 12 * (48 + 96 + 80) * 12  # The survey's 80 units alone.


def test_random_directions_treated_as_neurons_pass_at_the_chance_rate(tmp_path, home):
    """An untrained model's neurons write in random directions. It needs many words for any to be rare."""
    config, words = tiny.CONFIGS["llama"](), [f"w{i}" for i in range(2000)]
    config.vocab_size, config.intermediate_size = len(tiny.SPECIAL + words), 200
    torch.manual_seed(0)
    tiny.save(tmp_path / "m", tiny.auto_class(config).from_config(config))
    tiny.tokenizer(words=words).save_pretrained(tmp_path / "m")
    run = planted.built(sweep(tmp_path, tmp_path / "m"), home, "activations")
    inputs = (run.verified("activations"), run.verified("select_split"), run.study.neurons, 0)
    lines = sweeping.Sweeper(sweeping.CachedModel(run.ctx, run.verified("model")), *inputs).swept(BLOCK, None, 100)[0]
    assert sum(line["mass"] > 0 for line in lines) > 0.1 * len(lines)  # So the top 5% is no tie at zero.
    assert beyond_chance([sweeping.summary(BLOCK, lines)]) > 0.05
    draw, found = random.Random(0), []
    for _ in range(400):
        draw.shuffle(lines)
        found.append(
            sweeping.summary(BLOCK, [line | {"neuron": i if i < 200 else None} for i, line in enumerate(lines)])
        )
    assert 0.025 < np.mean([one["above_percentile"] for one in found]) < 0.06
    assert np.mean([one["beat_all"] for one in found]) < 1.2 * 200 / 101
    assert np.mean([beyond_chance([one]) <= 0.05 for one in found]) <= 0.05


def test_a_few_levers_among_many_silent_units_are_beyond_chance():
    lines = [{"neuron": i if i < 1536 else None, "mass": 50 * (i < 80), "empty": 0} for i in range(1536 + 256)]
    assert beyond_chance([sweeping.summary(0, lines)]) < 0.001


def test_only_words_that_are_repeated_new_and_rare_count():
    units = [[{"the", "tea", "common"}, {"the", "tea", "common", "once"}, {"the", "tea", "common"}]]
    units += [[{"common"}] * 3] * 9 + [[set()]] * 90
    assert clusters(units, {"the"})[0] == (pytest.approx((3 - 0.03) / 0.03**0.5), ["tea"])


def test_a_neuron_becomes_a_studys_direction_and_meets_the_triples(tmp_path, lever, home):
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
        tmp_path, lever, planted.rows(100), direction={"neuron": {"block": BLOCK, "index": NEURON}}, **keys
    )
    run = planted.built(path, home)
    assert run.verified("choice").chosen["direction"] == f"{BLOCK + 1}@neuron-{NEURON}"
    assert run.verified("verdict").facts["triples"]["stance_over_topic"]["change"]["low"] > 0


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral"])
def test_patched_neurons_equal_a_plain_hook(family):
    engine, model, prompts = Engine(tiny.model(family), Encoder(tiny.tokenizer())), tiny.model(family), PROMPTS[2:4]
    values = neuron_values(engine, prompts[::-1], 9)[0]
    sets = np.zeros((2, *values.shape[1:]), bool)
    sets[1, BLOCK, :20] = True
    leads = patched_leads(engine, prompts, 9, sets, values)
    close(leads[0], neuron_values(engine, prompts, 9)[2])
    for index, prompt in enumerate(prompts):

        def patch(_, given, index=index):
            given[0][0, -1, :20] = torch.tensor(values[index, BLOCK, :20])

        with down(model, BLOCK).register_forward_pre_hook(patch):
            logits = model(torch.tensor([prompt.ids])).logits[0, -1]
        close(leads[1, index], logits[9] - torch.cat([logits[:9], logits[10:]]).max())


def test_the_one_neuron_that_carries_a_persona_is_found(tmp_path):
    model = planted.model()
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[BLOCK].mlp
    attention.v_proj.weight[0], attention.o_proj.weight[0] = AXIS[0], AXIS[0]
    mlp.gate_proj.weight[NEURON] = mlp.up_proj.weight[NEURON] = AXIS[0]
    mlp.down_proj.weight[:, NEURON], model.lm_head.weight[:, :2] = AXIS[1], 0
    model.lm_head.weight[tiny.tokenizer().convert_tokens_to_ids("sorry")] = 0.6 * AXIS[1]
    keys = {"persona": " ".join(planted.SAD * 2), "opening": "sorry"}
    path = write(
        tmp_path, tiny.save(tmp_path / "m", model), [row["prompt"] for row in planted.rows(100)], neuron_set=keys
    )
    result = result_of("run", path)
    assert parts_of(result)["neuron_set"]["members"] == [[BLOCK, NEURON]]
    assert result["verdict"] == "supported"
    write(tmp_path, tmp_path / "m", [row["prompt"] for row in planted.rows(100)], neuron_set=keys | {"persona": "w1"})
    assert result_of("run", path)["verdict"] == "nothing_qualifies"


def test_a_model_that_only_echoes_an_injected_word_is_not_said_to_notice_it(tmp_path):
    model = planted.model()
    model.lm_head.weight.copy_(0.3 * model.get_input_embeddings().weight)
    model.lm_head.weight[: len(tiny.SPECIAL)] = 0
    tiny.save(tmp_path / "m", model)
    tiny.tokenizer("{{ bos_token }}{% for m in messages %} {{ m.content }}{% endfor %}").save_pretrained(tmp_path / "m")
    keys = {
        "template": "{word}",
        "question": "sure",
        "control": "sorry",
        "layers": [1],
        "strengths": [0.01, 4],
        "tokens": 1,
    }
    result = result_of("run", write(tmp_path, tmp_path / "m", planted.PLAIN[10:], injection=keys))
    found = parts_of(result)["injection_verdict"]
    assert result["injection"]["strength"] == 4
    assert found["arms"]["concept"]["named"]["low"] > 0.5 > found["arms"]["random vector"]["named"]["high"]
    assert result["verdict"] == "not_supported"


def dictionary(folder, **config):
    """Feature 3 is the sad coordinate."""
    generator = np.random.default_rng(0)
    decoder = generator.standard_normal((40, tiny.WIDTH)) / 6
    decoder[:, 0], decoder[3] = 0, 2 * AXIS[0].numpy()
    tensors = {
        "W_enc": decoder.T / 4,
        "W_dec": decoder,
        "b_enc": np.full(40, -0.1),
        "b_dec": generator.normal(0, 0.05, tiny.WIDTH),
    }
    (folder := folder / "sae").mkdir(exist_ok=True)
    save_file(
        {name: np.ascontiguousarray(one, "f") for name, one in (tensors | {"threshold": np.full(40, 0.2)}).items()},
        folder / "sae_weights.safetensors",
    )
    (folder / "cfg.json").write_text(
        json.dumps({"architecture": "jumprelu", "metadata": {"hook_name": "blocks.1.hook_resid_post"}, **config})
    )
    return tensors


def test_a_clamp_sets_the_feature_and_leaves_what_the_dictionary_misses(tmp_path):
    held, engine = dictionary(tmp_path), Engine(model := tiny.model(), Encoder(tiny.tokenizer()))
    tensors, facts = Saved(tmp_path / "sae").read()
    Operation("clamp", "all", 1, tiny.DEPTH).edit(_feature(tensors, facts["layer"], 5, 1.5, None), 2).save(
        tmp_path / "e"
    )
    active = []

    def clamp(_, given):
        value = ((given[0].numpy() - held["b_dec"]) @ held["W_enc"] + held["b_enc"])[0, 1:, 5]
        active.extend(value > 0.2)
        given[0][0, 1:] += torch.tensor(
            np.outer(2 * 1.5 - value * (value > 0.2), held["W_dec"][5]), dtype=torch.float32
        )

    ours = logprobs(engine, SEQUENCES, [Edit.load(tmp_path / "e"), ORIGINAL])
    close(ours[1], plain.logprobs(model, SEQUENCES, ORIGINAL))
    with model.model.layers[2].register_forward_pre_hook(clamp):
        close(ours[0], plain.logprobs(model, SEQUENCES, ORIGINAL))
    assert 0 < np.mean(active) < 1


def test_the_planted_feature_ranks_first_steers_and_is_probed_in_and_out_of_distribution(tmp_path, weights):
    dictionary(tmp_path)
    planted.write_csv(
        tmp_path / "other.csv", [row | {"prompt": "sure " + row["prompt"]} for row in planted.rows(30, seed=9)]
    )
    features = {"dictionary": "sae", "top": 2, "shifted": {"other": "other.csv"}}
    result = result_of(
        "run", planted.write_study(tmp_path, weights, name="sae", features=features, steer={"edit": "clamp"})
    )
    assert (result["verdict"], result["steer"]["layer"], result["features"]["features"][0]) == ("supported", 2, 3)
    assert parts_of(result)["feature_verdict"]["sets"]["shifted: other"]["features"]["low"] > 0.9


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"metadata": {"hook_name": "blocks.1.hook_mlp_out"}}, "those of the residual stream"),
        ({"normalize_activations": "layer_norm"}, "normalises its input"),
        ({"architecture": "gated"}, "lacks 'r_mag'"),
    ],
)
def test_a_dictionary_that_would_be_misread_is_refused(tmp_path, config, cause):
    dictionary(tmp_path, **config)
    with pytest.raises(BadInput, match=cause):
        Saved(tmp_path / "sae").read()
