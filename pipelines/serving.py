"""Serve Dagster's UI, and MLflow's beside it, on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

from trimtab.core.errors import BadInput
from trimtab.pipelines.instance import dagster_home
from trimtab.resources.home import Home
from trimtab.resources.registry import ModelRegistry

HOST = "127.0.0.1"


def _require_free(port: int, option: str) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise BadInput(f"Port {port} cannot be used ({error.strerror}). Choose another with {option}.") from error


def _stop(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
    process.wait()


def serve(home: Home, port: int, mlflow_port: int) -> int:
    """Serve until interrupted, and give Dagster's exit code."""
    _require_free(port, "--port")
    if not home.settings.mlflow:
        _require_free(mlflow_port, "--mlflow-port")
    registry = ModelRegistry(home)
    registry.client  # noqa: B018  Creates the database under the home's lock.
    environment = os.environ | {
        "TRIMTAB_HOME": str(home.root),
        "TRIMTAB_PORT": str(port),
        "TRIMTAB_MLFLOW_PORT": str(mlflow_port),
        "DAGSTER_HOME": str(dagster_home(home)),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
    }
    mlflow = ["mlflow", "server", "--backend-store-uri", registry.uri, "--no-serve-artifacts", "--workers", "1"]
    mlflow += ["--default-artifact-root", registry.artifacts.as_uri()]
    dagster = ["dagster", "dev", "--module-name", "trimtab.pipelines.definitions", "--log-level", "warning"]
    # SIGINT is set too, because importing polars installs a handler that lets the wait for Dagster go on.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with contextlib.ExitStack() as servers, (home.root / "mlflow-server.log").open("w") as log:

        def start(command: list[str], at: int, output: Any = None) -> subprocess.Popen[bytes]:
            arguments = [sys.executable, "-m", *command, "--host", HOST, "--port", str(at)]
            process = subprocess.Popen(
                arguments,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            servers.callback(_stop, process)
            return process

        if not home.settings.mlflow:
            start(mlflow, mlflow_port, log)
        try:
            return start(dagster, port).wait()
        except KeyboardInterrupt:
            return 0
