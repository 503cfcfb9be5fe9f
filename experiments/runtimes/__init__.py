"""The runtimes. They only transport bytes, so all of them write identical logs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from fedgap.protocol.clock import DEFAULT_TIMEOUT_SECONDS
from fedgap.protocol.config.components import format_suggestion
from fedgap.protocol.errors import InputError

if TYPE_CHECKING:
    from fedgap.experiments.planning.plan import Plan
    from fedgap.server.rounds import Job, JobOutcome

RUNTIMES = {
    "flower": "fedgap.experiments.runtimes.flower:start_runtime",
    "local": "fedgap.experiments.runtimes.local:start_runtime",
    "ray": "fedgap.experiments.runtimes.ray:start_runtime",
}

# Receives the work done so far in the unfinished blocks, in federations.
ProgressCallback = Callable[[float], None]

# execute_jobs(jobs, report_progress) yields outcomes in any order. Once a cell has failed, its
# remaining jobs may have no outcome.
JobExecutor = Callable[[Sequence["Job"], ProgressCallback], Iterator["JobOutcome"]]

# start_runtime(plan, staging_directory, worker_count) is a context manager. It starts the runtime's
# processes, yields an executor that may be called repeatedly, and stops the processes on exit.
Runtime = Callable[["Plan", Path, int | None], AbstractContextManager[JobExecutor]]


class WorkerLostError(Exception):
    """A worker exited or exceeded `timeout_seconds`. Its unfinished jobs can be resubmitted."""


def validate_runtime_options(
    runtime: str | Runtime,
    worker_count: int | None,
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
) -> None:
    """Raise `InputError` for an unknown `runtime`, a `worker_count` below 1 or a bad timeout."""
    if isinstance(runtime, str) and runtime not in RUNTIMES:
        raise InputError(
            f"--runtime: there is no {runtime!r}. {format_suggestion(runtime, RUNTIMES)}"
        )
    if worker_count is not None and worker_count < 1:
        raise InputError(f"--workers: should be at least 1, not {worker_count}.")
    validate_timeout(timeout_seconds)


def validate_timeout(timeout_seconds: float) -> None:
    """Raise `InputError` unless `timeout_seconds` is a number from 1 to 1e9."""
    if not (isinstance(timeout_seconds, int | float) and 1 <= timeout_seconds <= 1e9):
        raise InputError(f"--patience: should be from 1 to 1e9 seconds, not {timeout_seconds!r}.")
