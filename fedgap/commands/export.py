"""`fedgap export`"""

from pathlib import Path
from typing import Annotated

import typer

from fedgap.commands import RunDirectoryArgument


def export(
    run_directory: RunDirectoryArgument,
    out: Annotated[
        Path | None, typer.Option(help="Where to write; DIR/export if not given.")
    ] = None,
    width: Annotated[float, typer.Option(help="The figures' width, in inches.")] = 3.25,
    client: Annotated[str, typer.Option(help="Whose model, by name or index.")] = "",
    dataset: Annotated[
        int | None, typer.Option(help="The model's dataset; the first if not given.")
    ] = None,
    run: Annotated[int, typer.Option(help="The model's run on that dataset.")] = 0,
    cell: Annotated[
        str | None, typer.Option(help="The model's cell of a sweep, by name or index.")
    ] = None,
    predict: Annotated[
        Path | None, typer.Option(help="A table with the original columns, whose rows to predict.")
    ] = None,
    study: Annotated[
        Path | None, typer.Option(help="Your study file, to predict with a module of your own.")
    ] = None,
) -> None:
    """Write tables (CSV, LaTeX), figures (PDF, PNG, SVG), a logged model and its coefficients."""
    from fedgap.experiments.artifacts.export import export

    for path in export(run_directory, out, width, client, dataset, run, cell, predict, study):
        print(path)
