"""The queue from which every runtime takes its jobs."""

from collections import deque
from collections.abc import Iterable

from fedgap.protocol.rounds.messages import BlockFailure
from fedgap.server.rounds import Job, JobOutcome


class JobQueue:
    """A FIFO queue of jobs. A failed outcome cancels the remaining jobs of the same cell."""

    def __init__(self, jobs: Iterable[Job]) -> None:
        self._pending_jobs = deque(jobs)
        self._retry_jobs: deque[Job] = deque()
        self._unfinished_jobs = {(job.cell.index, job.block): job for job in self._pending_jobs}
        self._failed_cells: set[int] = set()

    @property
    def pending_count(self) -> int:
        """The number of jobs not yet popped, including canceled ones and excluding retries."""
        return len(self._pending_jobs)

    @property
    def has_failures(self) -> bool:
        """Whether any cell has failed."""
        return bool(self._failed_cells)

    def pop_job(self) -> Job | None:
        """Remove and return the next job that is not canceled, or None if there is none."""
        return self._pop_active_job(self._pending_jobs)

    def pop_batch(self, job_count: int) -> list[Job]:
        """Remove the next `job_count` jobs, and return those that are not canceled."""
        jobs = [self._pending_jobs.popleft() for _ in range(job_count)]
        return [job for job in jobs if not self.is_canceled(job)]

    def push_retry(self, job: Job) -> None:
        """Queue a popped job again, to be returned by `pop_retry`."""
        self._retry_jobs.append(job)

    def pop_retry(self) -> Job | None:
        """Remove and return the next retry that is not canceled, or None if there is none."""
        return self._pop_active_job(self._retry_jobs)

    def record_outcome(self, outcome: JobOutcome) -> None:
        """Mark the outcome's job as finished. If it failed, cancel the other jobs of its cell."""
        self._unfinished_jobs.pop((outcome.cell, outcome.block), None)
        if isinstance(outcome.result, BlockFailure):
            self._failed_cells.add(outcome.cell)

    def is_canceled(self, job: Job) -> bool:
        """Return whether the cell of `job` has failed."""
        return job.cell.index in self._failed_cells

    def list_unfinished_jobs(self) -> list[Job]:
        """Return the jobs, popped or not, that have no outcome and are not canceled."""
        return [job for job in self._unfinished_jobs.values() if not self.is_canceled(job)]

    def _pop_active_job(self, jobs: deque[Job]) -> Job | None:
        while jobs:
            if not self.is_canceled(job := jobs.popleft()):
                return job
        return None
