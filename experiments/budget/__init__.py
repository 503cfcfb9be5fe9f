"""`fedgap budget`: the minimum sufficient bit budget, or the best split of a total."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from fedgap.analyzer.report.terminal import PrintableResult
from fedgap.experiments.budget.minimum import find_min_budget
from fedgap.experiments.budget.split import find_best_split
from fedgap.experiments.budget.variants import VariantRunner
from fedgap.experiments.planning.plan import StudyLike
from fedgap.experiments.runtimes import Runtime


def budget(
    study: StudyLike,
    total: int | None = None,
    out: str | PathLike[str] | None = None,
    runtime: str | Runtime = "local",
    workers: int | None = None,
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
    device: str = "cpu",
) -> PrintableResult:
    """Find the minimum bits per message with a test risk within `analysis.tolerance` of float32.

    Args:
        study: A study without a sweep: a file, an example's name or its tables.
        total: If given, find the best split of this many uplink bits per client between rounds and
            message length instead.
        out: The directory for the runs, by default runs/NAME-budget. The same call resumes them.
        runtime: The runtime of each run.
        workers: The number of worker processes.
        settings: Overrides of the study, by dotted key.
        quiet: Whether to suppress progress output.
        device: The device on which PyTorch models train.

    Returns:
        The command's JSON as a dict, which prints as the command's tables.

    Raises:
        InputError: If an argument is invalid, the study has a sweep, or it sends no quantized
            updates.
        DivergedError: If the float32 baseline, or every split, has no results.
    """
    runner = VariantRunner(study, settings or {}, out, runtime, workers, quiet, device)
    result = find_min_budget(runner) if total is None else find_best_split(runner, total)
    return PrintableResult(result, result.build_blocks())
