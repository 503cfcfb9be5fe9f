"""Groups queued jobs into Ray tasks, using the measured durations of earlier blocks."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from fedgap.experiments.runtimes.local import PROCESS_BYTES
from fedgap.protocol.errors import StoppedError
from fedgap.protocol.rounds.blocks import Block
from fedgap.server.job_queue import JobQueue
from fedgap.server.rounds import Job

MAX_ATTEMPTS = 6
_DEFAULT_MACS_PER_SECOND = 3e10  # One CPU's assumed throughput, until a block has been timed.


class TaskPlanner:
    """Takes the jobs of each task from `queue`, retries first."""

    def __init__(self, queue: JobQueue) -> None:
        self.queue = queue
        self._loss_counts: Counter[tuple[int, Block]] = Counter()
        # Totals over the timed blocks, by cell index. The key None has those of all cells.
        self._seconds: defaultdict[int | None, float] = defaultdict(float)
        self._macs: defaultdict[int | None, float] = defaultdict(float)

    def pop_task_jobs(self, target_seconds: float, task_count: int) -> list[Job]:
        """Remove and return about `target_seconds` of jobs, or [] if the queue is empty.

        A task gets at most 1 / `task_count` of the pending jobs, so tasks shrink towards the end
        of a run and all CPUs finish together. A retried job runs alone, so that a block that
        crashes its worker does not cause the loss of other blocks again.
        """
        if retry := self.queue.pop_retry():
            return [retry]
        jobs: list[Job] = []
        max_job_count = max(self.queue.pending_count // task_count, 1)
        remaining_seconds = target_seconds
        while job := self.queue.pop_job():
            jobs.append(job)
            remaining_seconds -= self._estimate_seconds(job)
            if len(jobs) == max_job_count or remaining_seconds <= 0:
                break
        return jobs

    def record_duration(self, job: Job, seconds: float) -> None:
        """Record that `job` took `seconds`, to improve later estimates."""
        for key in (job.cell.index, None):
            self._seconds[key] += seconds
            self._macs[key] += _estimate_macs(job)

    def retry_jobs(self, jobs: Iterable[Job], loss_reason: str | None = None) -> None:
        """Queue `jobs` again. Only with a `loss_reason`, Ray's message, does an attempt count.

        Raises:
            StoppedError: A job has been lost `MAX_ATTEMPTS` times.
        """
        for job in jobs:
            self.queue.push_retry(job)
            self._loss_counts[key := (job.cell.index, job.block)] += loss_reason is not None
            if self._loss_counts[key] >= MAX_ATTEMPTS:
                raise StoppedError(
                    f"Datasets {job.block.start} to {job.block.stop - 1} of cell {job.cell.index} "
                    f"were lost {MAX_ATTEMPTS} times, perhaps for lack of memory. "
                    f"Ray reports: {loss_reason}"
                )

    def _estimate_seconds(self, job: Job) -> float:
        for key in (job.cell.index, None):
            if self._macs[key]:
                return _estimate_macs(job) * self._seconds[key] / self._macs[key]
        return _estimate_macs(job) / _DEFAULT_MACS_PER_SECOND


def estimate_memory(jobs: Iterable[Job]) -> int:
    """Return the bytes that a worker needs to run `jobs` sequentially."""
    max_block_bytes = max(
        job.block.dataset_count * job.cell.description.dataset_bytes for job in jobs
    )
    return int(max_block_bytes + PROCESS_BYTES)


def _estimate_macs(job: Job) -> float:
    return job.block.dataset_count * job.cell.description.dataset_work
