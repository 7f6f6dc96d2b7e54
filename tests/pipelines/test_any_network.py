"""Probes and erasers on any network's activations, from Python."""

import json
from pathlib import Path

import numpy as np
import planted
import pytest
import torch
import toy_networks
import yaml
from commands import trimtab as command
from sklearn.linear_model import LogisticRegression

import trimtab
from trimtab.core.errors import BadInput
from trimtab.pipelines import probing
from trimtab.pipelines.auditing import audit

MODULES = ["second", "given", "first"]


@pytest.fixture(scope="module")
def moons():
    """The network, its points and their labels, and the result of the whole pipeline."""
    network, points, labels = toy_networks.moons(400)
    result = trimtab.probe_network(network, points, labels, MODULES, name="moons", erase={}, correct_outputs=labels)
    return network, points, labels, result


@pytest.fixture
def as_far_as(monkeypatch):
    """Have the next calls build one asset without Dagster, and give its artifact as `built`."""

    def stop_at(asset):
        def build(path, home):
            return {"built": planted.built(path, home, asset).verified(asset)}

        monkeypatch.setattr(probing, "run_study", build)

    return stop_at


def test_two_moons_become_linear_with_depth_and_the_network_uses_them(moons):
    """The probe's own verdict is not asserted: in so narrow a layer, probes of permuted labels can tie with it."""
    _, points, labels, result = moons
    layers = result["probe"]["layers"]
    assert [layer["name"] for layer in layers] == ["given", "first", "second"]
    assert layers[0]["select_auroc"] < layers[1]["select_auroc"] <= layers[2]["select_auroc"]
    assert LogisticRegression().fit(points, labels).score(points, labels) < 0.9
    assert toy_networks.heldout_accuracy(result) > 0.95
    content = json.loads(Path(result["report"]).with_suffix(".json").read_text())
    assert (content["sections"]["erase"]["verdict"], result["erase"]["p"]) == ("supported", 0.01)
    verdict = content["parts"]["probe_verdict"]
    on_the_input, with_shuffled_weights = verdict["baselines"]
    assert on_the_input["name"] == "the input alone"
    assert on_the_input["gain"]["value"] > 0
    assert with_shuffled_weights["name"] == "the network with shuffled weights"
    page = Path(result["report"]).read_text()
    assert f"<code>{result['probe']['name']}</code>" in page


def test_the_loaded_eraser_equalises_the_classes_and_raises_the_loss_only_within_its_block(moons):
    network, points, labels, result = moons
    eraser = trimtab.load_eraser(result["study"])
    inputs = torch.tensor(points).float()
    up_to_the_layer = network[: 1 + ["given", "first", "second"].index(eraser.layer.name)]

    def gap(activations):
        return np.linalg.norm(activations[labels == 0].mean(axis=0) - activations[labels == 1].mean(axis=0))

    before = up_to_the_layer(inputs).detach().numpy()
    assert gap(eraser(before)) < 0.1 * gap(before)
    with eraser.apply(network):
        assert np.allclose(up_to_the_layer(inputs).detach(), eraser(before), atol=1e-4)
        assert (network(inputs).argmax(dim=1).numpy() == labels).mean() < 0.8
    assert (network(inputs).argmax(dim=1).numpy() == labels).mean() > 0.98
    with pytest.raises(BadInput, match="weights are not those"):
        eraser.apply(torch.nn.Linear(2, 2))


def test_the_study_is_checked_audited_and_replayed_without_the_network(moons, shared_home):
    *_, result = moons
    assert "the study and its data are in order" in command("check", result["file"]).stdout
    audited = audit(shared_home, result["study"], replay=True)
    assert audited["passed"]
    assert audited["heldout_reached_a_fit_or_choice"] is False
    assert {"probe", "eraser", "erase"} <= {one["name"] for one in audited["replay"]}
    assert result["tries"] == {"eraser": 1, "probe": 1}


def test_a_changed_study_says_what_it_lacks(moons, shared_home):
    path = Path(moons[-1]["file"])
    settings = yaml.safe_load(path.read_text())
    path.with_name("cut.safetensors").write_bytes(path.with_name("recording.safetensors").read_bytes()[:100])
    for change, message in [
        ({"seed": 1}, "Call `trimtab.probe_network` again"),
        ({"recording": "cut.safetensors"}, "not a recording that trimtab wrote"),
        ({"model": str(path.parent)}, "must be the folder that was written with it"),
    ]:
        path.with_name("changed.yaml").write_text(yaml.safe_dump(settings | change))
        with pytest.raises(BadInput, match=message):
            planted.built(path.with_name("changed.yaml"), shared_home, "erase_verdict")


def test_two_rings_are_read_by_an_mlp_and_by_no_linear_probe(as_far_as):
    as_far_as("probe_verdict")
    verdict = trimtab.probe_arrays(*toy_networks.rings(300), name="rings")["built"].result
    assert verdict.outcome != "supported"
    assert verdict.score.low < 0.5 < 0.99 < verdict.mlp.score.value
    assert "there but not linear" in verdict.remarks[0]


def test_a_layer_that_holds_only_the_concept_is_told_why_it_cannot_beat_permuted_labels(as_far_as):
    as_far_as("probe_verdict")
    numbers = np.linspace(-1, 1, 100)
    verdict = trimtab.probe_arrays(numbers, numbers > 0, name="narrow")["built"].result
    assert (verdict.score.value, verdict.outcome) == (1, "not_supported")
    assert "many directions read it" in verdict.remarks[0]


