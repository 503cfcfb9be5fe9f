"""Running a plan: computing the blocks that its run directory lacks, on the selected runtime."""

import errno
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from rich.console import Console
from rich.filesize import decimal

from fedgap.experiments.execution.precision import iterate_stages
from fedgap.experiments.execution.progress import RunProgress
from fedgap.experiments.execution.run_directory import lock_run_directory, reuse_finished_run
from fedgap.experiments.planning.plan import Plan
from fedgap.experiments.planning.sizing import check_analysis_fits
from fedgap.experiments.runtimes import RUNTIMES, JobExecutor, Runtime
from fedgap.protocol.config.components import resolve_factory
from fedgap.protocol.errors import StoppedError
from fedgap.protocol.log.manifest import Manifest
from fedgap.server.rounds import Job

_RESUME_HINT = "Finished blocks are safe: the same command resumes the run."


def run_plan(
    plan: Plan,
    output_directory: Path,
    runtime: str | Runtime,
    workers: int | None,
    console: Console,
    warn_about_rows: bool = True,
) -> None:
    """Start, resume or extend the run of `plan`. Failed cells are recorded in its manifest.

    Args:
        plan: The resolved study.
        output_directory: The run directory, which is created if necessary.
        runtime: A key of `RUNTIMES`, or a runtime.
        workers: The number of worker processes, or None for the runtime's default.
        console: Receives progress and warnings.
        warn_about_rows: False if the caller prints one warning for several run directories.

    Raises:
        InputError: The directory belongs to another run, is locked, or has too little space.
        StoppedError: The run was interrupted, and can be resumed.
    """
    try:
        if reuse_finished_run(output_directory, plan.manifest):
            return
        with (
            lock_run_directory(output_directory, plan.manifest) as run_directory,
            ExitStack() as exit_stack,
        ):

            @cache
            def start_executor(name: str | Runtime) -> JobExecutor:
                start_runtime = (
                    resolve_factory(name, RUNTIMES, "--runtime") if isinstance(name, str) else name
                )
                executor: JobExecutor = exit_stack.enter_context(
                    start_runtime(plan, run_directory.staging_directory, workers)
                )
                return executor

            for manifest in iterate_stages(run_directory):
                check_analysis_fits(manifest.cells)
                jobs = run_directory.list_pending_jobs(manifest)
                required_bytes = run_directory.check_disk_space(jobs)
                run_directory.update_manifest(cells=manifest.cells, finished=False)
                run_directory.remove_superseded_blocks()
                if not jobs:
                    continue
                federation_count = sum(job.block.federation_count for job in jobs)
                size = decimal(int(required_bytes))
                disk_note = (
                    f"Their logs and results need about {size} of disk in {output_directory}."
                )
                console.print(
                    f"{federation_count:,} federation{'s' * (federation_count != 1)} to run. {disk_note}"
                )
                if warn_about_rows:
                    print_rows_warning(console, output_directory, manifest)
                    warn_about_rows = False
                with RunProgress(console, federation_count) as progress:
                    for name in dict.fromkeys(_select_runtime(job, runtime) for job in jobs):
                        runtime_jobs = [
                            job for job in jobs if _select_runtime(job, runtime) == name
                        ]
                        for outcome in start_executor(name)(
                            runtime_jobs, progress.update_partial_progress
                        ):
                            run_directory.commit_block(outcome)
                            progress.record_finished_block(outcome.block.federation_count)
            run_directory.update_manifest(finished=True)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise StoppedError(
            f"The disk under {output_directory} is full. Make room. {_RESUME_HINT}"
        ) from error
    except StoppedError as error:
        raise StoppedError(f"{error} {_RESUME_HINT}") from error


def print_rows_warning(console: Console, directory: Path, manifest: Manifest) -> None:
    """Print that `directory` reveals the rows, unless every cell has built-in data."""
    if any(cell.population.inputs or ":" in cell.study.data.source for cell in manifest.cells):
        console.print(
            f"{directory} reveals your rows and is as sensitive as the data: keep it private."
        )


def _select_runtime(job: Job, runtime: str | Runtime) -> str | Runtime:
    """Return the runtime for `job`. `pooled` sends no messages, so it never runs on Flower."""
    return "local" if job.cell.preamble.server == "pooled" and runtime != "ray" else runtime
