"""What a Ray task and a block cost the two processes through which all of a cluster's work passes.

A private cluster of two CPUs runs the tasks, and the driver queues as many as it would on 1,000 CPUs.
So that two CPUs can reach such a rate, a worker does not train: it delivers a block that is an empty
log. The last row has real, small blocks, which are sent through the driver and checked there.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from rich.console import Console

from benchmarks.measure import print_table
from fedgap.experiments.execution.run import run_plan
from fedgap.experiments.planning.plan import Plan, make_plan
from fedgap.experiments.runtimes import JobExecutor, ProgressCallback
from fedgap.experiments.runtimes.ray import create_private_environment
from fedgap.experiments.runtimes.ray.bundling import create_local_bundle
from fedgap.experiments.runtimes.supervision.parent import ParentConnection
from fedgap.experiments.runtimes.supervision.supervisor import supervise_workers
from fedgap.server.rounds import Job, JobOutcome

QUEUED = 2000
STUDY = {
    "clients": 2,
    "rounds": 1,
    "replicates": {"block": 2},
    "data": {"source": "linear", "dimension": 4, "samples": 8},
    "model": {"kind": "linear"},
}


def main() -> None:
    """CPU time, once the cluster has started."""
    kinds = (1, True, 3000), (25, True, 25_000), (25, False, 1000)
    rows = (
        (size, "yes" if shared else "no", *_measure_costs(size, shared, n))
        for size, shared, n in kinds
    )
    print_table(
        "Milliseconds of CPU a block on Ray",
        ["blocks a task", "nodes write to --out", "driver", "fedgap", "Ray's head and raylet"],
        rows,
    )


def run_driver(parent: ParentConnection, size: int, shared: bool, *arguments: Any) -> None:
    """The real driver, with tasks of `size` blocks."""
    import ray

    from fedgap.experiments.runtimes.ray import cluster, driver, task_planner
    from fedgap.experiments.runtimes.ray.task_update import TaskUpdate
    from fedgap.protocol.log.block_checksums import MESSAGES_FILE

    def create_executor(
        bundle: Any, staging: Path, _: int, **options: Any
    ) -> cluster.ClusterExecutor:
        executor = cluster.ClusterExecutor(bundle, staging, QUEUED, **options)

        def write_empty_blocks(
            _: Any, blocks: list[Any], quiet: float
        ) -> Iterator[TaskUpdate | None]:
            yield None
            yield TaskUpdate()  # a task of 10 s reports once or twice on the way
            names = [f"block-{block[1]}" for block in blocks]
            for name in names:
                (staging / name / MESSAGES_FILE).parent.mkdir(parents=True)
                (staging / name / MESSAGES_FILE).touch()
            yield TaskUpdate(
                [], [*enumerate(names)], dict.fromkeys(range(len(names)), 0.4), is_last=True
            )

        if shared:
            executor._remote = ray.remote(**executor._remote._default_options)(write_empty_blocks)
        else:
            next(staging.glob("fedgap-*")).unlink()  # the file by which nodes find the directory
        return executor

    def pop_fixed_task(self: task_planner.TaskPlanner, *_: float) -> list[Job]:
        return [job for _ in range(size) for job in pop_single_job(self, 0, 1)]

    pop_single_job, task_planner.TaskPlanner.pop_task_jobs, driver.ClusterExecutor = (
        task_planner.TaskPlanner.pop_task_jobs,
        pop_fixed_task,
        create_executor,
    )
    driver.main(parent, *arguments)


def _measure_costs(size: int, shared: bool, blocks: int) -> list[float]:
    costs: list[float] = []

    def time_jobs(
        execute: JobExecutor, jobs: Sequence[Job], on_progress: ProgressCallback
    ) -> Iterator[JobOutcome]:
        yield from execute(jobs[:2], on_progress)
        (child,) = psutil.Process().children()
        head = [
            process for process in child.children() if process.name() in ("gcs_server", "raylet")
        ]
        groups = [[child], [psutil.Process()], head]
        before = [_sum_cpu_seconds(group) for group in groups]
        yield from execute(jobs[2:], on_progress)
        costs.extend(
            1e3 * (_sum_cpu_seconds(g) - b) / len(jobs[2:])
            for g, b in zip(groups, before, strict=True)
        )

    @contextmanager
    def start_runtime(plan: Plan, staging: Path, _: int | None) -> Iterator[JobExecutor]:
        with (
            tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as directory,
            supervise_workers(
                "the driver",
                "benchmarks.ray_driver:run_driver",
                *(size, shared, None, 2, 0, create_local_bundle(plan), staging),
                environment=create_private_environment(Path(directory))
                | {"PYTHONPATH": str(Path.cwd())},
                scratch_directory=Path(directory),
            ) as (execute,),
        ):
            yield partial(time_jobs, execute)

    with tempfile.TemporaryDirectory() as out:
        plan = make_plan(STUDY, {"replicates.datasets": 2 * blocks})
        run_plan(plan, Path(out), start_runtime, None, Console(quiet=True))
    return costs


def _sum_cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)
