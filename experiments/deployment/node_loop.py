"""The node role: one long-lived process that passes every message to the ClientApp."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from fedgap.client.flower.client_app import create_client_app, get_rejection_reason
from fedgap.experiments.deployment.connection import LinkConnection, RunEndedError
from fedgap.experiments.deployment.credentials import RoleCredentials
from fedgap.experiments.deployment.flower_clients import FleetClient, create_context
from fedgap.experiments.deployment.handshake import create_node
from fedgap.experiments.planning.plan import Plan
from fedgap.protocol.clock import get_active_time
from fedgap.protocol.errors import InputError, StoppedError

if TYPE_CHECKING:
    from fedgap.experiments.runtimes.supervision.parent import ParentConnection


def serve_node(
    plan: Plan,
    connection: LinkConnection,
    timeout_seconds: float,
    log_message: Callable[[str], None],
) -> None:
    """ClientHost clients of `plan` until the server ends the run.

    Args:
        plan: This machine's plan of the study.
        connection: A connection with the node role's credentials. It is closed on return.
        timeout_seconds: How long to wait for an unreachable link or an absent server.
        log_message: Receives status messages for the user.

    Raises:
        InputError: The handshake failed, or the credentials are wrong.
        StoppedError: The wait for the link or the server timed out.
    """
    node, client = create_node(plan, resident=True), FleetClient(connection)
    app, context = create_client_app(lambda _: node), create_context()
    start_time, first_failure_time = get_active_time(), None
    timeout_notice = f"Timed out after {timeout_seconds:g} s."
    with connection.run_heartbeat_thread():
        while True:
            try:
                context.node_id = client.register_node()
                log_message(f"Joined the link at {connection.address}.")
                while (
                    min(connection.server_idle_seconds, get_active_time() - start_time)
                    <= timeout_seconds
                ):
                    if message := client.receive_message():
                        client.send_reply(app(message, context))
                    first_failure_time = None
                    if reason := get_rejection_reason(context):
                        raise InputError(f"This node was rejected: {reason}")
                raise StoppedError(
                    f"The link at {connection.address} has no server. {timeout_notice}"
                )
            except RunEndedError as error:
                log_message(str(error))
                return
            except ConnectionError as error:
                if first_failure_time is None:
                    first_failure_time = get_active_time()
                    log_message(f"{error} Retrying for up to {timeout_seconds:g} s.")
                if get_active_time() - first_failure_time > timeout_seconds:
                    raise StoppedError(f"{error} {timeout_notice}") from error
                time.sleep(0.2)


def run_node_process(
    parent: ParentConnection, plan: Plan, address: str, credentials_directory: Path
) -> None:
    """Serve a node of `fedgap run`, with no timeouts because the supervisor monitors the run."""
    credentials = RoleCredentials.from_directory(credentials_directory, "node")
    connection = LinkConnection(address, credentials, stall_seconds=None)
    serve_node(plan, connection, math.inf, lambda _: None)
