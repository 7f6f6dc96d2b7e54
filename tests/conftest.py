import gc
import os
import sqlite3
from pathlib import Path

import planted
import pytest
import sqlalchemy
import tiny
import torch

from trimtab.resources.home import Home

gc.set_threshold(700, 10, 1000)  # As the command line does.

if "PYTEST_XDIST_WORKER" in os.environ:  # Workers that each take every core slow one another many times over.
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


@sqlalchemy.event.listens_for(sqlalchemy.Engine, "connect")
def without_waiting_for_the_disk(connection, _):
    """For Dagster's and MLflow's databases in this process. The tests of crashes run others."""
    if isinstance(connection, sqlite3.Connection):
        connection.execute("PRAGMA synchronous = OFF")


@pytest.fixture(autouse=True)
def libraries_out_of_the_collectors_way():
    """Each run collects garbage to free its model, and would walk the libraries' millions of objects to do so."""
    gc.freeze()


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("planted"), planted.model())


@pytest.fixture(scope="session", autouse=True)
def shared_home(tmp_path_factory):
    """The TRIMTAB_HOME of tests that need no empty one, since MLflow takes seconds to create its database."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIMTAB_HOME", str(tmp_path_factory.mktemp("home")))
        yield Home.from_environment()


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return Home(tmp_path / "home")


@pytest.fixture(scope="session")
def public():
    if not os.environ.get("TRIMTAB_PUBLIC_DATA"):
        pytest.skip("TRIMTAB_PUBLIC_DATA does not name a folder of the public data sets")
    return Path(os.environ["TRIMTAB_PUBLIC_DATA"])


@pytest.fixture(scope="module")
def browser():
    from shutil import which

    from playwright.sync_api import sync_playwright

    if not (chromium := which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def pytest_collection_modifyitems(items):
    """The daemon's tests mostly wait, so they start first. Quick ones come last, so that the workers end together."""
    slow = ("pipelines", "stages", "stats", "methods")
    items.sort(key=lambda item: (item.path.name != "test_daemon_and_ui.py", item.path.parent.name not in slow))
