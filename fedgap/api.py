"""The Python equivalents of the commands."""

from __future__ import annotations  # some types are imported only for the type checker

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedgap.experiments.runtimes import validate_runtime_options
from fedgap.protocol.clock import DEFAULT_TIMEOUT_SECONDS
from fedgap.protocol.errors import InputError
from fedgap.protocol.paths import check_local_path

if TYPE_CHECKING:
    from fedgap.analyzer.result import Analysis
    from fedgap.experiments.artifacts.open_run import OpenRun
    from fedgap.experiments.planning.plan import StudyLike
    from fedgap.experiments.runtimes import Runtime


def run(
    study: StudyLike,
    out: str | PathLike[str] | None = None,
    runtime: str | Runtime = "flower",
    workers: int | None = None,
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
    device: str = "cpu",
    patience: float = DEFAULT_TIMEOUT_SECONDS,
) -> Analysis:
    """Run, resume or extend a study, and return its analysis.

    Args:
        study: A `Study`, its tables as a dict, a file's path or an example's name.
        out: The run directory. The default is runs/NAME.
        runtime: "flower", "local", "ray", or a `Runtime`.
        workers: The number of client nodes or worker processes.
        settings: Overrides by dotted key, such as {"client.lr": 0.1}.
        quiet: Whether to suppress progress output.
        device: The device on which a custom PyTorch module runs.
        patience: The timeout in seconds after which an unresponsive process is replaced.

    Raises:
        InputError: If the study or an argument is invalid.
        FedgapError: If the study fails. In a sweep, each cell reports its "status" instead.
    """
    from fedgap.experiments.planning.plan import make_plan

    check_local_path(out)
    validate_runtime_options(runtime, workers, patience)
    plan = make_plan(study, settings, device, to_run=True).model_copy(
        update={"timeout_seconds": patience}
    )

    from rich.console import Console

    from fedgap.experiments.execution.run import run_plan

    run_directory = Path("runs", plan.manifest.name) if out is None else Path(out)
    console = Console(
        stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True
    )
    run_plan(plan, run_directory, runtime, workers, console)
    analysis = analyze(run_directory)
    if not analysis.result.sweep and analysis["cells"][0]["status"] == "failed":
        analysis.raise_for_status()
    return analysis


def analyze(folder: str | PathLike[str], settings: Mapping[str, Any] | None = None) -> Analysis:
    """Analyze the run directory `folder`, finished or not, and write its report.

    Args:
        folder: The run directory.
        settings: Overrides of [analysis], such as {"analysis.lambda": 2}.

    Raises:
        FedgapError: If `folder` is not a run directory, or its logs are corrupt.
    """
    from fedgap.analyzer.result import Analysis

    check_local_path(folder)
    analysis = Analysis.from_directory(folder, settings)
    analysis.save_report()
    return analysis


def open(
    folder: str | PathLike[str],
    study: StudyLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> OpenRun:
    """Open a run directory for access to its logged models and messages.

    Args:
        folder: The run directory.
        study: The original study. Only the plug-ins that it names are imported.
        settings: The overrides with which the study was run.

    Raises:
        FedgapError: If `folder` is not a run directory.
    """
    from fedgap.experiments.artifacts.open_run import OpenRun

    check_local_path(folder)
    return OpenRun(folder, study, settings)


def verify(
    folder: str | PathLike[str], replay: bool = False, study: StudyLike | None = None
) -> str:
    """Check a run directory's integrity, round order and budgets.

    Args:
        folder: The run directory.
        replay: Whether to also recompute the server's messages from the uplinks.
        study: The original study. Only the plug-ins that it names are imported for `replay`.

    Returns:
        A summary of what was checked.

    Raises:
        DamageError: If a check fails. The message names the file or message at fault.
        InputError: If `replay` is set for a Flower app's run.
    """
    from fedgap.analyzer.io.logs import RunLog
    from fedgap.analyzer.io.verification import verify_run
    from fedgap.analyzer.sections.flower_app.log_reader import AppRun, is_app_directory
    from fedgap.analyzer.sections.flower_app.verify import verify_app_run

    check_local_path(folder)
    if is_app_directory(folder):
        if replay:
            raise InputError(
                f"--replay: {folder} is a Flower app's, and fedgap lacks its strategy."
            )
        return verify_app_run(AppRun(folder))
    run_log = RunLog.open(folder)
    summary = verify_run(run_log)
    if replay:
        from fedgap.experiments.artifacts.replay import replay_run

        federation_count = replay_run(run_log, study)
        summary += (
            f"\nThe server's messages follow from the uplinks in {federation_count:,} federations."
        )
    return summary
