"""The kind of study in examples/separation.py, which is one file outside the package, gets the whole pipeline."""

import json
import shutil
from pathlib import Path

import commands
import dagster as dg
import planted
import pytest
import tiny
import yaml
from commands import result_of

import trimtab
from trimtab.kinds.registry import KINDS

EXAMPLE = Path(__file__).parents[2] / "examples/separation.py"


@pytest.fixture(scope="module", autouse=True)
def plugin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIMTAB_PLUGINS", str(EXAMPLE))
        yield
    del KINDS["separation"]


def write(folder, weights, name, seed, **separation):
    planted.write_csv(folder / "pairs.csv", planted.rows(200, seed))
    study = {"model": {"id": str(weights), "dtype": "float32"}, "data": "pairs.csv", "separation": separation}
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump(study))
    return path


@pytest.fixture(scope="module")
def study(tmp_path_factory, weights):
    folder = tmp_path_factory.mktemp("toy")
    path = write(folder, shutil.copytree(weights, folder / "model"), "toy", seed=31, layer=2)
    return path, result_of("run", path)


def test_it_has_assets_checks_a_schedule_and_an_estimate(study):
    definitions = trimtab.definitions(study[0])
    graph = definitions.resolve_asset_graph()
    above = dg.AssetSelection.assets(["toy", "boundary"]).upstream().resolve(graph)
    assert {key.path[1] for key in above} == {"model", "contrast_set", "train_split", "activations", "boundary"}
    assert definitions.resolve_schedule_def("nightly_toy")
    assert result_of("check", study[0])["estimate"]["tokens"] > 1000
    assert "separation" in json.loads(commands.trimtab("schema").stdout)["properties"]


def test_it_is_cached_reported_and_registered(study):
    path, result = study
    assert (result["verdict"], result["separation"]["errors"]["value"]) == ("supported", 0)
    assert result["forward_tokens"] > 0
    assert result_of("run", path) == result | {"forward_tokens": 0}
    page = Path(result["report"]).read_text()
    assert '<h2 id="separation">Separation</h2>' in page
    assert "of held-out examples are on the wrong side" in page
    assert abs(trimtab.load_direction(result["separation"]["direction"]).unit).argmax() == 0  # The planted coordinate.


def test_its_preconditions_are_checked(tmp_path, weights):
    assert "layers are 0 to 4" in result_of("check", write(tmp_path, weights, "deep", 31, layer=9), code=2)["error"]


def test_its_verdict_blocks_promotion_and_each_choice_is_in_the_held_out_log(tmp_path, weights):
    first = result_of("run", write(tmp_path, weights, "strict", seed=32, layer=1, most_errors=-1))
    assert "This is the only boundary" in Path(first["report"]).read_text()
    assert "Its verdict is not_supported" in result_of("promote", "strict", "--why", "please", code=1)["error"]
    second = result_of("run", write(tmp_path, weights, "strict", seed=32, layer=3))
    assert "2 different boundaries" in Path(second["report"]).read_text()


def test_it_is_audited_replayed_and_watched(study, weights):
    path, result = study
    audit = result_of("audit", path, "--replay")
    assert audit["heldout_reached_a_fit_or_choice"] is False
    assert [one["name"] for one in audit["replay"]] == ["The headline figure of `separation`", "separation"]
    assert result_of("promote", path, "--why", "good")["direction"] == result["separation"]["direction"]
    assert result_of("nightly", path)["nights"][0]["summary"] == "No input changed. The boundary holds."
    tiny.save(path.with_name("model"), planted.model(["w1", "w2"]))
    (failed,) = result_of("nightly", path, code=1)["nights"]
    assert failed["failures"][0].startswith("The share of errors went from")
    assert "its latest nightly run failed" in Path(result["report"]).read_text()
    assert result_of("audit", path)["passed"]
