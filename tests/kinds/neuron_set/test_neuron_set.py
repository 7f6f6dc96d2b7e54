"""Neuron sets, on tiny models."""

import json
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
from edits import PROMPTS, close
from engines import engine_of

from trimtab.backends.exact.patching import neuron_values, patched_leads

BLOCK, NEURON = 1, 7
AXIS = torch.eye(tiny.WIDTH)


def write_study(folder, model, **neuron_set):
    planted.write_csv(folder / "prompts.csv", [{"prompt": row["prompt"]} for row in planted.rows(100)])
    study = {"model": {"id": str(model), "dtype": "float32"}, "prompts": "prompts.csv", "neuron_set": neuron_set}
    path = folder / "neuron_set.yaml"
    path.write_text(yaml.safe_dump(study))
    return path


def parts_of(result):
    return json.loads(Path(result["report"]).with_suffix(".json").read_text())["parts"]


def down_projection(model, block):
    mlp = plain.modules(model)[0][block].mlp
    return mlp.down_proj if hasattr(mlp, "down_proj") else mlp.c_proj


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral"])
def test_patched_neurons_equal_a_plain_hook(family):
    engine, model = engine_of(tiny.model(family)), tiny.model(family)
    prompts = PROMPTS[2:4]
    values = neuron_values(engine, prompts[::-1], 9)[0]
    sets = np.zeros((2, *values.shape[1:]), bool)
    sets[1, BLOCK, :20] = True
    margins = patched_leads(engine, prompts, 9, sets, values)
    close(margins[0], neuron_values(engine, prompts, 9)[2])
    for index, prompt in enumerate(prompts):

        def patch(_, given, index=index):
            given[0][0, -1, :20] = torch.tensor(values[index, BLOCK, :20])

        with down_projection(model, BLOCK).register_forward_pre_hook(patch):
            logits = model(torch.tensor([prompt.ids])).logits[0, -1]
        close(margins[1, index], logits[9] - torch.cat([logits[:9], logits[10:]]).max())


def test_the_one_neuron_that_carries_a_persona_is_found(tmp_path, browser):
    model = planted.model()
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[BLOCK].mlp
    attention.v_proj.weight[0], attention.o_proj.weight[0] = AXIS[0], AXIS[0]
    mlp.gate_proj.weight[NEURON] = mlp.up_proj.weight[NEURON] = AXIS[0]
    mlp.down_proj.weight[:, NEURON], model.lm_head.weight[:, :2] = AXIS[1], 0
    model.lm_head.weight[tiny.tokenizer().convert_tokens_to_ids("sorry")] = 0.6 * AXIS[1]
    weights = tiny.save(tmp_path / "m", model)

    result = result_of("run", write_study(tmp_path, weights, persona=" ".join(planted.SAD * 2), opening="sorry"))
    assert parts_of(result)["neuron_set"]["members"] == [[BLOCK, NEURON]]
    assert result["verdict"] == "supported"

    without_effect = write_study(tmp_path, weights, persona="w1", opening="sorry")
    assert result_of("run", without_effect)["verdict"] == "nothing_qualifies"
    assert "It found a set of 1," in reports.first_page(browser, result["report"])["changed"]