def test_dead_blocks_show_as_a_flat_stretch_and_their_own_output_is_at_chance(moons, as_far_as):
    as_far_as("probes")
    network, points, labels, _ = moons
    modules = ["first", "dead.0.branch", "dead.0", "dead.1", "second"]
    probes = trimtab.probe_network(toy_networks.Skipping(network), points, labels, modules, name="dead")["built"]
    first, branch, *after_dead_blocks, second = (point.score for point in probes.result.curve)
    assert branch == 0.5
    assert after_dead_blocks == [first, first]
    assert second > first


def test_a_linear_probe_is_selective_over_types_and_an_mlp_is_not(as_far_as):
    as_far_as("probe_verdict")
    features, labels, types = toy_networks.types(400)
    linear, mlp = trimtab.probe_arrays(features, labels, name="types", types=types)["built"].result.selectivity
    assert linear.selectivity > 0.15
    assert abs(mlp.selectivity) < 0.05


def test_projections_in_turn_reach_chance_but_arrays_cannot_show_use(as_far_as):
    as_far_as("report")
    features, labels = toy_networks.spread_concept(500)
    report = trimtab.probe_arrays({"<b>": features}, labels, name="spread", erase={})["built"]
    methods = report.content["parts"]["erase_verdict"]["methods"]
    first, second, *_, last = methods["inlp"]["rounds"]
    assert first > 0.9 > second > last
    after_one, after_all = (methods[name]["fresh"] for name in ("projection", "inlp"))
    assert after_all["low"] < 0.5 < after_all["high"] < after_one["value"]
    assert [(one.name, one.state) for one in report.sections["erase"].criteria] == [
        ("Erased", "passed"),
        ("Loss", "unclear"),
    ]
    assert report.result.outcome == "inconclusive"
    assert "<code>&lt;b&gt;</code>" in report.page.read_text()


def test_a_direction_that_a_probe_reads_and_no_weight_does_is_not_shown_to_be_used(as_far_as):
    as_far_as("erase_verdict")
    network, features, labels, outputs = toy_networks.carried(800)
    verdict = trimtab.probe_network(
        network, features, labels, "hidden", name="carried", erase={}, correct_outputs=outputs
    )["built"].result
    states = {criterion.name: criterion.state for criterion in verdict.criteria}
    assert (states["Erased"], states["Loss"], states["Norms held"]) == ("passed", "passed", "failed")
    assert verdict.outcome == "not_supported"


def test_order_precision_and_new_rows_move_no_example_and_copies_share_a_split(as_far_as):
    as_far_as("contrast_set")
    features, labels = toy_networks.spread_concept(120)

    def splits(rows, dtype):
        table = trimtab.probe_arrays(features[rows].astype(dtype), labels[rows], name="moved")["built"].rows
        return set(table.select("reply", "split").iter_rows())

    first = splits(np.arange(80), np.float64)
    with_more = splits(np.r_[119:-1:-1, 0:40], np.float32)
    assert first < with_more
    assert len(with_more) == 120


POINTS, LABELS = toy_networks.rings(20)
WITH_A_NAN = np.where(np.arange(20)[:, None] == 7, np.nan, POINTS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers": POINTS[:10]}, "has 10 rows, but there are 20 labels"),
        ({"layers": WITH_A_NAN}, "NaN or an infinity, for the examples at 7"),
        ({"layers": [[1, 2], [3]] * 10}, "rows all have one shape"),
        ({"layers": POINTS.astype(str)}, "must hold numbers"),
        ({"layers": np.zeros((20, 20_000))}, "a probe takes 1 to 16,384"),
        ({"layers": {}}, "must name 1 to"),
        ({"labels": np.eye(2, dtype=int)[LABELS]}, "one value for each example"),
        ({"inputs": np.zeros((20, 1))}, "examples at 0 and 1 are the same, but differ"),
        ({"name": "../up"}, "letters, digits or underscores"),
        ({"probe": {"layer": 1}}, "did you mean `layers`"),
        ({"probe": {"ccs": {}}}, "`probe.ccs` needs a language model"),
        ({"erase": {"scrub": True}}, "`erase.scrub` needs a language model"),
        ({"lens": {}}, "`lens` needs a language model"),
        ({"data": {"path": "other.csv"}}, "may have `shares`"),
        ({"model": "gpt2"}, "writes the key `model`"),
    ],
)
def test_bad_arrays_and_settings_are_refused_before_anything_is_written(change, message, shared_home):
    with pytest.raises(BadInput, match=message):
        trimtab.probe_arrays(**{"layers": POINTS, "labels": LABELS, "name": "refused"} | change)
    assert not (shared_home.root / "recordings/refused").exists()


def test_equal_activations_with_both_labels_are_told_to_give_their_inputs():
    with pytest.raises(BadInput, match="give `probe_arrays` the `inputs`"):
        trimtab.probe_arrays(np.zeros((20, 2)), LABELS, name="refused")


def test_erasing_in_a_network_needs_its_correct_outputs():
    with pytest.raises(BadInput, match="needs `correct_outputs`"):
        trimtab.probe_network(torch.nn.Linear(2, 2), POINTS, LABELS, "", name="refused", erase={})
