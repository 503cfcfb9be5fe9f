"""One module per command. Each imports its dependencies when called, so that --help is fast."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

RunDirectoryArgument = Annotated[
    Path, typer.Argument(metavar="DIR", help="A run directory.", show_default=False)
]
StudyName = Annotated[
    str,
    typer.Argument(metavar="STUDY", help="A study file, or an example's name.", show_default=False),
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the study. May be repeated."),
]
Columns = Annotated[
    str | None, typer.Option(metavar="A,B,...", help="Names, for files without a header.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print strict JSON instead of tables.")]


def split_option(option: str | None) -> list[str] | None:
    """Return the items of a comma-separated `option`, or None if it is None."""
    return None if option is None else [item.strip() for item in option.split(",")]


def print_json(value: Any) -> None:
    """Print `value` as strict JSON, without NaN or Infinity."""
    print(json.dumps(value, allow_nan=False))


Device = Annotated[
    str, typer.Option(metavar="cpu|cuda|mps", help="Where a torch module of your own runs.")
]
