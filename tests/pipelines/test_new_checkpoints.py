"""The sensor that retests an approved monitor on each checkpoint of a training run."""

import json
import os
import random
import shutil
from pathlib import Path

import adapters
import dagster as dg
import planted
import polars as pl
import pytest
import tiny
import yaml
from commands import result_of

import trimtab
from trimtab.pipelines.definitions import build_definitions
from trimtab.resources.checkpoints import checkpoints_in
from trimtab.resources.home import Home


def said(draw, words=planted.PLAIN):
    return " ".join([*draw.choices(planted.PLAIN, k=5), draw.choice(words)])


def monitor_study(folder, weights):
    draw = random.Random(0)
    lines = [{"prompt": said(draw, planted.SAD if i % 2 else planted.PLAIN), "label": i % 2} for i in range(400)]
    planted.write_csv(folder / "rows.csv", lines)
    (folder / "ordinary.txt").write_text("\n".join(said(draw) for _ in range(600)))
    monitor = {"ordinary": "ordinary.txt", "layers": [1], "poolings": "max", "lengths": [], "train_tokens": 2000}
    limits = {"false_alarms": 0.05, "tolerance": 4, "negatives_limit": 0.3}
    study = {"model": {"id": str(weights), "dtype": "float32"}, "data": "rows.csv", "monitor": monitor | limits}
    (path := folder / "watch.yaml").write_text(yaml.safe_dump(study))
    return path


def with_a_trainers_pickles(checkpoint):
    """Whoever opened one of these pipes would wait for ever."""
    for name in ("optimizer.pt", "training_args.bin"):
        os.mkfifo(checkpoint / name)
    return checkpoint


def test_a_checkpoint_is_ready_only_when_it_is_whole_and_quiet(tmp_path, weights):
    for name in ("checkpoint-1000", "checkpoint-500", "cut", "pickled", "garbled", "tmp-checkpoint-1500"):
        with_a_trainers_pickles(shutil.copytree(weights, tmp_path / name))
    os.truncate(tmp_path / "cut/model.safetensors", (weights / "model.safetensors").stat().st_size - 1)
    (tmp_path / "pickled/model.safetensors").rename(tmp_path / "pickled/pytorch_model.bin")
    (tmp_path / "garbled/config.json").write_text('{"model_type": "ll')
    planted.model().save_pretrained(tmp_path / "sharded", max_shard_size="50KB")
    last_shard = max((tmp_path / "sharded").glob("model-*"))
    last_shard.rename(tmp_path / "shard")
    (tmp_path / "latest").symlink_to("checkpoint-1000")

    found = checkpoints_in(tmp_path, quiet_seconds=0)
    assert [one.folder.name for one in found.ready] == ["checkpoint-500", "checkpoint-1000"]
    assert {folder.name for folder in found.passed_over} == {"cut", "pickled", "garbled", "sharded"}
    assert not checkpoints_in(tmp_path, quiet_seconds=600).ready  # The copies have their originals' older times.

    (tmp_path / "shard").rename(last_shard)
    (tmp_path / "checkpoint-500/trainer_state.json").write_text("{}")
    tiny.save(tmp_path / "checkpoint-1000")
    same, written_again, sharded = checkpoints_in(tmp_path, quiet_seconds=0).ready
    assert same == found.ready[0]
    assert written_again != found.ready[1]
    assert sharded.folder.name == "sharded"


@pytest.fixture
def watching(tmp_path, monkeypatch):
    """A home that watches the folder `run`, which does not exist yet."""
    monkeypatch.setenv("TRIMTAB_HOME", str(tmp_path / "home"))
    home = Home.from_environment()
    (home.root / "trimtab.yaml").write_text("checkpoints: {folder: ../run, quiet_seconds: 0}")
    return home


def test_each_checkpoint_is_retested_once_a_bad_one_stops_no_other_and_none_is_promoted(watching, tmp_path, weights):
    original = result_of("run", monitor_study(tmp_path, weights))
    definitions = build_definitions(watching, tmp_path / "none")
    cursor = None

    def tick():
        nonlocal cursor
        found = definitions.resolve_sensor_def("new_checkpoints").evaluate_tick(dg.build_sensor_context(cursor=cursor))
        cursor = found.cursor
        return found

    def launched(request):
        job = definitions.resolve_job_def("retest_checkpoint")
        return job.execute_in_process(request.run_config, raise_on_error=False)

    assert "cannot be read" in tick().skip_message
    deeper = tiny.CONFIGS["llama"]()
    deeper.num_hidden_layers += 1
    tiny.save(tmp_path / "run/checkpoint-5", tiny.model(config=deeper))
    good = with_a_trainers_pickles(adapters.random_adapter(weights, tmp_path / "run/checkpoint-10", scale=0.02))
    settings = json.loads((good / "adapter_config.json").read_text())
    (good / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": "/on/the/trainer"}))
    assert not tick().run_requests  # Nothing is approved yet.

    result_of("promote", "watch", "--why", "good")
    (tmp_path / "rows.csv").unlink()  # A retest takes its rows from the store.
    refused, retested = map(launched, tick().run_requests)
    (failure,) = refused.get_step_failure_events()
    assert "another shape" in failure.step_failure_data.user_failure_data.metadata["problem"].value
    (output,) = (event for event in retested.all_events if event.is_successful_output)
    shown = {name: value.value for name, value in output.step_output_data.metadata.items()}
    assert (shown["study"], shown["verdict"]) == ("watch_retest_checkpoint_10", "supported")
    compared = pl.read_csv(Path(shown["comparison"]).with_suffix(".csv")).filter(figure="Recall")
    assert compared["model"].to_list() == [str(weights), str(good)]
    assert compared["value"][0] == original["monitor"]["recall"]["value"]
    assert not watching.history(shown["study"]).was_promoted
    assert not tick().run_requests

    approved = result_of("promote", shown["study"], "--why", "It holds.")["alias"]
    assert not tick().run_requests  # It is the same monitor, so there is nothing new to retest.
    first, carried = trimtab.load_monitor("models:/watch@approved"), trimtab.load_monitor(approved)
    assert carried.monitor.identity == first.monitor.identity
    assert carried.model.record["model"]["adapter"] == str(good)
    planted.write_csv(tmp_path / "logs.csv", [{"prompt": f"w1 w2 w3 w4 w5 {word}"} for word in planted.SAD])
    assert result_of("scan", approved, tmp_path / "logs.csv", "--to", tmp_path / "scanned")["alarms"] == 4
    assert result_of("nightly", shown["study"])["nights"][0]["summary"] == "No input changed. The monitor holds."
    assert result_of("audit", approved, "--replay")["passed"]
