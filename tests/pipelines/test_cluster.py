"""A study across two Celery workers, with Postgres, Redis, an MLflow server and an S3-compatible store on loopback.

The client and each worker have a home of their own, as separate machines would.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import dagster as dg
import planted
import pytest
import yaml
from commands import TRIMTAB, finished, running, started
from servers import answers, free_port, wait_for

from trimtab.core.errors import Problem
from trimtab.pipelines.collecting import collect
from trimtab.pipelines.instance import dagster_home, open_instance
from trimtab.resources.home import Home

pytestmark = pytest.mark.cluster

HOST = "127.0.0.1"
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def postgres(stack):
    port, folder = free_port(), stack.enter_context(tempfile.TemporaryDirectory())
    user = {"user": "nobody"} if os.geteuid() == 0 else {}  # Postgres refuses to run as root.
    if user:
        shutil.chown(folder, "nobody")
    subprocess.run(["initdb", "-U", "trimtab", "-A", "trust", folder], check=True, cwd=folder, **user, **QUIET)
    stack.enter_context(
        started("postgres", "-D", folder, "-h", HOST, "-p", port, "-k", folder, stop=signal.SIGQUIT, **user, **QUIET)
    )
    wait_for(lambda: subprocess.run(["pg_isready", "-h", HOST, "-p", str(port)], **QUIET).returncode == 0)
    return f"postgresql+psycopg2://trimtab@{HOST}:{port}/postgres"


def s3(stack, folder):
    import s3fs

    ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
    flags = [f"-{name}.port={port}" for name, port in ports.items()]
    flags += [f"-{name}.port.grpc={free_port()}" for name in ports]
    command = ["weed", "server", "-s3", f"-dir={folder}", f"-ip={HOST}", f"-ip.bind={HOST}", "-volume.max=100"]
    environment = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
    environment["AWS_ENDPOINT_URL"] = f"http://{HOST}:{ports['s3']}"
    flags += ["-master.volumeSizeLimitMB=64", "-master.telemetry=false", "-s3.port.iceberg=0"]
    stack.enter_context(started(*command, *flags, environment=environment, cwd=folder, **QUIET))

    def bucket():
        with suppress(Exception):
            system = s3fs.S3FileSystem(key="test", secret="test", endpoint_url=environment["AWS_ENDPOINT_URL"])
            system.makedirs("trimtab", exist_ok=True)
            system.pipe_file("trimtab/ready", b"yes")
            return True

    wait_for(bucket)
    return environment


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if missing := [name for name in ("postgres", "redis-server", "weed") if not shutil.which(name)]:
        pytest.fail(
            f"{', '.join(missing)} must be on the PATH. conda-forge has postgresql, redis-server and seaweedfs."
        )
    folder = tmp_path_factory.mktemp("cluster")
    with ExitStack() as stack:
        database, environment = postgres(stack), s3(stack, tmp_path_factory.mktemp("s3"))
        redis, mlflow = free_port(), free_port()
        stack.enter_context(started("redis-server", "--bind", HOST, "--port", redis, "--save", "", **QUIET))
        server = [sys.executable, "-m", "mlflow", "server", "--host", HOST, "--port", mlflow, "--workers", 1]
        server += ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
        variables = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        stack.enter_context(started(*server, environment=variables, cwd=folder, **QUIET))
        wait_for(lambda: answers(f"http://{HOST}:{mlflow}/health"))
        celery = {"broker": f"redis://{HOST}:{redis}/0", "redeliver_after": 120}
        settings = {"store": "s3://trimtab/store", "mlflow": f"http://{HOST}:{mlflow}", "celery": celery}
        for name in ("client", "one", "two"):
            (folder / name).mkdir()
            (folder / name / "trimtab.yaml").write_text(yaml.safe_dump(settings))
        with (dagster_home(Home(folder / "client")) / "dagster.yaml").open("a") as file:
            yaml.safe_dump({"storage": {"postgres": {"postgres_url": database}}}, file)
        instance = stack.enter_context(open_instance(Home(folder / "client")))
        workers = {}
        for name in ("one", "two"):
            command = (TRIMTAB, "worker", "--queue", "gpu", "--queue", "cpu", "--name", f"{name}@test")
            options = {"home": folder / name, "environment": environment | {"OMP_NUM_THREADS": "1"}}
            workers[name] = stack.enter_context(started(*command, stdout=subprocess.DEVNULL, **options))
        yield SimpleNamespace(home=folder / "client", environment=environment, instance=instance, workers=workers)


def placements(instance, study):
    """Step and worker, in order."""
    runs = instance.get_runs(dg.RunsFilter(job_name=f"run_{study}"))
    events = [e.dagster_event for run in runs for e in instance.all_logs(run.run_id, dg.DagsterEventType.ENGINE_EVENT)]
    told = [(event.step_key, event.engine_event_data.metadata.get("Celery worker")) for event in events]
    return [(step.removeprefix(f"{study}__"), worker.value.partition("@")[0]) for step, worker in told if worker]


def embedded(path, home):
    with running(path, home.root, environment={"OMP_NUM_THREADS": "1"}) as run:
        return finished(run)


def test_two_workers_reach_the_embedded_result(cluster, tmp_path, weights, home):
    path = planted.write_study(tmp_path, weights, name="whole")
    with running(path, cluster.home, environment=cluster.environment) as run:
        assert finished(run) == embedded(path, home)
    print(placed := dict(placements(cluster.instance, "whole")))
    for step in ("activations", "sweep"):
        assert {placed[f"{step}_shard_1"], placed[f"{step}_shard_2"]} == {"one", "two"}
    assert list(Path(cluster.home).glob("store/report/*/report.html"))
    with started(TRIMTAB, "audit", "whole", home=cluster.home, environment=cluster.environment) as audit:
        assert audit.wait() == 0


def test_gc_on_another_machine_is_refused_from_a_runs_first_step_to_its_last(cluster, tmp_path, weights, monkeypatch):
    for name, value in cluster.environment.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "other").mkdir()
    other = Home(Path(shutil.copy(cluster.home / "trimtab.yaml", tmp_path / "other")).parent)
    path = planted.write_study(tmp_path, weights, planted.rows(seed=2), name="guarded")
    with running(path, cluster.home, environment=cluster.environment) as run:
        wait_for(lambda: placements(cluster.instance, "guarded"))
        refusals = 0
        while "report" not in dict(placements(cluster.instance, "guarded")):
            with pytest.raises(Problem, match="A run is in progress"):
                collect(other, delete=True)
            refusals += 1
            time.sleep(1)
        assert finished(run)["verdict"] == "supported"
    assert refusals > 10
    assert collect(other, delete=True)["bytes"] > 0


def test_two_workers_divide_a_neuron_sweep(cluster, tmp_path, weights, home):
    planted.write_csv(tmp_path / "prompts.csv", [{"prompt": row["prompt"]} for row in planted.rows(40)])
    neurons = {"blocks": [1], "tokens": 6, "random": 96, "survey": None}
    study = {"model": {"id": str(weights), "dtype": "float32"}, "prompts": "prompts.csv", "neurons": neurons}
    (path := tmp_path / "swept.yaml").write_text(yaml.safe_dump(study))
    with running(path, cluster.home, environment=cluster.environment) as run:
        assert finished(run) == embedded(path, home)
    placed = dict(placements(cluster.instance, "swept"))
    assert {placed["neuron_sweep_shard_1"], placed["neuron_sweep_shard_2"]} == {"one", "two"}


def test_the_run_gets_there_after_a_worker_is_killed_mid_step(cluster, tmp_path, weights, home):
    path = planted.write_study(tmp_path, weights, planted.rows(seed=1), name="hurt")
    with running(path, cluster.home, environment=cluster.environment) as run:
        victim = wait_for(lambda: dict(placements(cluster.instance, "hurt")).get("sweep_shard_1"), 900)
        wait_for(lambda: list((cluster.home.with_name(victim) / "store/.drafts").glob("*/new")))
        os.killpg(cluster.workers[victim].pid, signal.SIGKILL)
        assert finished(run) == embedded(path, home)
    takers = [worker for step, worker in placements(cluster.instance, "hurt") if step == "sweep_shard_1"]
    assert takers == [victim, ({"one", "two"} - {victim}).pop()]
