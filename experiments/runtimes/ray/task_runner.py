"""Runs a task's blocks in a Ray worker, each with its server and all of its clients."""

import os
import secrets
import shutil
import socket
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from threadpoolctl import threadpool_limits

from fedgap.experiments.planning import plugins
from fedgap.experiments.planning.plan import Plan
from fedgap.experiments.runtimes import ProgressCallback
from fedgap.experiments.runtimes.ray.task_update import (
    CHUNK_BYTES,
    FileChunk,
    TaskUpdate,
    read_file_chunks,
)
from fedgap.experiments.runtimes.worker import InProcessWorker
from fedgap.protocol.errors import InputError
from fedgap.protocol.log.manifest import compute_file_checksum
from fedgap.protocol.rounds.blocks import Block
from fedgap.protocol.rounds.messages import BlockFailure
from fedgap.server.job_queue import JobQueue
from fedgap.server.rounds import Job, JobOutcome

_NUMERIC_PACKAGES = ("numba", "numpy", "scikit-learn", "scipy", "torch")


class TaskRunner:
    """Runs all the tasks of one worker process, so that data is loaded only once.

    Args:
        plan_json: The serialized plan.
        files_root: The root of the copies of the user's files, or None on the user's machine.
        node_directory: This node's temporary directory for the run.
        marker_path: A file in the driver's staging directory. If this node has access to it,
            blocks are written there. Otherwise they are written to `node_directory` and sent.
    """

    def __init__(
        self, plan_json: str, files_root: Path | None, node_directory: Path, marker_path: Path
    ) -> None:
        plan = Plan.model_validate_json(plan_json)
        if files_root:
            study_directory = files_root / plan.study_directory.relative_to("/")
            study_directory.mkdir(parents=True, exist_ok=True)
            sys.path.insert(0, str(study_directory))
            plan = plan.model_copy(update={"study_directory": study_directory})
            _check_node_versions(plan)
        tempfile.tempdir = str(node_directory)  # So that temporary copies of data are removed too.
        threadpool_limits(1)
        self._worker, self._executor = InProcessWorker(plan), ThreadPoolExecutor(1)
        self._cells = {cell.index: cell for cell in plan.manifest.cells}
        self._has_shared_staging = _is_staging_writable(marker_path)
        self._staging_directory = marker_path.parent if self._has_shared_staging else node_directory
        self._is_warm = False  # The first block also loads data and kernels, so it is not timed.

    def run_blocks(
        self, blocks: list[tuple[int, int, int, int, bytes | None]], update_interval: float
    ) -> Iterator[TaskUpdate]:
        """Run `blocks`, each a `bootstrap.TaskBlock`, sequentially.

        An update is yielded every `update_interval` seconds, whenever `CHUNK_BYTES` of logs are
        ready to send, and at the end.
        """
        jobs = [
            Job(self._cells[cell_index], Block(start, stop, runs), noise_secret)
            for cell_index, start, stop, runs, noise_secret in blocks
        ]
        queue = JobQueue(jobs)
        update, byte_count, deadline = TaskUpdate(), 0, time.monotonic() + update_interval
        for job_index, job in enumerate(jobs):
            if queue.is_canceled(job):
                continue
            latest_progress, start_time = deque([0.0], maxlen=1), time.monotonic()
            future = self._executor.submit(self._execute_job, job, latest_progress.append)
            while (timeout := deadline - time.monotonic()) <= 0 or not wait([future], timeout).done:
                yield replace(update, progress=latest_progress[0])
                update, byte_count, deadline = TaskUpdate(), 0, time.monotonic() + update_interval
            outcome, seconds = future.result(), time.monotonic() - start_time
            queue.record_outcome(outcome)
            if isinstance(result := outcome.result, BlockFailure):
                update.finished.append((job_index, result))
                continue
            name = result.name if self._has_shared_staging else secrets.token_hex(8)
            for chunk in () if self._has_shared_staging else _drain_block_files(result, name):
                if byte_count + len(chunk[1]) > CHUNK_BYTES:
                    yield update
                    update, byte_count = TaskUpdate(), 0
                update.chunks.append(chunk)
                byte_count += len(chunk[1])
            update.finished.append((job_index, name))
            if self._is_warm:
                update.seconds[job_index] = seconds
            self._is_warm = True
        yield replace(update, is_last=True)

    def _execute_job(self, job: Job, report_progress: ProgressCallback) -> JobOutcome:
        (outcome,) = self._worker.execute_jobs(self._staging_directory, [job], report_progress)
        return outcome


def _is_staging_writable(marker_path: Path) -> bool:
    """Return whether this node can write to the marker's directory as the marker's owner.

    The owner must match, so that the user can read the logs.
    """
    with suppress(OSError):
        return marker_path.stat().st_uid == os.getuid() and os.access(marker_path.parent, os.W_OK)
    return False


def _drain_block_files(block_directory: Path, prefix: str) -> Iterator[FileChunk]:
    """Yield the chunks of a block's files, with paths under `prefix`, then remove the block."""
    for path in filter(Path.is_file, block_directory.rglob("*")):
        relative_path = path.relative_to(block_directory).as_posix()
        yield from read_file_chunks(f"{prefix}/{relative_path}", path)
    shutil.rmtree(block_directory)


def _check_node_versions(plan: Plan) -> None:
    """Raise `InputError` if a library or an installed plug-in differs: neither is in the bundle."""
    manifest, node_name = plan.manifest, f"The Ray node {socket.gethostname()}"
    for name in _NUMERIC_PACKAGES:
        version = next((package.version for package in metadata.distributions(name=name)), None)
        if version and version.split(".")[:2] != manifest.versions[name].split(".")[:2]:
            raise InputError(
                f"{node_name} has {name} {version}, and this machine {manifest.versions[name]}, "
                "so their results would differ. Install the same version on every node."
            )
    for name, path in plugins.find_source_files(cell.study for cell in manifest.cells).items():
        if compute_file_checksum(path) != manifest.inputs.get(f"plug-in {name}"):
            raise InputError(f"{node_name} has another version of the plug-in {name}, at {path}.")
