"""The link role: SuperLink behind TLS and `AuthMiddleware`."""

import asyncio
import logging
import math
import socket
from pathlib import Path
from typing import TYPE_CHECKING

import uvicorn

from fedgap.experiments.deployment.addresses import create_listener
from fedgap.experiments.deployment.credentials import (
    LINK_KEY_FILENAME,
    ROLES,
    RoleCredentials,
    check_file_permissions,
)
from fedgap.experiments.deployment.middleware import AuthMiddleware
from fedgap.experiments.deployment.routes import CALLER_TIMEOUT_SECONDS, EndReason
from fedgap.protocol.errors import StoppedError

if TYPE_CHECKING:
    from fedgap.experiments.runtimes.supervision.parent import ParentConnection


def serve_link(
    listener: socket.socket,
    credentials_directory: Path,
    server_timeout_seconds: float,
    node_timeout_seconds: float = CALLER_TIMEOUT_SECONDS,
) -> None:
    """Serve until the server has ended the run, and the nodes have had time to be notified.

    Args:
        listener: A listening socket.
        credentials_directory: The directory that `ensure_credentials` created.
        server_timeout_seconds: How long to wait for a request from a server.
        node_timeout_seconds: A node counts as disconnected after this long without a request.

    Raises:
        StoppedError: The wait for a server timed out.
    """
    # This import is slow. Callers queue on `listener` meanwhile.
    from fedgap.experiments.deployment.superlink import SuperLink

    key_path = credentials_directory / LINK_KEY_FILENAME
    check_file_permissions(key_path)

    def request_exit() -> None:
        http_server.should_exit = True

    server_secret, node_secret = (
        RoleCredentials.from_directory(credentials_directory, role).secret for role in ROLES
    )
    middleware = AuthMiddleware(
        SuperLink(),
        (server_secret, node_secret),
        server_timeout_seconds,
        node_timeout_seconds,
        request_exit,
    )
    config = uvicorn.Config(
        middleware,
        ssl_certfile=key_path,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        log_config=None,
        access_log=False,
        timeout_keep_alive=600,  # It starts when a download is buffered, before it is delivered.
        timeout_graceful_shutdown=2,
    )
    logging.disable()  # Errors are returned to the server or a node, which reports them.
    http_server = uvicorn.Server(config)

    async def serve_requests() -> None:
        watch_task = asyncio.create_task(middleware.watch_server())
        await http_server.serve([listener])
        watch_task.cancel()

    with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(serve_requests())
    if middleware.end_reason == EndReason.SERVER_TIMEOUT:
        status = "Lost the server." if middleware.had_server else "No server has connected."
        raise StoppedError(f"{status} Timed out after {server_timeout_seconds:g} s.")


def run_link_process(parent: ParentConnection, credentials_directory: Path) -> None:
    """Serve the link of `fedgap run`, and send `parent` its address.

    There are no timeouts, because the supervisor monitors every process.
    """
    with create_listener("127.0.0.1:0") as listener:
        parent.send_message(f"127.0.0.1:{listener.getsockname()[1]}")
        serve_link(listener, credentials_directory, math.inf, math.inf)
