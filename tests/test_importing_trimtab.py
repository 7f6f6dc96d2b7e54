"""Importing trimtab leaves the program that imports it as it was."""

import json
import os
import subprocess
import sys

PROGRAM = """
import importlib.util, json, logging, os, pickle, pkgutil, random, sys
import numpy, torch
import rich.style  # Its own import draws one number from `random`. The command line imports it.

def random_state():
    return pickle.dumps([random.getstate(), numpy.random.get_state(), torch.get_rng_state().tolist()])

def recording(filterer, log_filter, add=logging.Filterer.addFilter):
    filters_added_by.append(sys._getframe(1).f_globals["__name__"])
    add(filterer, log_filter)

state, environment, filters_added_by = random_state(), dict(os.environ), []
logging.Filterer.addFilter = recording

import trimtab
# An editable install keeps these four outside the package's folder, where they would not be found.
for name in ("trimtab", "trimtab.assets", "trimtab.data_contracts", "trimtab.pipelines", "trimtab.resources"):
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, name + "."):
        needs_the_cluster_extra = module.name == "trimtab.pipelines.celery_executor"
        if not needs_the_cluster_extra or importlib.util.find_spec("dagster_celery"):
            importlib.import_module(module.name)
for name in trimtab.__all__:
    getattr(trimtab, name)

print(json.dumps({
    "imported": "trimtab.model.loading" in sys.modules and "trimtab.pipelines.definitions" in sys.modules,
    "same random state": random_state() == state,
    "log filters": [name for name in filters_added_by if name.startswith("trimtab")],
    "overwritten": [name for name, value in environment.items() if os.environ.get(name) != value],
    "telemetry": {name: os.environ.get(name) for name in sys.argv[1:]},
}))
"""
TELEMETRY_OFF = {
    "DAGSTER_DISABLE_TELEMETRY": "1",
    "GX_ANALYTICS_ENABLED": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


def test_no_module_changes_random_state_log_filters_or_the_programs_environment():
    # These are other spellings of "off", so that nothing calls home during the test.
    hosts = {"HF_HUB_DISABLE_TELEMETRY": "yes", "MLFLOW_DISABLE_TELEMETRY": "1", "LRU_CACHE_CAPACITY": "7"}
    environment = {name: value for name, value in os.environ.items() if name not in TELEMETRY_OFF} | hosts
    environment.pop("_RJEM_MALLOC_CONF", None)  # polars has set it in this process, and extends it at each import.
    expected = TELEMETRY_OFF | hosts
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, *expected], env=environment, text=True)
    assert json.loads(printed) == {
        "imported": True,
        "same random state": True,
        "log filters": [],
        "overwritten": [],
        "telemetry": expected,
    }
