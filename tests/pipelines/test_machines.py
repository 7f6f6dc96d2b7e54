"""Two machines with one store. Each has a home of its own, so neither sees the other's file locks."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import planted
import pytest

from trimtab.core.errors import Problem
from trimtab.pipelines import collecting
from trimtab.resources.home import Home
from trimtab.resources.registry import ModelRegistry
from trimtab.resources.run_resources import RunResources


@pytest.fixture
def machines(tmp_path):
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "trimtab.yaml").write_text(f"store: file://{tmp_path}/shared")
    return Home(tmp_path / "one"), Home(tmp_path / "two")


def test_gc_is_refused_while_another_machine_runs_a_study(machines, tmp_path, weights):
    one, two = machines
    with RunResources.open(one, "busy"):
        planted.built(planted.write_study(tmp_path, weights), one, "train_split")
        with pytest.raises(Problem, match="A run is in progress"):
            collecting.collect(two, delete=True)
        assert list(tmp_path.glob("shared/train_split/*/rows.parquet"))
    assert "train_split" in collecting.collect(two, delete=True)["kinds"]
    assert not list(tmp_path.glob("shared/train_split/*"))


def test_a_run_waits_for_gc_on_another_machine(machines, monkeypatch):
    one, two = machines
    events = []

    def run():
        with RunResources.open(one, "late"):
            events.append("the run began")

    def slow_garbage(_):
        runner.start()
        runner.join(0.5)
        events.append("gc ended")
        return []

    runner = threading.Thread(target=run)
    monkeypatch.setattr(collecting, "garbage", slow_garbage)
    collecting.collect(two, delete=True)
    runner.join()
    assert events == ["gc ended", "the run began"]


def test_a_dead_machines_lease_expires(machines, tmp_path):
    (lease := tmp_path / "shared/leases/run.dead").parent.mkdir(parents=True)
    lease.touch()
    with pytest.raises(Problem, match="A run is in progress"):
        collecting.collect(machines[0], delete=True)
    os.utime(lease, (time.time() - 121,) * 2)
    assert collecting.collect(machines[0], delete=True)["deleted"]
    assert not lease.exists()


def test_two_machines_register_one_version_of_each_direction(machines, tmp_path, weights, shared_home, monkeypatch):
    client, versions, both_have_looked = (
        ModelRegistry(shared_home).client,
        ModelRegistry._versions,
        threading.Barrier(2),
    )

    def looked_up(*arguments):
        found = versions(*arguments)
        with suppress(threading.BrokenBarrierError):  # The other machine cannot get here while this one holds the lock.
            both_have_looked.wait(1)
        return found

    directions = planted.built(planted.write_study(tmp_path, weights), machines[0], "directions").verified("directions")
    client.create_registered_model("at_once")
    client.create_experiment("at_once", (tmp_path / "artifacts").as_uri())
    monkeypatch.setattr(ModelRegistry, "client", client)
    monkeypatch.setattr(ModelRegistry, "_versions", looked_up)
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(
            lambda home: ModelRegistry(home).register("at_once", "directions", directions, {}), machines
        )
    assert first == second
    assert len(client.search_model_versions("name = 'at_once'")) == len(first) == 5
