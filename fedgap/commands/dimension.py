"""`fedgap dimension`"""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from fedgap.commands import AsJson, Columns, print_json, split_option
from fedgap.protocol.errors import InputError, escape_control_characters


def dimension(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A table, or a .npy array.")],
    alpha: Annotated[float, typer.Option(metavar="A", help="2β, for a β-Hölder function.")] = 2.0,
    client_column: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Also measure how much clients differ.")
    ] = None,
    features: Annotated[
        str | None,
        typer.Option(metavar="A,B,...", help="The columns; all numeric ones if not given."),
    ] = None,
    standardize: Annotated[bool, typer.Option(help="Put the columns on one scale.")] = True,
    columns: Columns = None,
    missing: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="Further codes for missing values.")
    ] = None,
    decimal: Annotated[
        Literal[".", ","] | None, typer.Option(help="Settles numbers like 1,234.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="data.KEY=VALUE", help="How to read it, as in a study."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Estimate a table's intrinsic dimension and, by client, χ² and Δ."""
    from fedgap.analyzer import dimension
    from fedgap.analyzer.report.terminal import print_blocks
    from fedgap.protocol.tables import read_table

    reader_options: dict[str, Any] = {
        "columns": split_option(columns),
        "missing": split_option(missing) or [],
    }
    reader_options["decimal"] = decimal
    table = read_table(
        file, **(_apply_settings(file, reader_options, settings) if settings else reader_options)
    )
    for note in table.reading_notes:
        print(f"Note: {escape_control_characters(note)}", file=sys.stderr)
    result = dimension.dimension(
        table,
        alpha=alpha,
        client_column=client_column,
        features=split_option(features),
        standardize=standardize,
    )
    if as_json:
        print_json(result)
    else:
        print_blocks(result.blocks)


def _apply_settings(
    file: Path, reader_options: dict[str, Any], settings: list[str]
) -> dict[str, Any]:
    """Return `reader_options` with the `--set` overrides, validated as in a study."""
    from fedgap.client.sources.file.options import FileOptions
    from fedgap.protocol.config.components import validate_config
    from fedgap.protocol.config.settings import apply_overrides, parse_settings

    allowed_keys, overrides = (
        [*reader_options, "text", "sheet", "encoding"],
        parse_settings(settings),
    )
    for key in overrides.keys() - {f"data.{name}" for name in allowed_keys}:
        raise InputError(f"--set {key}: dimension takes data.{', data.'.join(allowed_keys)}.")
    data = apply_overrides({"data": reader_options}, overrides)["data"] | {"path": file}
    return validate_config(FileOptions, data, "data").model_dump(include={*allowed_keys})
