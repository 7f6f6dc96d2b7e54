"""A real llama.cpp, given our control vector, gives our next-token probabilities."""

import json
import urllib.request

import llama_server
import numpy as np
import pytest
import tiny
from edits import PROMPTS, ablate, add

from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.scoring import logprobs
from trimtab.core.errors import BadInput
from trimtab.export import EXPORTERS, ExportRequest, refuse_unless_held
from trimtab.model.locating import locate
from trimtab.model.spec import ModelSpec

PROMPT, VOCABULARY = PROMPTS[3], tiny.SPECIAL + tiny.WORDS


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return locate(ModelSpec(id=str(tiny.save(tmp_path_factory.mktemp("llama"))), dtype="float32", device="cpu"))


def theirs(folder, source, edit):
    EXPORTERS["gguf"]().write(folder, ExportRequest(edit, source, {}, {}))
    model = llama_server.converted(tiny.model(), VOCABULARY, folder / "model.gguf")
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    with llama_server.running(model, "--control-vector", folder / "control_vector.gguf", *exact) as url:
        body = json.dumps({"prompt": PROMPT.ids, "n_predict": 1, "n_probs": len(VOCABULARY), "temperature": 0})
        with urllib.request.urlopen(f"{url}/completion", body.encode()) as reply:
            found = json.load(reply)["completion_probabilities"][0]["top_logprobs"]
    return np.exp([token["logprob"] for token in sorted(found, key=lambda token: token["id"])])


@llama_server.needed
@pytest.mark.parametrize("layer", [2, 3, tiny.DEPTH])
def test_its_probabilities_are_ours_at_the_right_layer_and_at_no_other(tmp_path, source, layer):
    sequences = [PROMPT.answered((token,)) for token in range(len(VOCABULARY))]
    ours = np.exp(logprobs(Engine.load(source), sequences, [add(at, 6) for at in range(tiny.DEPTH + 1)]))
    gaps = np.abs(ours - theirs(tmp_path, source, add(layer, 6))).max(axis=1)
    assert gaps[layer] < 1e-4
    assert np.delete(gaps, layer).min() > 5e-3


@pytest.mark.parametrize(
    ("edit", "cause"),
    [(add(1, 1), "before layer 2"), (add(2, 1, "reply"), "some tokens only"), (ablate(1), "only add")],
)
def test_what_a_control_vector_cannot_hold_is_refused(source, edit, cause):
    with pytest.raises(BadInput, match=f"{cause}.*These can: .*safetensors"):
        refuse_unless_held("gguf", edit, source)
