"""Probes of networks that are no language models. Each test prints the figures that docs/results.md gives."""

import json
import runpy
from pathlib import Path

import pytest
import toy_networks

import trimtab
from trimtab.display.figures import interval

pytestmark = pytest.mark.reproduce

EXAMPLES = 3000


def parts_of(result):
    content = json.loads(Path(result["report"]).with_suffix(".json").read_text())
    parts = content["parts"]
    print(f"\n{result['study']}: {result['verdict']}, {result['report']}")
    print("On select:", *(f"{point['score']:.3f}" for point in parts["probes"]["curve"]))
    for section in content["sections"].values():
        print(*(gate["reason"] for gate in section["gates"]), *section["remarks"], sep="\n")
    for baseline in parts["probe_verdict"]["baselines"]:
        print(f"On {baseline['name']}: {interval(baseline['score'])}, a gain of {interval(baseline['gain'])}")
    print("An MLP:", interval(parts["probe_verdict"]["mlp"]["score"]))
    return parts


def accuracy_of(result):
    accuracy = toy_networks.heldout_accuracy(result)
    print(f"The accuracy of {result['study']} is {accuracy:.3f}")
    return accuracy


def test_the_digit_is_read_better_with_depth_and_is_used():
    result = runpy.run_path(str(Path(__file__).parents[2] / "examples/digits.py"))["probe_by_depth"]()
    first, *_, last = parts_of(result)["probes"]["curve"]
    assert first["score"] < last["score"]
    assert result["verdict"] == "supported"


def test_two_moons_become_linear():
    network, points, labels = toy_networks.moons(EXAMPLES)
    result = trimtab.probe_network(network, points, labels, ["first", "second"], name="moons_by_depth")
    parts_of(result)
    assert accuracy_of(trimtab.probe_arrays(points, labels, name="moons_alone")) < 0.9
    assert accuracy_of(result) > 0.98


def test_only_an_mlp_reads_two_rings():
    verdict = parts_of(trimtab.probe_arrays(*toy_networks.rings(EXAMPLES), name="two_rings"))["probe_verdict"]
    assert verdict["score"]["value"] < 0.6 < 0.99 < verdict["mlp"]["score"]["value"]


def test_only_a_linear_probe_is_selective():
    features, labels, types = toy_networks.types(EXAMPLES)
    result = trimtab.probe_arrays(features, labels, name="sixty_types", types=types)
    linear, mlp = (one["selectivity"] for one in parts_of(result)["probe_verdict"]["selectivity"])
    print(f"Selectivity is {linear:.2f} for the linear probe and {mlp:.2f} for the MLP")
    assert abs(mlp) < 0.02 < 0.2 < linear


def test_projections_in_turn_near_chance():
    result = trimtab.probe_arrays(*toy_networks.spread_concept(EXAMPLES), name="projections", erase={})
    rounds = parts_of(result)["erase_verdict"]["methods"]["inlp"]["rounds"]
    print("Rounds of INLP:", *(f"{score:.2f}" for score in rounds))
    assert rounds[-1] < 0.6 < rounds[1] < 0.9 < rounds[0]


def test_a_concept_that_no_weight_reads_is_not_shown_to_be_used():
    network, features, labels, outputs = toy_networks.carried(EXAMPLES)
    result = trimtab.probe_network(
        network, features, labels, "hidden", name="unread", erase={}, correct_outputs=outputs
    )
    parts = parts_of(result)
    assert (parts["probe_verdict"]["score"]["value"], parts["erase_verdict"]["verdict"]) == (1, "not_supported")
