"""`fedgap analyze`"""

import sys
from typing import TYPE_CHECKING

from fedgap.commands import AsJson, RunDirectoryArgument, Settings, print_json

if TYPE_CHECKING:
    from fedgap.analyzer.result import Analysis


def analyze(
    run_directory: RunDirectoryArgument, as_json: AsJson = False, settings: Settings = None
) -> None:
    """Analyze a run directory, finished or not. --set changes analysis.KEY."""
    from fedgap import api
    from fedgap.protocol.config.settings import parse_settings

    print_analysis(api.analyze(run_directory, parse_settings(settings or ())), as_json)


def print_analysis(analysis: Analysis, as_json: bool) -> None:
    """Print `analysis` to standard output, and its report's path to standard error."""
    from fedgap.analyzer.report.terminal import print_blocks

    if as_json:
        print_json(analysis)
    else:
        print_blocks(analysis.blocks)
    if analysis.report:
        print(f"Report: {analysis.report}", file=sys.stderr)
