"""`fedgap exact`"""

from typing import Annotated

import typer

from fedgap.commands import AsJson, Settings, StudyName, print_json
from fedgap.protocol.errors import InputError

Dataset = Annotated[
    str | None,
    typer.Option(
        metavar="POINTS",
        help="Show the meta-algorithms on these points, a client at a time, as in '0,1; 2,2,0'. "
        "The likeliest dataset if not given.",
    ),
]


def exact(
    study: StudyName, as_json: AsJson = False, settings: Settings = None, dataset: Dataset = None
) -> None:
    """Enumerate a finite system: its exact gaps, closed forms and meta-algorithms."""
    from fedgap.experiments.exact import exact as compute_exact
    from fedgap.protocol.config.settings import parse_settings

    try:
        points = [[*map(int, part.split(","))] for part in dataset.split(";")] if dataset else None
    except ValueError:
        raise InputError(
            f"--dataset: expected points like '0,1; 2,2,0', received {dataset!r}."
        ) from None
    result = compute_exact(study, parse_settings(settings or ()), points)
    if as_json:
        print_json(result)
    else:
        from fedgap.analyzer.report.terminal import print_blocks
        from fedgap.experiments.exact.description import describe_results

        print_blocks(describe_results(result))
