"""`fedgap init`"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from fedgap.commands import Columns, split_option
from fedgap.protocol.errors import InputError

_RESERVED_KEYS = ("source", "path", "out", "files", "clients", "model", "quiet")

Files = Annotated[
    list[str],
    typer.Argument(metavar="FILE...", help="One table, or one a client.", show_default=False),
]


def init(
    files: Files,
    target: Annotated[str | None, typer.Option(metavar="COLUMN", help="What to predict.")] = None,
    client_column: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Identifies each row's client.")
    ] = None,
    columns: Columns = None,
    sheet: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of a workbook: a name, or a number from 1.")
    ] = None,
    clients: Annotated[
        int | None, typer.Option(metavar="K", help="How many take part; the rest are new clients.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="linear|logistic|mlp|mean")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="STUDY", help="The file to write; it must not exist.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="data.KEY=VALUE", help="Another key of [data]. May be repeated."
        ),
    ] = None,
) -> None:
    """Write a commented study for your own table. What you do not say is guessed."""
    from fedgap.experiments.init import init as write_study
    from fedgap.protocol.config.settings import apply_overrides, parse_settings

    overrides = parse_settings(settings or ())
    for key in overrides:
        if not key.startswith("data.") or key.split(".")[1] in _RESERVED_KEYS:
            raise InputError(f"--set {key}: init takes the keys of [data] but for source and path.")
    data = {"target": target, "client_column": client_column, "columns": split_option(columns)}
    data["sheet"] = sheet
    path = write_study(
        files,
        out,
        clients=clients,
        model=model,
        **apply_overrides({"data": data}, overrides)["data"],
    )
    argument = f"./{path}" if str(path).startswith("-") else str(path)
    print(f"Next: fedgap run {shlex.quote(argument)}")
