"""Ctrl-C, a full disk and a home that cannot be written to each give one sentence."""

import errno
import os
import signal
import sqlite3
import subprocess
import sys
import time

import dagster as dg
import planted
import pytest
from commands import started, trimtab
from dagster._core.storage.runs import SqlRunStorage

from trimtab.core.storage import Storage
from trimtab.pipelines.instance import open_instance
from trimtab.resources import home as home_module
from trimtab.resources.registry import ModelRegistry
from trimtab.stages import sets


def told(path, code):
    done = trimtab("run", path)
    assert done.exit_code == code, done.output
    assert "Traceback" not in done.output
    assert "Stack Trace" not in done.output
    return done.stderr.splitlines()[-1]


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def test_ctrl_c_ends_the_run_with_a_sentence(tmp_path, weights, shared_home, monkeypatch):
    monkeypatch.setattr(sets, "take", lambda *_, **__: signal.raise_signal(signal.SIGINT))
    assert told(planted.write_study(tmp_path, weights, planted.rows(seed=130), name="stopped"), 130).startswith(
        "Error: Interrupted."
    )
    with open_instance(shared_home) as instance:
        (run,) = instance.get_runs(dg.RunsFilter(job_name="run_stopped"))
    assert run.is_finished


FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
SQLITE_FULL = sqlite3.OperationalError("database or disk is full")


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [(Storage, "write", FULL), (SqlRunStorage, "add_run", SQLITE_FULL), (ModelRegistry, "_versions", SQLITE_FULL)],
    ids=["ledger", "dagster", "mlflow"],
)
def test_a_full_disk_is_named_wherever_it_is_met(tmp_path, weights, monkeypatch, owner, name, error):
    monkeypatch.setattr(owner, name, raising(error))
    assert told(planted.write_study(tmp_path, weights, name="full"), 1).startswith("Error: The disk is full")


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES])
def test_a_home_that_cannot_be_written_to_is_named(tmp_path, weights, shared_home, monkeypatch, number):
    """The tests may run as root, whom no permission stops."""
    error = OSError(number, os.strerror(number), str(shared_home.root / "locks"))
    monkeypatch.setattr(home_module, "FileLock", raising(error))
    message = told(planted.write_study(tmp_path, weights, name="read_only"), 2)
    assert message.startswith(f"Error: trimtab cannot write to {shared_home.root}.")


WAITING_FOR_A_PROMPT = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
import polars
from trimtab.pipelines import terminal
for turn in terminal.turns():
    print(turn, flush=True)
"""


def test_ctrl_c_ends_a_chat_that_waits_for_a_prompt():
    with started(sys.executable, "-c", WAITING_FOR_A_PROMPT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        os.write(process.stdin.fileno(), b"Hello\n")
        assert process.stdout.readline() == b"Hello\n"
        time.sleep(1)  # The signal must come while it waits for the next prompt.
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=30) == 0
