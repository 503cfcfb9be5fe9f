"""Retrying the jobs that were lost with a process."""

from collections.abc import Callable, Iterator, Sequence

from fedgap.protocol.errors import StoppedError
from fedgap.server.job_queue import JobQueue
from fedgap.server.rounds import Job, JobOutcome


def run_with_retries(
    run_attempt: Callable[[Sequence[Job]], Iterator[JobOutcome]],
    jobs: Sequence[Job],
    retryable_error: type[Exception],
    max_consecutive_losses: int,
    log_message: Callable[[str], None],
) -> Iterator[JobOutcome]:
    """Yield the outcomes of `jobs`, resubmitting the unfinished ones after each `retryable_error`.

    Args:
        run_attempt: Runs a sequence of jobs and yields their outcomes.
        jobs: The jobs to run.
        retryable_error: The exception class that signals a lost process.
        max_consecutive_losses: The limit on losses with no outcome between them. It ends a run
            in which one block kills every process that runs it.
        log_message: Receives a message before each retry.

    Raises:
        StoppedError: `max_consecutive_losses` was reached.
    """
    queue, loss_count = JobQueue(jobs), 0
    while unfinished_jobs := queue.list_unfinished_jobs():
        try:
            for outcome in run_attempt(unfinished_jobs):
                queue.record_outcome(outcome)
                loss_count = 0
                yield outcome
            return
        except retryable_error as error:
            loss_count += 1
            if loss_count == max_consecutive_losses:
                message = f"{error} The same blocks were lost {loss_count} times."
                raise StoppedError(message) from error
            log_message(f"{error} Restarting the unfinished blocks.")
