"""`fedgap server`"""

import os
import signal
from typing import Annotated, Any

import typer

from fedgap.commands import AsJson, Settings, StudyName
from fedgap.commands.analyze import print_analysis
from fedgap.commands.link import (
    ADDRESS,
    CREDENTIALS,
    DEFAULT_TIMEOUT_SECONDS,
    Credentials,
    Link,
    TimeoutOption,
    print_status,
)
from fedgap.commands.run import Out
from fedgap.protocol.errors import CellError, InputError
from fedgap.protocol.paths import check_local_path


def server(
    study: StudyName,
    nodes: Annotated[int, typer.Option(min=1, metavar="N", help="How many share the clients.")],
    link: Link = ADDRESS,
    out: Out = None,
    settings: Settings = None,
    credentials: Credentials = CREDENTIALS,
    patience: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
    as_json: AsJson = False,
) -> None:
    """Run a study on the nodes of a link, and print its analysis. The same command resumes it."""
    from fedgap.experiments.deployment.handshake import make_role_plan
    from fedgap.protocol.config.settings import parse_settings

    check_local_path(out)
    overrides = parse_settings(settings or ())
    make_role_plan(study, overrides)  # validates the study before waiting for the link

    from fedgap.apps import run_on_nodes
    from fedgap.experiments.deployment.connection import connect_to_link
    from fedgap.experiments.deployment.flower_clients import run_server_app
    from fedgap.server.flower.server_app import create_server_app

    connection = connect_to_link(link, credentials.expanduser(), "server", patience, print_status)

    def request_shutdown() -> None:
        # docker compose may stop the server once a node has left, which must not change its status.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        connection.request_shutdown(nodes)

    def run_study(node_pool: Any, _: Any) -> None:
        """Run the study. After a non-cell error, leave the link and nodes up for a retry."""
        try:
            analysis = run_on_nodes(node_pool, study, out, nodes, overrides)
            print_analysis(analysis, as_json)
            analysis.raise_for_status()
        except CellError:
            request_shutdown()
            raise
        except InputError as error:  # docker-compose.yml has a variable in place of the option
            name = os.environ.get("FEDGAP_OUT_NAME", "--out")
            raise type(error)(str(error).replace("--out", name)) from error
        request_shutdown()

    run_server_app(create_server_app(run_study), connection, patience)
