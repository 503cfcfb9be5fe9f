"""The job queue, and the retry loop that uses it."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from fedgap.protocol.errors import StoppedError
from fedgap.protocol.rounds.blocks import Block
from fedgap.protocol.rounds.messages import BlockFailure
from fedgap.server.job_queue import JobQueue
from fedgap.server.retries import run_with_retries
from fedgap.server.rounds import Job, JobOutcome

# Three blocks of cell 0, then three of cell 1.
JOBS = [
    Job(SimpleNamespace(index=cell_index), Block(start, start + 1, 1))
    for cell_index in range(2)
    for start in range(3)
]


def make_outcome(job, has_failed=False):
    return JobOutcome(job.cell.index, job.block, BlockFailure("diverged") if has_failed else Path())


def test_jobs_are_popped_in_order():
    queue = JobQueue(JOBS)
    assert queue.pop_batch(2) == JOBS[:2]
    assert queue.pending_count == 4
    assert list(iter(queue.pop_job, None)) == JOBS[2:]


def test_popped_job_is_unfinished_until_it_has_an_outcome():
    queue = JobQueue(JOBS)
    _, second_job = queue.pop_batch(2)
    queue.record_outcome(make_outcome(second_job))
    assert queue.list_unfinished_jobs() == [JOBS[0], *JOBS[2:]]
    assert not queue.has_failures


@pytest.mark.parametrize(
    "list_jobs",
    [
        lambda queue: list(iter(queue.pop_job, None)),
        lambda queue: queue.pop_batch(queue.pending_count),
        JobQueue.list_unfinished_jobs,
    ],
    ids=["pop_job", "pop_batch", "list_unfinished_jobs"],
)
def test_failure_cancels_only_the_jobs_of_its_cell(list_jobs):
    queue = JobQueue(JOBS)
    queue.record_outcome(make_outcome(queue.pop_job(), has_failed=True))
    assert queue.has_failures
    assert list_jobs(queue) == JOBS[3:]


def test_failure_cancels_queued_retries():
    queue = JobQueue(JOBS)
    for job in queue.pop_batch(5)[1:]:
        queue.push_retry(job)
    queue.record_outcome(make_outcome(JOBS[0], has_failed=True))
    assert list(iter(queue.pop_retry, None)) == JOBS[3:5]


def test_retry_omits_finished_and_canceled_jobs_and_resets_the_loss_count():
    attempts = []

    def run_attempt(jobs):
        attempts.append(jobs)
        yield make_outcome(jobs[0], has_failed=jobs[0] == JOBS[0])
        raise ConnectionError

    outcomes = list(run_with_retries(run_attempt, JOBS, ConnectionError, 2, lambda _: None))
    assert attempts == [JOBS, JOBS[3:], JOBS[4:], JOBS[5:]]
    assert len(outcomes) == 4


@pytest.mark.parametrize(
    ("error_class", "expected_class", "expected_retries"),
    [(ConnectionError, StoppedError, 2), (KeyError, KeyError, 0)],
)
def test_retries_stop_at_the_limit_or_on_another_error(
    error_class, expected_class, expected_retries
):
    def run_attempt(jobs):
        raise error_class

    messages = []
    with pytest.raises(expected_class):
        list(run_with_retries(run_attempt, JOBS, ConnectionError, 3, messages.append))
    assert len(messages) == expected_retries
