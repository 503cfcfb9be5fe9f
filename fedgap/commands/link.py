"""`fedgap link`, and the options that the three roles share."""

import sys
from pathlib import Path
from typing import Annotated

import typer

ADDRESS = "127.0.0.1:9470"
CREDENTIALS = Path("~/.config/fedgap/credentials")
DEFAULT_TIMEOUT_SECONDS = 300

Link = Annotated[str, typer.Option(metavar="HOST:PORT", help="Where `fedgap link` listens.")]
Credentials = Annotated[
    Path, typer.Option(metavar="DIR", help="Where `fedgap link` makes and keeps the credentials.")
]
TimeoutOption = Annotated[
    float, typer.Option(min=1, metavar="SECONDS", help="How long to wait for a missing process.")
]


def link(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="0.0.0.0:PORT lets other machines in.")
    ] = ADDRESS,
    credentials: Credentials = CREDENTIALS,
    patience: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
) -> None:
    """Run the SuperLink of a study on several machines, until its server has finished."""
    from fedgap.experiments.deployment.addresses import create_listener
    from fedgap.experiments.deployment.credentials import ensure_credentials
    from fedgap.experiments.runtimes import validate_timeout

    validate_timeout(patience)
    credentials_directory = credentials.expanduser()
    with create_listener(listen) as listener:
        ensure_credentials(credentials_directory)
        port = listener.getsockname()[1]
        print_status(
            f"Listening on port {port}. "
            f"The server needs {credentials_directory}/server.json, a node node.json."
        )
        from fedgap.experiments.deployment.link_server import serve_link

        serve_link(listener, credentials_directory, patience)


def print_status(text: str) -> None:
    """Print a role's status `text` to standard error."""
    print(text, file=sys.stderr, flush=True)
