"""Submits jobs as Ray tasks, early enough for an autoscaler to see them, and retries lost ones."""

import inspect
import secrets
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import ray
from ray import exceptions

from fedgap.experiments.runtimes import ProgressCallback
from fedgap.experiments.runtimes.ray import bootstrap, watchdog
from fedgap.experiments.runtimes.ray.cluster_monitor import ClusterMonitor
from fedgap.experiments.runtimes.ray.task_planner import TaskPlanner, estimate_memory
from fedgap.experiments.runtimes.ray.task_update import TaskUpdate, read_file_chunks
from fedgap.protocol.clock import get_active_time
from fedgap.protocol.errors import FedgapError, InputError, StoppedError
from fedgap.protocol.log.block_checksums import verify_checksums
from fedgap.protocol.rounds.messages import BlockFailure
from fedgap.server.job_queue import JobQueue
from fedgap.server.rounds import Job, JobOutcome

TASKS_PER_SECOND = 100  # Target over the cluster: on 1,000 CPUs, a task takes 10 s.
_MIN_QUEUED_TASKS = 1024  # If the study has that many. An autoscaler sees this as the CPU demand.
_MAX_BUFFERED_UPDATES = 4  # Backpressure: how far a worker may run ahead of the driver.
_WORKER_STARTUP_SECONDS = 10  # The time that Ray may need to start a worker.
_WORKER_LOSS_ERRORS = (
    exceptions.LocalRayletDiedError,
    exceptions.NodeDiedError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,
    exceptions.WorkerCrashedError,
)


@dataclass
class _SubmittedTask:
    jobs: dict[int, Job]  # The jobs with no outcome yet, by their index in the task.
    memory_bytes: int
    has_started: bool = False
    progress: float = 0
    partial_directories: set[str] = field(default_factory=set)  # Of partly received blocks.


