"""`trimtab serve`: put a chat server together, and run it until it is told to stop."""

import gc
import logging
import signal
import socket
from collections.abc import Callable
from pathlib import Path

import uvicorn

from trimtab.core.errors import BadInput, Problem
from trimtab.serve.app import create_app
from trimtab.serve.call import ReplySource
from trimtab.serve.conversation_log import ConversationLog
from trimtab.serve.exchange import Service
from trimtab.serve.following import DeploymentSource, Followed
from trimtab.serve.guards import is_loopback
from trimtab.serve.local import LocalReplies
from trimtab.serve.metrics import Metrics
from trimtab.serve.settings import ServerSettings
from trimtab.serve.upstream import UpstreamReplies
from trimtab.serve.upstream_client import UpstreamClient

_SECONDS_TO_FINISH = 60
"""How long the replies that are under way may go on, once the server has been told to stop."""


def check_arguments(target: str | None, monitor: str | None, upstream: str | None, on_alarm: str) -> None:
    """Refuse arguments that do not go together."""
    if upstream and target:
        raise BadInput(
            "An upstream writes the replies itself, so no edit can be put on them here. Leave TARGET out, and to edit "
            "the upstream's model use `trimtab export`."
        )
    if not monitor and (upstream or on_alarm == "stop"):
        raise BadInput(f"`{'--upstream' if upstream else '--on-alarm stop'}` needs a `--monitor`.")
    if not (target or monitor):
        raise BadInput("Name an edit to serve, a `--monitor`, or both.")


def _unusable(host: str, port: int, error: OSError) -> Problem:
    return Problem(f"Port {port} of {host} cannot be used: {error.strerror}. Choose another `--port` or `--host`.")


def bound_socket(host: str, port: int, api_key: str | None) -> socket.socket:
    """Take the port before any weights are loaded. Connections are refused until the server is ready."""
    if not (api_key or is_loopback(host)):
        raise BadInput(f"Other machines could reach {host}, so the server needs a key. Put one in TRIMTAB_API_KEY.")
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise _unusable(host, port, error) from None
    return listener


def service_for(
    deployments: DeploymentSource,
    settings: ServerSettings,
    upstream: UpstreamClient | None = None,
    log: Path | None = None,
) -> Service:
    """Load what is served."""
    conversations = ConversationLog(log) if log else None
    followed = Followed(deployments)
    source: ReplySource = UpstreamReplies(upstream, settings) if upstream else LocalReplies(settings)
    return Service(settings, followed, source, Metrics(), conversations)


def server_for(service: Service) -> uvicorn.Server:
    """It keeps no log of who has called."""
    config = uvicorn.Config(
        create_app(service),
        log_level="warning",
        access_log=False,
        ws="none",
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )
    return uvicorn.Server(config)


def _description(service: Service, listener: socket.socket) -> str:
    deployment = service.followed.current
    host, port = listener.getsockname()[:2]
    lines = [f"Serving {deployment.version} at http://{f'[{host}]' if ':' in host else host}:{port}/v1"]
    if monitor := deployment.monitor:
        action = "ends the reply" if service.settings.on_alarm == "stop" else "flags the reply"
        lines.append(f"The monitor {monitor.name} reads layer {monitor.rule.layer}. An alarm {action}.")
    return "\n".join([*lines, "Ctrl-C stops it."])


def run(service: Service, listener: socket.socket, tell: Callable[[str], None]) -> None:
    """Serve until SIGINT or SIGTERM, and then finish the replies that are under way."""
    try:
        listener.listen()
    except OSError as error:  # Two servers that start together can both bind a port, and only one can listen on it.
        host, port = listener.getsockname()[:2]
        raise _unusable(host, port, error) from None
    log = logging.getLogger("trimtab.serve")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    server = server_for(service)
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again once it has shut down.
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    gc.freeze()  # The libraries' objects last, so a full collection need not walk them.
    gc.set_threshold(700, 10, 10)
    tell(_description(service, listener))
    server.run([listener])
