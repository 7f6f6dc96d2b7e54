"""The command line, as tests call it."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from typer.testing import CliRunner

from trimtab.pipelines.cli import app

TRIMTAB = Path(sys.executable).with_name("trimtab")


def trimtab(*arguments, input=None):
    """In this process, which has paid for its imports already."""
    return CliRunner().invoke(app, list(map(str, arguments)), input, catch_exceptions=False)


def result_of(*arguments, code=0):
    done = trimtab(*arguments, "--json")
    assert done.exit_code == code, done.output
    return json.loads(done.stdout)


@contextmanager
def started(*command, home=None, environment=(), stop=signal.SIGKILL, **options):
    """A process in a group of its own, which is gone afterwards."""
    variables = os.environ | dict(environment) | ({"TRIMTAB_HOME": str(home)} if home else {})
    options = {"env": variables, "start_new_session": True, "stdin": subprocess.DEVNULL, **options}
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, stop)


def running(study, home, **options):
    return started(TRIMTAB, "run", study, "--json", home=home, stdout=subprocess.PIPE, **options)


def repeatable_part(output):
    """The part of a run's JSON output that must be the same however the run went."""
    return {name: value for name, value in json.loads(output).items() if name not in ("report", "forward_tokens")}


def finished(process):
    """Wait for a run to succeed, and return the repeatable part of its result."""
    output = process.communicate(timeout=1500)[0]
    assert process.returncode == 0, output
    return repeatable_part(output)