class ClusterExecutor:
    """Runs jobs on the Ray cluster to which this process is connected.

    Each task reserves one CPU, `gpus_per_task` GPUs and the estimated memory of its largest block.

    Args:
        bundle: The plan, code and data that the nodes need.
        staging_directory: The directory in which block directories are created.
        max_tasks: The limit on running and queued tasks, or None to follow the cluster's size.
        node_base_directory: The parent of each node's directory for this run. A relative path
            starts at the node's temporary directory.
        gpus_per_task: May be a fraction.
    """

    def __init__(
        self,
        bundle: bootstrap.JobBundle,
        staging_directory: Path,
        max_tasks: int | None,
        node_base_directory: Path,
        gpus_per_task: float,
    ) -> None:
        ray.cloudpickle.register_pickle_by_value(bootstrap)  # type: ignore[no-untyped-call]
        self._staging_directory, self._max_tasks = staging_directory, max_tasks
        self._timeout_seconds = bundle.timeout_seconds
        resources = {"CPU": 1.0}
        options: dict[str, Any] = {"_generator_backpressure_num_objects": _MAX_BUFFERED_UPDATES}
        if gpus_per_task:
            resources["GPU"] = gpus_per_task
            options |= {"num_gpus": gpus_per_task, "max_calls": 0}  # 0 lets Ray reuse GPU workers.
        self._monitor = ClusterMonitor(resources, bundle.timeout_seconds)
        # Ray's own retry would repeat the blocks that a task has already delivered.
        self._remote: Any = ray.remote(num_cpus=1, max_retries=0, **options)(bootstrap.run_task)
        self._get_remote = cache(lambda memory_bytes: self._remote.options(memory=memory_bytes))
        self._is_private = bundle.sys_path is not None
        run_name = f"fedgap-{secrets.token_hex(8)}"
        (staging_directory / run_name).touch()
        bundle = bundle._replace(
            watchdog_source=inspect.getsource(watchdog),
            directory_prefix=str(node_base_directory / run_name),
            marker_path=str(staging_directory / run_name),
        )
        chunk_refs = [
            ray.put(chunk)
            for name, path in bundle.user_files.items()
            for chunk in read_file_chunks(name, path)
        ]
        # Ray does not resolve a reference inside a list, so only a worker's first task fetches it.
        self._bundle_refs = [ray.put((bundle, chunk_refs))]
        self._tasks: dict[Any, _SubmittedTask] = {}  # By the task's stream of updates.
        self._last_start_time = get_active_time()

    def execute_jobs(
        self, jobs: Sequence[Job], report_progress: ProgressCallback
    ) -> Iterator[JobOutcome]:
        """Yield the outcomes of `jobs`. Each block is written under the staging directory."""
        if self._is_private and jobs:
            self._monitor.check_memory(estimate_memory(jobs))
        planner, self._last_start_time = TaskPlanner(JobQueue(jobs)), get_active_time()
        while self._submit_tasks(planner):
            # `ray.wait` takes time for every stream, so a long queue is polled less often.
            streams = _wait_for_streams(list(self._tasks), 0.02 + 2e-4 * len(self._tasks))
            for _ in range(_MAX_BUFFERED_UPDATES + 1):
                for stream in streams:
                    yield from self._receive_update(stream, planner)
                streams = _wait_for_streams([*filter(self._tasks.__contains__, streams)], 0)
            tasks = self._tasks.values()
            report_progress(sum(task.progress for task in tasks))
            self._monitor.check_health(
                has_running_tasks=any(task.has_started for task in tasks),
                memory_bytes=min((task.memory_bytes for task in tasks), default=0),
            )
            self._cancel_unstarted_tasks(planner)

    def cancel_running_tasks(self) -> None:
        """Cancel the started tasks. Ray then ends the workers, whose watchdogs clean the nodes."""
        for stream, task in list(self._tasks.items()):
            if task.has_started:
                ray.cancel(stream, force=True)

    def _submit_tasks(self, planner: TaskPlanner) -> bool:
        """Fill Ray's queue, so that a new node has work at once. Return whether any task remains."""
        slot_count = self._monitor.slot_count
        task_limit = self._max_tasks or max(2 * slot_count, _MIN_QUEUED_TASKS)
        task_seconds = min(slot_count, task_limit) / TASKS_PER_SECOND
        update_interval = max(task_seconds / 2, 1)
        while len(self._tasks) < task_limit and (
            jobs := planner.pop_task_jobs(task_seconds, task_limit)
        ):
            blocks = [
                (cell.index, block.start, block.stop, block.runs, noise_secret)
                for cell, block, noise_secret in jobs
            ]
            memory_bytes = estimate_memory(jobs)
            remote_function = self._get_remote(memory_bytes)
            stream = remote_function.remote(self._bundle_refs, blocks, update_interval)
            self._tasks[stream] = _SubmittedTask(dict(enumerate(jobs)), memory_bytes)
        return bool(self._tasks)

    def _receive_update(self, stream: Any, planner: TaskPlanner) -> Iterator[JobOutcome]:
        """Process a task's next update, or requeue its jobs if its worker was lost."""
        task = self._tasks[stream]
        try:
            update: TaskUpdate | None = ray.get(next(stream))
        except (exceptions.RayTaskError, *_WORKER_LOSS_ERRORS) as error:
            cause = error.cause if isinstance(error, exceptions.RayTaskError) else error
            if not isinstance(cause, _WORKER_LOSS_ERRORS):
                raise _convert_task_error(cause, str(error)) from None
            self._cancel_task(stream, planner, str(cause).strip().splitlines()[0])
            return
        if update is None:
            task.has_started, self._last_start_time = True, get_active_time()
            return
        for name, content in update.chunks:
            if (directory_name := name.partition("/")[0]) not in task.partial_directories:
                task.partial_directories.add(directory_name)
                (self._staging_directory / directory_name).mkdir(mode=0o700)
            bootstrap.append_chunk(self._staging_directory, name, content)
        for job_index, seconds in update.seconds.items():
            planner.record_duration(task.jobs[job_index], seconds)
        for job_index, result in update.finished:
            cell, block, _ = task.jobs.pop(job_index)
            if isinstance(result, BlockFailure):
                outcome = JobOutcome(cell.index, block, result)
            else:
                block_directory = self._staging_directory / result
                if result in task.partial_directories:
                    task.partial_directories.remove(result)
                    verify_checksums(block_directory, cell, block)
                outcome = JobOutcome(cell.index, block, block_directory)
            planner.queue.record_outcome(outcome)
            yield outcome
        task.progress = update.progress
        if update.is_last:
            del self._tasks[stream]

    def _cancel_unstarted_tasks(self, planner: TaskPlanner) -> None:
        """Cancel the unstarted tasks whose cells have failed, or all of them if they are stalled.

        They are stalled if none starts although a CPU is free. Ray has then assigned them to a
        worker that froze before its watchdog started.
        """
        last_busy_time = max(self._last_start_time, self._monitor.last_saturated_time)
        timeout_seconds = max(self._timeout_seconds, _WORKER_STARTUP_SECONDS)
        if is_stalled := get_active_time() - last_busy_time > timeout_seconds:
            self._last_start_time = get_active_time()
        elif not planner.queue.has_failures:
            return
        for stream, task in list(self._tasks.items()):
            is_canceled = all(map(planner.queue.is_canceled, task.jobs.values()))
            if not task.has_started and (is_stalled or is_canceled):
                self._cancel_task(stream, planner, None)

    def _cancel_task(self, stream: Any, planner: TaskPlanner, loss_reason: str | None) -> None:
        """Cancel a task, remove its partly received blocks, and requeue its unfinished jobs."""
        task = self._tasks.pop(stream)
        ray.cancel(stream, force=True)
        for directory_name in task.partial_directories:
            shutil.rmtree(self._staging_directory / directory_name)
        planner.retry_jobs(task.jobs.values(), loss_reason)


def _wait_for_streams(streams: list[Any], timeout: float) -> list[Any]:
    """Wait up to `timeout` seconds for all `streams`, and return those with an update ready."""
    return ray.wait(streams, num_returns=len(streams), timeout=timeout)[0] if streams else []


def _convert_task_error(cause: BaseException, traceback_text: str) -> Exception:
    """Return a user-facing error for a task's exception, or else one with its traceback."""
    if isinstance(cause, FedgapError):
        return cause
    if isinstance(cause, ModuleNotFoundError):
        return InputError(
            f"A Ray node cannot run this study: {cause}. Install that package on "
            "every node: only fedgap and your own modules are copied."
        )
    if isinstance(cause, OSError) and cause.errno:
        return StoppedError(f"A Ray node failed: {cause}.")
    return RuntimeError(traceback_text)
