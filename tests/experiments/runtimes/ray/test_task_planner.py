"""How blocks are grouped into tasks. No Ray is started."""

import random

import pytest

from fedgap.experiments.planning.plan import make_plan
from fedgap.experiments.runtimes.ray.task_planner import MAX_ATTEMPTS, TaskPlanner, estimate_memory
from fedgap.protocol.errors import StoppedError
from fedgap.protocol.rounds.blocks import Block
from fedgap.protocol.rounds.messages import BlockFailure
from fedgap.server.job_queue import JobQueue
from fedgap.server.rounds import Job, JobOutcome


@pytest.fixture
def cells(make_small_study):
    return make_plan(make_small_study() | {"sweep": {"client.lr": [0.05, 0.1]}}).manifest.cells


def make_jobs(cell, count):
    return [Job(cell, Block(4 * index, 4 * index + 4, 1)) for index in range(count)]


def test_tasks_take_10_seconds_on_1000_cpus_and_shrink_to_one_block(cells):
    jobs = make_jobs(cells[0], 200_000)
    planner = TaskPlanner(JobQueue(jobs))
    planner.record_duration(jobs[0], 0.25)
    sizes = [len(task) for task in iter(lambda: planner.pop_task_jobs(10, 2000), [])]
    assert sizes[0] == 40
    assert sizes == sorted(sizes, reverse=True)
    assert sum(sizes) == 200_000
    assert sizes[-2000:] == [1] * 2000


def test_task_size_uses_the_durations_of_its_own_cell(cells):
    fast_jobs, slow_jobs = make_jobs(cells[0], 100), make_jobs(cells[1], 100)
    planner = TaskPlanner(JobQueue(slow_jobs))
    planner.record_duration(fast_jobs[0], 0.125)
    assert len(planner.pop_task_jobs(1, 1)) == 8
    planner.record_duration(slow_jobs[0], 0.5)
    assert len(planner.pop_task_jobs(1, 1)) == 2


@pytest.mark.parametrize("seed", range(5))
def test_every_block_finishes_once_despite_losses(cells, seed):
    jobs, rng, finished = make_jobs(cells[0], 200), random.Random(seed), []
    planner = TaskPlanner(JobQueue(jobs))
    while task := planner.pop_task_jobs(rng.choice([0, 0.001, 1]), rng.randint(1, 20)):
        finished_count = rng.randint(0, len(task))
        finished += task[:finished_count]
        planner.retry_jobs(task[finished_count:])
    assert sorted(job.block for job in finished) == [job.block for job in jobs]


def test_failed_cell_is_skipped_and_retries_run_alone(cells):
    failing_jobs, other_jobs = make_jobs(cells[0], 3), make_jobs(cells[1], 3)
    planner = TaskPlanner(JobQueue(failing_jobs + other_jobs))
    planner.retry_jobs(planner.pop_task_jobs(60, 1)[2:5], "lost")
    planner.queue.record_outcome(JobOutcome(0, failing_jobs[0].block, BlockFailure("diverged")))
    assert list(iter(lambda: planner.pop_task_jobs(60, 1), [])) == [
        [other_jobs[0]],
        [other_jobs[1]],
    ]


def test_repeatedly_lost_block_stops_the_run(cells):
    planner = TaskPlanner(JobQueue(make_jobs(cells[0], 1)))
    for _ in range(MAX_ATTEMPTS - 1):
        planner.retry_jobs(planner.pop_task_jobs(1, 1), "it died")
    with pytest.raises(StoppedError, match=r"0 to 3 of cell 0 were lost 6 times.*it died"):
        planner.retry_jobs(planner.pop_task_jobs(1, 1), "it died")


def test_task_reserves_the_memory_of_its_largest_block(cells):
    description = cells[0].description.model_copy(update={"dataset_bytes": 1e8})
    cell = cells[0].model_copy(update={"description": description})
    jobs = [Job(cell, Block(0, 4, 1)), Job(cell, Block(4, 9, 1))]
    assert estimate_memory(jobs) == 5e8 + 400e6
