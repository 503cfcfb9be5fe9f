"""The Ray driver, a child of fedgap's main process. A private cluster starts and ends with it."""

import logging
import math
from pathlib import Path

import ray

from fedgap.experiments.runtimes import WorkerLostError
from fedgap.experiments.runtimes.ray.bootstrap import JobBundle
from fedgap.experiments.runtimes.ray.cluster import ClusterExecutor
from fedgap.experiments.runtimes.supervision.parent import ParentConnection
from fedgap.protocol.errors import InputError

# No log passes through a private cluster's object store, so it need not grow with the worker count.
# On macOS, Ray rejects a size above 2 GB.
_OBJECT_STORE_BYTES = 100 << 20


def main(
    parent: ParentConnection,
    address: str | None,
    worker_count: int | None,
    gpu_count: int,
    bundle: JobBundle,
    staging_directory: Path,
) -> None:
    """Serve jobs on the cluster at `address`, or on a private cluster in the working directory."""
    if address:
        try:
            ray.init(address, logging_level=logging.ERROR)
        except Exception as error:
            raise InputError(f"RAY_ADDRESS={address}: cannot connect: {error}") from error
        executor = ClusterExecutor(
            bundle,
            staging_directory,
            max_tasks=worker_count,
            node_base_directory=Path(),
            gpus_per_task=gpu_count,
        )
        parent.cleanup.callback(executor.cancel_running_tasks)
    else:
        assert worker_count
        _start_private_cluster(worker_count, gpu_count)
        executor = ClusterExecutor(
            bundle,
            staging_directory,
            4 * worker_count,
            node_base_directory=Path.cwd(),
            gpus_per_task=gpu_count and 1 / math.ceil(worker_count / gpu_count),
        )
    parent.serve_jobs(executor.execute_jobs)


def _start_private_cluster(worker_count: int, gpu_count: int) -> None:
    try:
        ray.init(
            "local",
            num_cpus=worker_count,
            num_gpus=gpu_count,
            resources={"TPU": 0},  # Otherwise Ray queries the cloud metadata address for TPUs.
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
            _temp_dir=str(
                Path.cwd() / "ray"
            ),  # Ray makes it world-writable; its parent is private.
        )
    except Exception as error:  # Ray reports a frozen process with several exception classes.
        raise WorkerLostError(f"The private Ray cluster did not start: {error}") from error
