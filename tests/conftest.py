"""Fixtures that all tests share, and the settings that keep the suite quick.

Heavy libraries are imported inside the fixtures. The process that hands tests out to the workers needs none of
them, and the workers wait for it.
"""

import copy
import gc
import json
import os
import shutil
import sqlite3
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from call_stack import call_with_room
from startup import sitecustomize

import trimtab  # noqa: F401  It turns off the telemetry of libraries, so it must be imported before them.

STARTUP = str(Path(sitecustomize.__file__).parent)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP, os.environ.get("PYTHONPATH")]))
SIMULATED = os.environ.get("TRIMTAB_TEST_DEVICE") == "simulated"


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Run the whole session with room for deep calls."""
    without_this_file = config.pluginmanager.subset_hook_caller("pytest_cmdline_main", [sys.modules[__name__]])
    return call_with_room(without_this_file, config=config)


def pytest_configure(config):
    """Give each worker one thread, since workers that each take every core slow one another many times over.

    The workers inherit the limit. A worker could not set its own, because a plug-in loads NumPy before this file.
    """
    if config.getoption("numprocesses", None):
        os.environ["OMP_NUM_THREADS"] = "1"
        os.environ["POLARS_MAX_THREADS"] = "1"
        os.environ["TOKENIZERS_PARALLELISM"] = "false"


@pytest.fixture(scope="session", autouse=True)
def without_waiting_for_the_disk():
    """For Dagster's and MLflow's databases in this process. The tests of crashes run other processes."""
    import sqlalchemy

    @sqlalchemy.event.listens_for(sqlalchemy.Engine, "connect")
    def never_sync(connection, _):
        if isinstance(connection, sqlite3.Connection):
            connection.execute("PRAGMA synchronous = OFF")


@pytest.fixture(autouse=True)
def libraries_out_of_the_collectors_way():
    """Each run collects garbage to free its model, and would walk the libraries' millions of objects to do so."""
    gc.freeze()
    gc.set_threshold(700, 10, 1000)  # As the command line does.


@pytest.fixture(scope="session", autouse=True)
def mlflow_database_created_once(tmp_path_factory):
    """MLflow takes a second to create its database, so each home gets a copy of one that was created once.

    Commands that run in a process of their own still create theirs.
    """
    from trimtab.core.files import drafted
    from trimtab.resources.database import Database

    create = Database._create
    empty = Database(tmp_path_factory.mktemp("mlflow"))

    def copy_the_empty_database(database):
        if not empty.path.exists():
            create(empty)
        with drafted(database.path) as draft:
            shutil.copyfile(empty.path, draft)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Database, "_create", copy_the_empty_database)
        yield


@pytest.fixture(scope="session", autouse=True)
def dagsters_databases_created_once(tmp_path_factory):
    """The same for Dagster's databases."""
    from trimtab.pipelines import instance

    create = instance._create_databases
    empty = tmp_path_factory.mktemp("dagster")

    def copy_the_empty_databases(folder):
        if not (empty / "history").exists():
            create(empty)
        shutil.copytree(empty, folder, dirs_exist_ok=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(instance, "_create_databases", copy_the_empty_databases)
        yield


@pytest.fixture(scope="session", autouse=True)
def migration_scripts_read_once():
    """Dagster imports its dozens of migration scripts anew for every database that it opens, only to name the last."""
    from alembic.script import ScriptDirectory

    read = ScriptDirectory.from_config
    directories = {}

    def read_once(config):
        location = config.get_main_option("script_location")
        if location not in directories:
            directories[location] = read(config)
        return directories[location]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ScriptDirectory, "from_config", staticmethod(read_once))
        yield


VALIDATED = {}


@pytest.fixture(scope="module", autouse=True)
def each_table_validated_once(request):
    """Many studies share their rows, so a suite's result on a table is remembered. The contracts' tests get none."""
    from trimtab.data_contracts import running

    validate = running._validated

    def validate_once(suite, table):
        key = (json.dumps(suite.to_json_dict()), str(table.schema), table.hash_rows().to_numpy().tobytes())
        if key not in VALIDATED:
            VALIDATED[key] = validate(suite, table)
        return copy.deepcopy(VALIDATED[key])

    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name != "data_contracts":
            patch.setattr(running, "_validated", validate_once)
        yield


@pytest.fixture(scope="session", autouse=True)
def exports_reloaded_in_forks():
    """Each export is checked in a new process. A fork gives one without the seconds that its imports would take."""
    import forks
    import numpy as np

    from trimtab.export.reloading import logprobs_here
    from trimtab.kinds.steer import exporting

    def reloaded(*job):
        return np.array(logprobs_here(*job) if SIMULATED else forks.result_of(logprobs_here, *job))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exporting, "logprobs_elsewhere", reloaded)
        yield


@pytest.fixture(scope="session", autouse=True)
def device():
    """The device that trimtab runs models on in the tests: CUDA where there is a card, and otherwise the CPU.

    TRIMTAB_TEST_DEVICE=simulated gives a stand-in for a card. The plain computations always run on the CPU.
    """
    import engines

    with ExitStack() as stack:
        if SIMULATED:
            import simulated_cuda

            stack.enter_context(simulated_cuda.install(stack.enter_context(pytest.MonkeyPatch.context())))
        yield engines.device()


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """The folder of the tiny model with a planted concept."""
    import planted
    import tiny

    return tiny.save(tmp_path_factory.mktemp("planted"), planted.model())


@pytest.fixture(scope="session")
def answering_model(tmp_path_factory):
    """The folder of a tiny model that answers prompts."""
    import answering
    import tiny

    return tiny.save(tmp_path_factory.mktemp("answering"), answering.model())


@pytest.fixture(scope="session", autouse=True)
def shared_home(tmp_path_factory):
    """The TRIMTAB_HOME of tests that need no empty one, so that they share what they have computed."""
    from trimtab.resources.home import Home

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIMTAB_HOME", str(tmp_path_factory.mktemp("home")))
        yield Home.from_environment()


@pytest.fixture
def home(tmp_path):
    """An empty home."""
    from trimtab.resources.home import Home

    (tmp_path / "home").mkdir()
    return Home(tmp_path / "home")


@pytest.fixture(scope="session")
def public():
    if not os.environ.get("TRIMTAB_PUBLIC_DATA"):
        pytest.skip("TRIMTAB_PUBLIC_DATA does not name a folder of the public data sets")
    return Path(os.environ["TRIMTAB_PUBLIC_DATA"])


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def pytest_runtest_setup(item):
    if SIMULATED and item.get_closest_marker("not_simulated"):
        pytest.skip("the simulated card has no kernels of its own, and other processes do not see it")


def pytest_collection_modifyitems(items):
    """The longest files start first and the quick ones come last, so that the workers end together."""
    longest = {"test_daemon_and_ui.py", "test_releases.py", "test_resilience.py"}
    slow = {"pipelines", "kinds", "stats", "methods", "graph"}
    items.sort(key=lambda item: (item.path.name not in longest, slow.isdisjoint(item.path.parts[-3:-1])))
