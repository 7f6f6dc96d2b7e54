import json
import random
import shutil
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import dagster as dg
import forks
import planted
import pytest
from commands import repeatable_part, result_of, started
from servers import wait_for

from trimtab.backends.exact import capture, scoring
from trimtab.pipelines.instance import dagster_home, open_instance
from trimtab.resources.home import Home
from trimtab.resources.registry import ModelRegistry
from trimtab.resources.run_resources import RunResources

WATCHING_SOCKETS = """
import json, sys
seen = set()
def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        seen.add(arguments[1][0])
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        seen.add(arguments[0])
    elif event == "pickle.find_class":
        seen.add("a pickle")
sys.addaudithook(watch)
from trimtab.pipelines.running import run_study
import socket
socket.getaddrinfo("127.0.0.1", 80)  # Shows that the watch works.
print(json.dumps({"result": run_study(sys.argv[1]), "seen": sorted(seen)}))
"""

HOLDING_THE_DEVICE = """
from trimtab.resources.home import Home
from trimtab.resources.run_resources import RunResources
with RunResources.open(Home.from_environment(), "a") as resources:
    resources.ctx.admit()
    input("admitted\\n")
"""


@pytest.fixture(scope="module")
def clean(tmp_path_factory, weights):
    """A study, its result on an empty home, and where it connected."""
    folder = tmp_path_factory.mktemp("clean")
    path, options = planted.write_study(folder, weights, planted.rows(200)), {"environment": {"PYTHONHASHSEED": "1"}}
    with started(
        sys.executable, "-c", WATCHING_SOCKETS, path, home=folder / "home", stdout=subprocess.PIPE, **options
    ) as run:
        found = json.loads(run.communicate()[0])
    result = {name: found["result"][name] for name in ("study", "verdict", "rules", "data", "tries", "tried", "steer")}
    return {
        "path": path,
        "result": result,
        "seen": found["seen"],
        "home": folder / "home",
    }


def artifacts_in(root):
    return len(list(root.glob("store/[!.]*/*/record.json")))


def assert_no_duplicates(root):
    client = ModelRegistry(Home(root)).client
    assert len(client.search_model_versions("name = 'study'")) == 5
    runs = client.search_runs([client.get_experiment_by_name("study").experiment_id])
    assert sorted((r.data.tags["kind"], r.info.status) for r in runs) == [
        ("directions", "FINISHED"),
        ("report", "FINISHED"),
    ]


def test_a_run_on_a_local_model_connects_to_nothing_and_unpickles_nothing(clean):
    assert clean["seen"] == ["127.0.0.1"]


def forked_run(clean, home):
    return forks.started(["run", clean["path"], "--json"], environment={"TRIMTAB_HOME": home.root})


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.reproduce) for seed in range(1, 21))])
def test_a_killed_run_finishes_on_rerun_with_the_same_result(clean, home, seed):
    """The run is killed a moment after it has made some share of its artifacts."""
    draw, total = random.Random(seed), artifacts_in(clean["home"])
    wanted = draw.randrange(total)
    with forked_run(clean, home):
        wait_for(lambda: artifacts_in(home.root) >= wanted, every=0.02)
        time.sleep(draw.uniform(0, 0.1))
    print(f"\nKilled with {artifacts_in(home.root)} of {total} artifacts")
    with forked_run(clean, home) as output:
        rerun = output()
    assert repeatable_part(rerun) == clean["result"]
    assert_no_duplicates(home.root)
    with open_instance(home) as instance:
        assert all(run.is_finished for run in instance.get_runs())
        assert instance.get_runs()[0].status == dg.DagsterRunStatus.SUCCESS


def test_four_first_runs_at_once_all_succeed_with_the_same_keys_whatever_the_hash_seed(clean, home):
    with ExitStack() as stack:
        outputs = [stack.enter_context(forked_run(clean, home)) for _ in range(4)]
        assert [repeatable_part(output()) for output in outputs] == [clean["result"]] * 4
    assert_no_duplicates(home.root)
    keys = [{path.name for path in root.glob("store/[a-q]*/*")} for root in (home.root, clean["home"])]
    assert keys[0] == keys[1]


