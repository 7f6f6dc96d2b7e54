import json
import re
from pathlib import Path

import forks
import mlflow
import planted
import pytest
from commands import result_of, trimtab
from safetensors.numpy import load_file

from trimtab.resources.registry import ModelRegistry
from trimtab.study.loading import bundled_studies


@pytest.mark.not_simulated
def test_a_run_prints_one_json_object_and_registers_each_direction_once(tmp_path, weights, shared_home):
    path = planted.write_study(tmp_path, weights, planted.rows(seed=77), name="twice")
    first = json.loads(forks.output_of(["run", path, "--json"]))
    again = trimtab("run", path, "--json")
    second = json.loads(again.stdout)
    steps = again.stderr.splitlines()
    assert len(steps) == len(set(steps))
    assert {"Reading the data", "Checking the data", "Trying layers and strengths"} < set(steps)
    assert steps[-1] == "Writing the report"
    assert first["verdict"] == "supported"
    assert first["forward_tokens"] > 0
    assert second == first | {"forward_tokens": 0}
    assert list(first["steer"]) == [
        "layer",
        "strength",
        "baseline",
        "edited",
        "effect",
        "kl",
        "placebo_p",
        *("smallest_effect", "answering", "words", "cut_off", "direction"),
    ]
    assert {"study": "twice", "data": first["data"]}.items() <= json.loads(
        trimtab("check", path, "--json").stdout
    ).items()

    client = ModelRegistry(shared_home).client
    assert sorted(v.tags["layer"] for v in client.search_model_versions("name = 'twice'")) == list("01234")
    chosen = client.get_model_version_by_alias("twice", "chosen")
    assert first["steer"]["direction"] == f"models:/twice/{chosen.version}"
    assert chosen.tags["data_fingerprint"] == first["data"]["fingerprint"]
    folder = mlflow.artifacts.download_artifacts(chosen.source, dst_path=tmp_path / "download")
    assert load_file(Path(folder, "direction.safetensors"))["direction"].argmax() == 0  # The planted coordinate.
    (run,) = client.search_runs([client.get_experiment_by_name("twice").experiment_id], "tags.kind = 'report'")
    assert run.data.metrics["effect_low"] == first["steer"]["effect"]["low"]
    assert "report.html" in [file.path for file in client.list_artifacts(run.info.run_id)]


def test_each_section_has_its_criteria_under_its_own_heading(tmp_path, weights):
    path = planted.write_study(tmp_path, weights, planted.rows(seed=77), name="two_sections", probe={})
    _, steer, probe = re.split(r"^(?:Steer|Probe): [a-z ]+$", trimtab("run", path).stdout, flags=re.MULTILINE)
    assert ("Placebos" in steer, "Permuted labels" in steer) == (True, False)
    assert ("Placebos" in probe, "Permuted labels" in probe) == (False, True)


LEAKING = [
    row | {"group": "one", "split": ("train", "select", "heldout")[i % 3]} for i, row in enumerate(planted.rows(9))
]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"data": "absent.csv"}, "absent.csv does not exist"),
        ({"steer": {"kl_budgte": 1}}, "unknown key `steer.kl_budgte`; did you mean `kl_budget`?"),
        ({"data": {"path": "pairs.csv", "prompt": "query"}}, "lacks the column 'query'"),
        ({"model": "./no such folder"}, "The model './no such folder' is not a folder"),
        ({"lines": LEAKING}, "no group is in two splits"),
        ({"steer": {"layers": [9]}}, "this model's layers are 0 to 4"),
        ({"steer": {"behaviour": {"regex": "("}}}, "not a regular expression"),
    ],
)
def test_bad_input_exits_2_with_its_cause(tmp_path, weights, keys, cause):
    result = trimtab("run", planted.write_study(tmp_path, weights, **keys))
    assert result.exit_code == 2
    assert cause in result.stderr
    assert "Traceback" not in result.output


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "There is no study file"),
        ("model: a\nmodel: b", "stands twice"),
        ("model: !!python/object/apply:os.getcwd []", "could not be read as YAML"),
        ("- a", "not a study file"),
        ("a: &a [*a]", "expands to more than"),
    ],
)
def test_a_bad_study_file_exits_2(tmp_path, content, cause):
    if content:
        (tmp_path / "s.yaml").write_text(content)
    result = trimtab("check", tmp_path / "s.yaml", "--json")
    assert result.exit_code == 2
    assert cause in json.loads(result.stdout)["error"]


@pytest.mark.parametrize("study", bundled_studies())
def test_the_bundled_studies_are_in_order(study):
    result = result_of("check", study)
    assert result["estimate"]["tokens"] > 10_000
    if study in ("refusal", "sentiment"):
        assert sum(result["data"]["rows"].values()) >= 300
