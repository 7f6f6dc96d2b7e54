import os
import shutil

import dagster as dg
import planted
import pytest
import tiny

from trimtab.assets.factory import RESOURCE_KEY, study_definitions
from trimtab.pipelines.definitions import build_definitions
from trimtab.resources.run_resources import RunResources
from trimtab.study.loading import load_study


def keys(run):
    return {asset.name: run.verified(asset).key for asset in run.upstream("verdict")}


def recomputed(before, after):
    return {name for name in after if before[name] != after[name]}


def test_nothing_held_out_is_upstream_of_the_choice_or_its_placebos(home, tmp_path):
    graph = build_definitions(home, tmp_path).resolve_asset_graph()

    def above(name):
        return {key.path[1] for key in dg.AssetSelection.assets(["refusal", name]).upstream().resolve(graph)}

    assert above("choice") == {
        *("model", "contrast_set", "neutral_set", "train_split", "select_split", "neutral_select"),
        *("activations", "directions", "behaviour_measure", "answering_rule", "sweep", "choice"),
    }
    assert above("placebos") == above("choice") | {"placebos"}
    assert {"heldout_split", "neutral_heldout"} <= above("verdict")


def test_a_change_recomputes_what_depends_on_it_and_no_more(tmp_path, weights, home):
    lines = [line | {"split": ("train", "select", "heldout")[i % 3]} for i, line in enumerate(planted.rows(150))]

    def run(**steer):
        return planted.built(planted.write_study(tmp_path, weights, lines, steer=steer), home)

    first = keys(run())
    assert run().ctx.progress.forward_tokens == 0
    budget = recomputed(first, keys(run(kl_budget=0.05)))
    assert {"sweep", "choice", "verdict"} <= budget
    assert not budget & {"activations", "directions"}
    lines[2]["prompt"] += " w1"
    heldout_row = recomputed(first, second := keys(run()))
    assert {"heldout_outputs", "verdict"} <= heldout_row
    assert not heldout_row & {"activations", "directions", "sweep", "choice", "placebos"}
    lines[0]["prompt"] += " w1"
    assert {"activations", "directions", "sweep", "choice", "verdict"} <= recomputed(second, keys(run()))


@pytest.mark.parametrize("file", ["pairs.csv", "m/model.safetensors"])
def test_one_changed_byte_at_the_same_size_and_time_recomputes(tmp_path, weights, home, file):
    lines = [{**planted.rows(1)[0], "prompt": "w1 w1", "split": "train"}]
    lines = [line | {"split": ("train", "select", "heldout")[i % 3]} for i, line in enumerate(planted.rows(30))] + lines
    path = planted.write_study(tmp_path, shutil.copytree(weights, tmp_path / "m"), lines)
    before = planted.built(path, home, "activations").verified("activations").key
    content, stamp = (tmp_path / file).read_bytes(), (tmp_path / file).stat()
    edited = content.replace(b"\nw1 w1,", b"\nw1 w2,") if file.endswith("csv") else content[:-4] + b"\1" + content[-3:]
    (tmp_path / file).write_bytes(edited)
    os.utime(tmp_path / file, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert planted.built(path, home, "activations").verified("activations").key != before


def test_a_later_run_cannot_build_on_data_that_failed(tmp_path, weights, home):
    def materialize(*names):
        bound = dg.Definitions(resources={RESOURCE_KEY: RunResources.at(home)})
        job = dg.Definitions.merge(study_definitions(load_study(path)), bound).resolve_job_def("run_study")
        selection = [dg.AssetKey(["study", name]) for name in names]
        return job.execute_in_process(asset_selection=selection, raise_on_error=False)

    lines = planted.rows(60)
    path = planted.write_study(tmp_path, weights, lines)
    assert materialize("model", "contrast_set", "train_split").success
    lines[0]["positive"] = ""
    planted.write_study(tmp_path, weights, lines)
    (failure,) = materialize("activations").get_step_failure_events()
    assert "no text is empty" in failure.step_failure_data.user_failure_data.metadata["problem"].value


def test_activations_are_sharded_and_hold_one_vector_per_example_and_site(tmp_path, weights, home):
    path = planted.write_study(tmp_path, weights, read={"pool": "last", "tokens": 2})
    cached = planted.built(path, home, "activations").verified("activations")
    shards = [shard.folder / "activations.safetensors" for shard in cached.shards]
    values = cached.facts["examples"] * (tiny.DEPTH + 1) * 2 * tiny.WIDTH
    assert len(shards) > 1
    assert sum(shard.stat().st_size for shard in shards) == pytest.approx(4 * values, rel=0.05)
