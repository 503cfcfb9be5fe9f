"""`fedgap verify`"""

from typing import Annotated

import typer

from fedgap.commands import RunDirectoryArgument


def verify(
    run_directory: RunDirectoryArgument,
    replay: Annotated[
        bool,
        typer.Option("--replay", help="Also recompute the server's messages from the uplinks."),
    ] = False,
    study: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Your study, to let --replay import its plug-ins."),
    ] = None,
) -> None:
    """Check a run directory's integrity, round order and budgets."""
    from fedgap import api

    print(api.verify(run_directory, replay, study))
