"""A real llama.cpp, given our control vector, gives our next-token probabilities."""

import json
import shutil
import subprocess
import urllib.request

import gguf
import numpy as np
import pytest
import tiny
from commands import started
from edits import PROMPTS, ablate, add
from servers import answers, free_port, wait_for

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


def convert(model, path):
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(128)
    writer.add_embedding_length(tiny.WIDTH)
    writer.add_block_count(tiny.DEPTH)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(VOCABULARY)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, tiny.DEPTH)
    for name, weight in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, where transformers rotates halves.
            weight = weight.reshape(-1, 2, config.head_dim // 2, tiny.WIDTH).transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), weight.numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path


def theirs(folder, source, edit):
    EXPORTERS["gguf"]().write(folder, ExportRequest(edit, source, {}, {}))
    model, port = convert(tiny.model(), folder / "model.gguf"), free_port()
    options = ["--model", model, "--control-vector", folder / "control_vector.gguf", "--port", port, "--no-warmup"]
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--threads", 1]
    with started("llama-server", "--host", "127.0.0.1", *options, *exact, stderr=subprocess.STDOUT) as server:
        wait_for(lambda: server.poll() is not None or answers(f"http://127.0.0.1:{port}/health"), 30)
        body = json.dumps({"prompt": PROMPT.ids, "n_predict": 1, "n_probs": len(VOCABULARY), "temperature": 0})
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/completion", body.encode()) as reply:
            found = json.load(reply)["completion_probabilities"][0]["top_logprobs"]
    return np.exp([token["logprob"] for token in sorted(found, key=lambda token: token["id"])])


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp's llama-server is not on the PATH")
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
