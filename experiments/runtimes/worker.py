"""Runs the server and all clients of a block in one process, with no transport between them."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from fedgap.experiments.execution.pooled import PoolingHost
from fedgap.experiments.planning.plan import Plan
from fedgap.experiments.runtimes import ProgressCallback
from fedgap.server.job_queue import JobQueue
from fedgap.server.rounds import Job, JobBatch, JobOutcome

_PROGRESS_INTERVAL_SECONDS = 0.25


class InProcessWorker:
    """Runs the blocks of `plan` sequentially in the calling process."""

    def __init__(self, plan: Plan) -> None:
        plan.prepare_process()
        self._host = PoolingHost(plan.manifest.cells, plan.study_directory, device=plan.device)

    def execute_jobs(
        self, staging_directory: Path, jobs: Iterable[Job], report_progress: ProgressCallback
    ) -> Iterator[JobOutcome]:
        """Yield the outcomes of `jobs`, skipping those of failed cells.

        Each block is written under `staging_directory`.
        """
        queue, last_report_time = JobQueue(jobs), time.monotonic()
        while job := queue.pop_job():
            with closing(JobBatch([job], staging_directory)) as batch:
                while requests := batch.requests:
                    responses = self._host.handle_requests(requests)
                    if time.monotonic() - last_report_time > _PROGRESS_INTERVAL_SECONDS:
                        last_report_time = time.monotonic()
                        fraction = requests[0].round_number / (job.cell.preamble.rounds + 1)
                        report_progress(job.block.federation_count * fraction)
                    for outcome in batch.process_responses(responses):
                        queue.record_outcome(outcome)
                        yield outcome
