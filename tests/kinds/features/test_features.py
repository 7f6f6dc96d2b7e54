"""Dictionary features, on tiny models."""

import json
from pathlib import Path

import numpy as np
import plain
import planted
import probed
import pytest
import reports
import tiny
import torch
from commands import result_of
from edits import SEQUENCES, close
from engines import engine_of
from safetensors.numpy import save_file

from trimtab.backends.exact.scoring import logprobs
from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.errors import BadInput
from trimtab.kinds.features.fit import feature_direction
from trimtab.methods.dictionary import SavedDictionary
from trimtab.methods.operations import Operation

AXIS = torch.eye(tiny.WIDTH)


def parts_of(result):
    return json.loads(Path(result["report"]).with_suffix(".json").read_text())["parts"]


def write_dictionary(folder, **config):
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
    folder = folder / "sae"
    folder.mkdir(exist_ok=True)
    saved = tensors | {"threshold": np.full(40, 0.2)}
    save_file({name: np.ascontiguousarray(one, "f") for name, one in saved.items()}, folder / "sae_weights.safetensors")
    usual = {"architecture": "jumprelu", "metadata": {"hook_name": "blocks.1.hook_resid_post"}}
    (folder / "cfg.json").write_text(json.dumps(usual | config))
    return tensors


def test_a_clamp_sets_the_feature_and_leaves_what_the_dictionary_misses(tmp_path):
    held, model = write_dictionary(tmp_path), tiny.model()
    engine = engine_of(model)
    weights, info = SavedDictionary(tmp_path / "sae").read()
    feature = feature_direction(weights, info.layer, index=5, greatest=1.5, least=None)
    Operation("clamp", "all", 1, tiny.DEPTH).edit(feature, 2).save(tmp_path / "e")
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


def test_the_planted_feature_ranks_first_steers_and_is_probed_in_and_out_of_distribution(tmp_path, weights, browser):
    write_dictionary(tmp_path)
    planted.write_csv(
        tmp_path / "other.csv", [row | {"prompt": "sure " + row["prompt"]} for row in planted.rows(30, seed=9)]
    )
    features = {"dictionary": "sae", "top": 2, "shifted": {"other": "other.csv"}}
    result = result_of(
        "run", planted.write_study(tmp_path, weights, name="sae", features=features, steer={"edit": "clamp"})
    )
    assert (result["verdict"], result["steer"]["layer"], result["features"]["features"][0]) == ("supported", 2, 3)
    assert parts_of(result)["feature_verdict"]["sets"]["shifted: other"]["features"]["low"] > 0.9
    assert "it ranks them rightly" in reports.first_page(browser, result["report"])["worked"]


def test_a_probe_on_features_must_beat_length(tmp_path, weights, home):
    write_dictionary(tmp_path)
    lines = [row | {"negative": row["negative"] + " w1 w2"} for row in planted.rows(100)]
    planted.write_csv(tmp_path / "rows.csv", lines)
    path = probed.write(tmp_path, weights, None, probe=None, features={"dictionary": "sae"})
    verdict = probed.built(path, home, "feature_verdict").result
    assert [one.name for one in verdict.criteria if one.state != "passed"] == ["Text length"]
    assert verdict.outcome == "not_supported"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"metadata": {"hook_name": "blocks.1.hook_mlp_out"}}, "those of the residual stream"),
        ({"normalize_activations": "layer_norm"}, "normalises its input"),
        ({"architecture": "gated"}, "lacks 'r_mag'"),
    ],
)
def test_a_dictionary_that_would_be_misread_is_refused(tmp_path, config, cause):
    write_dictionary(tmp_path, **config)
    with pytest.raises(BadInput, match=cause):
        SavedDictionary(tmp_path / "sae").read()