@pytest.mark.parametrize(
    ("module", "job", "stage"), [(capture, "capture", "activation_shard"), (scoring, "divergence", "edit_kl")]
)
def test_a_rerun_does_only_the_shards_and_candidates_that_are_left(
    tmp_path, weights, home, monkeypatch, module, job, stage
):
    path, calls, real = (
        planted.write_study(tmp_path, weights, steer={"strengths": [0.2, 0.4]}),
        [],
        getattr(module, job),
    )

    def crashing_once(*arguments):
        calls.append(job)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(module, job, crashing_once)
    with pytest.raises(KeyboardInterrupt):
        planted.built(path, home, "sweep")
    assert len(list(home.store.root.glob(f"{stage}/*"))) == 2
    planted.built(path, home, "sweep")
    assert len(calls) == len(list(home.store.root.glob(f"{stage}/*"))) + 1


def test_the_device_admits_one_run_at_a_time_and_a_dead_run_frees_it(home):
    admitted, waiting = threading.Event(), threading.Event()

    def second_run():
        with RunResources.open(home, "b") as resources:
            resources.ctx.progress.listener = lambda *_: waiting.set()
            resources.ctx.admit()
            admitted.set()

    with started(
        sys.executable, "-c", HOLDING_THE_DEVICE, home=home.root, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as first:
        first.stdout.readline()
        threading.Thread(target=second_run, daemon=True).start()
        assert waiting.wait(30)
        assert not admitted.is_set()
    assert admitted.wait(30)


def test_a_models_own_code_runs_only_if_the_study_asks(tmp_path, weights):
    folder = shutil.copytree(weights, tmp_path / "m")
    (folder / "custom.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w')\nimport transformers\nclass Own(transformers.LlamaConfig): pass\n"
        "class OwnModel(transformers.LlamaForCausalLM): config_class = Own\n"
    )
    config = json.loads((folder / "config.json").read_text())
    classes = {"AutoConfig": "custom.Own", "AutoModelForCausalLM": "custom.OwnModel"}
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": classes}))
    assert result_of("run", planted.write_study(tmp_path, folder))["verdict"] == "supported"
    assert not (tmp_path / "ran").exists()
    model = {"id": str(folder), "trust_remote_code": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
        planted.built(planted.write_study(tmp_path, folder, model=model), Home.from_environment(), "model")
    assert (tmp_path / "ran").exists()


def test_dagster_itself_reads_the_events_of_an_instance_that_is_still_open(home):
    with open_instance(home) as ours:
        ours.report_runless_asset_event(dg.AssetMaterialization("made"))
        with dg.DagsterInstance.from_config(str(dagster_home(home))) as dagsters:
            assert dagsters.get_asset_keys() == [dg.AssetKey("made")]


def test_the_storage_that_a_user_names_in_dagster_yaml_is_used(home, tmp_path):
    with (dagster_home(home) / "dagster.yaml").open("a") as file:
        file.write(f"storage: {{sqlite: {{base_dir: '{tmp_path / 'elsewhere'}'}}}}\n")
    with open_instance(home) as instance:
        instance.report_runless_asset_event(dg.AssetMaterialization("made"))
    with dg.DagsterInstance.local_temp(str(tmp_path / "elsewhere")) as elsewhere:
        assert elsewhere.get_asset_keys() == [dg.AssetKey("made")]


def test_an_open_instance_sees_what_others_write_after_a_query_that_it_read_only_in_part(home):
    with open_instance(home) as ours, open_instance(home) as theirs:
        for name in ("a", "b", "c"):
            ours.report_runless_asset_event(dg.AssetMaterialization(name))
        with ours.event_log_storage.index_connection() as connection:
            unfinished = connection.exec_driver_sql("SELECT id FROM event_logs")
            assert unfinished.fetchone()
        theirs.report_runless_asset_event(dg.AssetMaterialization("theirs"))
        assert dg.AssetKey("theirs") in ours.get_asset_keys()
        ours.report_runless_asset_event(dg.AssetMaterialization("ours"))
        assert dg.AssetKey("ours") in theirs.get_asset_keys()
