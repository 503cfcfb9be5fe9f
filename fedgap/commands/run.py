"""`fedgap run`"""

from pathlib import Path
from typing import Annotated

import typer

from fedgap.commands import AsJson, Device, Settings, StudyName
from fedgap.commands.analyze import print_analysis
from fedgap.protocol.clock import DEFAULT_TIMEOUT_SECONDS

Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The run directory; runs/NAME if not given.")
]
RuntimeName = Annotated[str, typer.Option(metavar="flower|local|ray")]
Workers = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Client nodes, or worker processes.")
]
TimeoutOption = Annotated[
    float, typer.Option(metavar="SECONDS", help="Replace a process that is silent for this long.")
]


def run(
    study: StudyName,
    out: Out = None,
    runtime: RuntimeName = "flower",
    workers: Workers = None,
    settings: Settings = None,
    as_json: AsJson = False,
    device: Device = "cpu",
    patience: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
) -> None:
    """Run a study and print its analysis. The same command again resumes it."""
    from fedgap import api
    from fedgap.protocol.config.settings import parse_settings

    overrides = parse_settings(settings or ())
    analysis = api.run(study, out, runtime, workers, overrides, device=device, patience=patience)
    print_analysis(analysis, as_json)
    analysis.raise_for_status()
