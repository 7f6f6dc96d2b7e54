"""Both releases of Gemma Scope are read as they are downloaded."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from trimtab.core.errors import BadInput
from trimtab.methods.dictionary import SavedDictionary

RANDOM = np.random.default_rng(0)
SHAPES = {"W_enc": (8, 20), "W_dec": (20, 8), "b_enc": (20,), "b_dec": (8,)}
WEIGHTS = {name: RANDOM.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
WEIGHTS["threshold"] = RANDOM.random(20, np.float32)
STATES = RANDOM.standard_normal((6, 8), np.float32)


def first_release(root, path="gemma-scope-2b-pt-res/layer_2/width_16k/average_l0_71", **weights):
    (folder := root / path).mkdir(parents=True)
    np.savez(folder / "params.npz", **WEIGHTS | weights)
    return folder


def second_release(root, hook="model.layers.2.output", kind="sae"):
    save_file({name.lower(): array for name, array in WEIGHTS.items()}, root / "params.safetensors")
    config = {"hf_hook_point_in": hook, "hf_hook_point_out": hook, "architecture": "jump_relu", "type": kind}
    (root / "config.json").write_text(json.dumps(config))
    return root


def described(root):
    """The first release in a folder of another name, with the configuration that the error asks for."""
    folder = first_release(root, "mine")
    (folder / "config.json").write_text('{"hf_hook_point_in": "model.layers.2.output"}')
    return folder


@pytest.mark.parametrize("release", [first_release, second_release, described])
def test_features_are_a_jumprelu_of_the_stream_with_no_bias_taken_off(tmp_path, release):
    saved = SavedDictionary(release(tmp_path))
    dictionary, info = saved.read()
    values = STATES @ WEIGHTS["W_enc"] + WEIGHTS["b_enc"]
    features = dictionary.on("cpu", info.top_k)(torch.tensor(STATES))
    np.testing.assert_allclose(features, values * (values > WEIGHTS["threshold"]), atol=1e-5)
    assert np.array_equal(dictionary.decoder, WEIGHTS["W_dec"])
    assert (info.layer, len(saved.identity)) == (3, 2)


def test_the_same_archive_under_another_layer_is_another_dictionary(tmp_path):
    one, other = (
        SavedDictionary(first_release(tmp_path, f"gemma-scope-9b-it-res/layer_{block}/w")) for block in (1, 2)
    )
    assert one.identity != other.identity


@pytest.mark.parametrize(
    ("release", "cause"),
    [
        (lambda root: first_release(root, "mine/layer_2"), "does not say where it reads.*convert it with SAELens"),
        (lambda root: first_release(root, "gemma-scope-2b-pt-mlp/layer_2/w"), "those of the residual stream"),
        (lambda root: first_release(root, b_dec=np.array([{}])), "allow_pickle"),
        (lambda root: second_release(root, "model.layers.2.post_feedforward_layernorm.output"), "residual stream"),
        (lambda root: second_release(root, kind="transcoder"), "transcoder"),
    ],
)
def test_a_dictionary_that_would_be_misread_is_refused(tmp_path, release, cause):
    with pytest.raises(BadInput, match=cause):
        SavedDictionary(release(tmp_path)).read()
