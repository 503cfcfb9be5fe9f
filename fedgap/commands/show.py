"""`fedgap show`"""

import math
from typing import Annotated

import typer

from fedgap.commands import RunDirectoryArgument
from fedgap.protocol.errors import InputError
from fedgap.protocol.paths import check_local_path


def show(
    run_directory: RunDirectoryArgument,
    cell: Annotated[
        int | None, typer.Option(help="Which cell of a sweep; the first if not given.")
    ] = None,
    dataset: Annotated[
        int | None, typer.Option(help="Which dataset; the first if not given.")
    ] = None,
    run: Annotated[int, typer.Option(help="Which run on that dataset.")] = 0,
    client: Annotated[str | None, typer.Option(help="Only this client, by name or index.")] = None,
    row: Annotated[
        int | None,
        typer.Option(
            help="Instead, the distribution of the model's output on this row of the table, from 0."
        ),
    ] = None,
    traits: Annotated[
        bool,
        typer.Option(
            "--traits", help="Instead, test the server's declared traits on every message."
        ),
    ] = False,
) -> None:
    """Print a federation's transcript, the bit ledger and a client's meta-algorithm."""
    from fedgap.analyzer.io.logs import RunLog
    from fedgap.analyzer.report.terminal import print_blocks
    from fedgap.analyzer.sections.flower_app import transcript as app
    from fedgap.analyzer.sections.flower_app.log_reader import AppRun, is_app_directory
    from fedgap.analyzer.sections.information.description import describe_meta_algorithm
    from fedgap.analyzer.sections.traits import classify_traits
    from fedgap.analyzer.sections.transcript import describe_transcript

    check_local_path(run_directory)
    if is_app_directory(run_directory):
        study_options = {"--cell": cell, "--dataset": dataset, "--run": run, "--traits": traits}
        study_options["--row"] = row is not None
        for option in filter(study_options.get, study_options):
            raise InputError(f"{option}: this directory holds the one federation of a Flower app.")
        print_blocks(app.describe_transcript(AppRun(run_directory), client))
        return
    log = RunLog.open(run_directory).get_cell_log(cell)
    if traits:
        print_blocks(classify_traits(log, math.inf)[1].build_blocks())
        return
    if row is not None:
        from fedgap.analyzer.sections.memorization.row_distribution import RowDistribution

        member = None if client is None else log.cell.find_client_index(client, members=True)
        print_blocks(RowDistribution.from_log(log, row, member).build_blocks())
        return
    dataset = int(log.datasets[0]) if dataset is None else dataset
    index = None if client is None else log.full_config.find_client_index(client)
    transcript = describe_transcript(log, dataset, run, index)
    scored_clients = log.full_config.preamble.get_scored_clients().tolist()
    scored_index = (
        0 if index is None else scored_clients.index(index) if index in scored_clients else None
    )
    print_blocks(
        [
            *transcript,
            *(() if scored_index is None else describe_meta_algorithm(log, dataset, scored_index)),
        ]
    )
