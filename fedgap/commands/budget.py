"""`fedgap budget`"""

from pathlib import Path
from typing import Annotated

import typer

from fedgap.commands import AsJson, Device, Settings, StudyName, print_json
from fedgap.commands.run import RuntimeName, Workers

Total = Annotated[
    int | None,
    typer.Option(
        min=1,
        metavar="BITS",
        help="Split this many bits from each client between rounds and bits a message.",
    ),
]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="For its runs; runs/NAME-budget if not given.")
]


def budget(
    study: StudyName,
    total: Total = None,
    out: Out = None,
    runtime: RuntimeName = "local",
    workers: Workers = None,
    settings: Settings = None,
    as_json: AsJson = False,
    device: Device = "cpu",
) -> None:
    """Find the fewest bits that are enough. The same command again resumes the search."""
    from fedgap.analyzer.report.terminal import print_blocks
    from fedgap.experiments.budget import budget as search_budget
    from fedgap.protocol.config.settings import parse_settings

    result = search_budget(
        study, total, out, runtime, workers, parse_settings(settings or ()), device=device
    )
    if as_json:
        print_json(result)
    else:
        print_blocks(result.blocks)
