"""Serve the overview, Dagster's UI and MLflow's UI on loopback."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import uvicorn

from trimtab.core.errors import BadInput
from trimtab.pipelines.instance import dagster_home
from trimtab.pipelines.ui.app import create_app
from trimtab.pipelines.ui.stored_links import update_stored_links
from trimtab.resources.addresses import HOST, Ports, on_loopback
from trimtab.resources.home import Home
from trimtab.resources.registry import ModelRegistry

_DAGSTER = [
    *("-W", "ignore:Function `dev_command` is superseded"),  # Its successor, `dg dev`, is in another package.
    *("-m", "dagster", "dev", "--module-name", "trimtab.pipelines.definitions", "--log-level", "warning"),
]
_ANY_FREE_PORT = 0


def _listening(port: int, option: str) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise BadInput(f"Port {port} cannot be used ({reason}). Choose another with {option}.") from error


def _overviews_socket(home: Home, port: int | None, dagster_port: int, mlflow_port: int) -> socket.socket:
    """Check the other two ports, and listen on the overview's.

    If no port is given and the default is taken, as by the UI of another home, any free one will do.
    """
    with ExitStack() as held:  # While these are held, no two servers can get the same port.
        held.enter_context(_listening(dagster_port, "--port"))
        if not home.settings.mlflow:
            held.enter_context(_listening(mlflow_port, "--mlflow-port"))
        if port is None:
            for usual in (Ports().overview, Ports.last_used(home.root).overview):
                with suppress(OSError):
                    return socket.create_server((HOST, usual))
        return _listening(port or _ANY_FREE_PORT, "--overview-port")


@contextmanager
def serving_overview(home: Home, listening: socket.socket) -> Iterator[None]:
    """Serve the overview from a thread of this process until the block ends."""
    server = uvicorn.Server(uvicorn.Config(create_app(home), log_level="warning", timeout_graceful_shutdown=5))
    thread = threading.Thread(target=server.run, args=[[listening]], daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def _started(
    arguments: list[str], port: int, environment: dict[str, str], log: IO[str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """A server in a Python process of its own. It is stopped, with all that it has started, when the block ends."""
    process = subprocess.Popen(
        [sys.executable, *arguments, "--host", HOST, "--port", str(port)],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait()


def _mlflow(registry: ModelRegistry) -> list[str]:
    return [
        *("-m", "mlflow", "server", "--backend-store-uri", registry.uri, "--no-serve-artifacts", "--workers", "1"),
        *("--default-artifact-root", registry.artifacts.as_uri()),
    ]


def _announcement(home: Home, ports: Ports) -> str:
    lines = [
        f"Overview: {on_loopback(ports.overview)}",
        f"Dagster:  {on_loopback(ports.dagster)}/asset-groups",
        f"MLflow:   {home.addresses.mlflow}",
        "Dagster and MLflow take a moment to start. Ctrl-C stops them all.",
    ]
    return "\n".join(lines)


def serve(home: Home, port: int, mlflow_port: int, overview_port: int | None, say: Callable[[str], None]) -> int:
    """Serve until interrupted, and give Dagster's exit code."""
    with ExitStack() as servers:
        listening = servers.enter_context(_overviews_socket(home, overview_port, port, mlflow_port))
        ports = Ports(overview=listening.getsockname()[1], dagster=port, mlflow=mlflow_port)
        ports.remember(home.root)  # For the links that later commands write.
        os.environ.update(ports.environment)  # These hold for this UI and its runs, even if another UI starts later.
        servers.enter_context(serving_overview(home, listening))
        say(_announcement(home, ports))

        registry = ModelRegistry(home)
        registry.client  # noqa: B018  Creates the database under the home's lock.
        environment = os.environ | {
            "TRIMTAB_HOME": str(home.root),
            "DAGSTER_HOME": str(dagster_home(home)),
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
        }
        # SIGINT is set too, because importing polars installs a handler that lets the wait for Dagster go on.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.default_int_handler)
        try:
            if not home.settings.mlflow:
                log = servers.enter_context((home.root / "mlflow-server.log").open("w"))
                servers.enter_context(_started(_mlflow(registry), ports.mlflow, environment, log))
            dagster = servers.enter_context(_started(_DAGSTER, ports.dagster, environment))
            update_stored_links(home, warn=say)
            return dagster.wait()
        except KeyboardInterrupt:
            return 0
