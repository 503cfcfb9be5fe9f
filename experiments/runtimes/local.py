"""The `local` runtime: blocks run in parallel on this machine's cores, without Flower."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import psutil
from threadpoolctl import threadpool_limits

from fedgap.experiments.planning.plan import Plan
from fedgap.experiments.runtimes import JobExecutor, ProgressCallback
from fedgap.experiments.runtimes.supervision.parent import ParentConnection
from fedgap.experiments.runtimes.supervision.supervisor import supervise_workers
from fedgap.experiments.runtimes.worker import InProcessWorker
from fedgap.server.job_queue import JobQueue
from fedgap.server.rounds import Job, JobOutcome

SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"
)
PROCESS_BYTES = 400e6  # The memory of a worker process, excluding its block.
_PROCESS_STARTUP_MACS = 3e10  # The time to start a process, in multiply-adds.


@contextmanager
def start_runtime(
    plan: Plan, staging_directory: Path, worker_count: int | None
) -> Iterator[JobExecutor]:
    """Yield an executor that runs jobs on `worker_count` processes, or in this one if that is 1.

    If `worker_count` is None, `choose_worker_count` sets it.
    """
    plan.check_device()
    worker_count = worker_count or choose_worker_count(plan)
    if worker_count == 1:
        with threadpool_limits(1):
            yield partial(InProcessWorker(plan).execute_jobs, staging_directory)
        return
    idle_executors: SimpleQueue[JobExecutor] = SimpleQueue()

    def run_job(job: Job, report_progress: ProgressCallback) -> JobOutcome:
        execute_jobs = idle_executors.get()
        try:
            (outcome,) = execute_jobs([job], report_progress)
        finally:
            idle_executors.put(execute_jobs)
        return outcome

    with (
        ThreadPoolExecutor(worker_count) as thread_pool,
        supervise_workers(
            "a worker",
            f"{__name__}:run_worker_process",
            plan,
            staging_directory,
            environment=os.environ | SINGLE_THREAD_ENVIRONMENT,
            count=worker_count,
            timeout_seconds=plan.timeout_seconds,
        ) as executors,
    ):
        for executor in executors:
            idle_executors.put(executor)
        yield partial(
            distribute_jobs,
            lambda *arguments: thread_pool.submit(run_job, *arguments),
            2 * worker_count,
        )


def run_worker_process(parent: ParentConnection, plan: Plan, staging_directory: Path) -> None:
    """Run the jobs that `parent` sends. This is the entry point of a worker process."""
    parent.serve_jobs(partial(InProcessWorker(plan).execute_jobs, staging_directory))


def distribute_jobs(
    submit_job: Callable[[Job, ProgressCallback], Future[JobOutcome]],
    max_in_flight: int,
    jobs: Sequence[Job],
    report_progress: ProgressCallback,
) -> Iterator[JobOutcome]:
    """Submit `jobs`, at most `max_in_flight` at a time, and yield outcomes as they complete."""
    queue = JobQueue(jobs)
    progress_by_future: dict[Future[JobOutcome], deque[float]] = {}
    while True:
        while len(progress_by_future) < max_in_flight and (job := queue.pop_job()):
            latest_progress = deque([0.0], maxlen=1)
            progress_by_future[submit_job(job, latest_progress.append)] = latest_progress
        if not progress_by_future:
            return
        for future in wait(progress_by_future, timeout=0.5, return_when=FIRST_COMPLETED).done:
            del progress_by_future[future]
            queue.record_outcome(outcome := future.result())
            yield outcome
        report_progress(sum(progress[0] for progress in progress_by_future.values()))


def choose_worker_count(plan: Plan) -> int:
    """Return how many processes `plan` can keep busy on this machine. On a GPU that is 1."""
    if plan.device != "cpu":
        return 1
    cells = plan.manifest.cells
    block_bytes = max(cell.block * cell.description.dataset_bytes for cell in cells)
    block_count = sum(math.ceil(cell.datasets / cell.block) for cell in cells)
    requested_count = min(block_count, plan.total_macs / _PROCESS_STARTUP_MACS)
    return limit_process_count(requested_count, block_bytes + PROCESS_BYTES)


def limit_process_count(requested_count: float, bytes_per_process: float) -> int:
    """Return `requested_count`, capped by the available cores and memory, and at least 1."""
    import joblib  # Slow to import, and workers do not need it.

    memory_limit = psutil.virtual_memory().available / bytes_per_process
    return max(int(min(requested_count, joblib.cpu_count(), memory_limit)), 1)
