"""The `ray` runtime: blocks run as tasks on an existing Ray cluster, or on a private local one.

The main process never imports Ray. Ray reads its settings from the environment only once, installs
a SIGTERM handler, and exits its driver when the head is lost, so the driver is a child process.
"""

import os
import secrets
import site
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from fedgap.experiments.planning.plan import Plan
from fedgap.experiments.runtimes import JobExecutor
from fedgap.experiments.runtimes.local import SINGLE_THREAD_ENVIRONMENT, choose_worker_count
from fedgap.experiments.runtimes.ray.bundling import create_local_bundle, create_remote_bundle
from fedgap.experiments.runtimes.ray.driver_monitor import kill_unresponsive_processes
from fedgap.experiments.runtimes.supervision.supervisor import supervise_workers
from fedgap.protocol.errors import InputError

_MIN_DRIVER_TIMEOUT_SECONDS = 60  # A healthy driver can block this long inside a Ray call.
_COMMON_ENVIRONMENT = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload the working directory.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}


@contextmanager
def start_runtime(
    plan: Plan, staging_directory: Path, worker_count: int | None
) -> Iterator[JobExecutor]:
    """Yield an executor that runs jobs on the cluster at RAY_ADDRESS, or else on a private one.

    `worker_count` is the size of a private cluster, or the limit on concurrent tasks on an
    existing one.

    Raises:
        InputError: RAY_ADDRESS is malformed or unreachable, or the plan's device is unusable.
    """
    address = _find_cluster_address()
    bundle = create_remote_bundle(plan) if address else create_local_bundle(plan)
    gpu_count = _count_gpus(plan, is_private=not address)
    if not address:
        worker_count = worker_count or gpu_count or choose_worker_count(plan)
    # Ray's sockets are in this directory, and a socket's path is limited to about 100 bytes.
    with (
        TemporaryDirectory(prefix="fedgap-", dir="/tmp", ignore_cleanup_errors=True) as directory,
        supervise_workers(
            "the Ray driver" if address else "the private Ray cluster",
            f"{__name__}.driver:main",
            *(address, worker_count, gpu_count, bundle, staging_directory),
            environment=(
                os.environ | _COMMON_ENVIRONMENT
                if address
                else create_private_environment(Path(directory))
            ),
            # Ray adds the driver's working directory to the workers' sys.path.
            scratch_directory=Path(directory),
            timeout_seconds=max(plan.timeout_seconds, _MIN_DRIVER_TIMEOUT_SECONDS),
        ) as (execute_jobs,),
        kill_unresponsive_processes(directory, plan.timeout_seconds),
    ):
        yield execute_jobs


def _count_gpus(plan: Plan, is_private: bool) -> int:
    """Return a private cluster's GPU count, or the GPUs per task on an existing cluster."""
    if ":" in plan.device:
        raise InputError(
            "--device: Ray deals out the GPUs. Write cuda, and limit them with CUDA_VISIBLE_DEVICES."
        )
    if is_private:
        plan.check_device()
    if plan.device != "cuda":
        return 0
    import torch

    return torch.cuda.device_count() if is_private else 1


def create_private_environment(home_directory: Path) -> dict[str, str]:
    """Return the environment of a Ray cluster that requires a new token and uses only loopback.

    This also writes a bootstrap file to `home_directory`. Without it, Ray queries the cloud
    metadata addresses to detect its provider.
    """
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    overrides = {
        "HOME": str(home_directory),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # At Ray's default of 15, any other load starves the run.
    }
    return inherited | SINGLE_THREAD_ENVIRONMENT | _COMMON_ENVIRONMENT | overrides


def _find_cluster_address() -> str | None:
    """Return RAY_ADDRESS, or None for a private cluster.

    The address is probed first, because Ray retries an unreachable one for many minutes.
    """
    address = os.environ.get("RAY_ADDRESS", "").strip()
    if address in ("", "local", "auto"):
        return address if address == "auto" else None
    host, _, port = address.rpartition(":")
    if "://" in address or not port.isdecimal():
        raise InputError(
            f"RAY_ADDRESS={address}: expected the head's HOST:PORT, or auto, on a node of the "
            "cluster. From any other machine, use `ray job submit`."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise InputError(f"RAY_ADDRESS={address}: no Ray cluster responds: {error}.") from error
    return address
