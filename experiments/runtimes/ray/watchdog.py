"""The watchdog process of a Ray worker. It kills a frozen worker, and removes the run's files.

The worker writes a byte to the watchdog's standard input several times a second, and both hold one
shared lock on the node's directory. Ray ends a job's workers when its driver exits for any reason,
and the last watchdog on a node then removes the user's files.

This file runs through `python -c`, because a node may have no fedgap. It therefore cannot import
`supervision.liveness`.
"""

import os
import select
import shutil
import signal
import sys
from contextlib import suppress

import psutil

_TICK_SECONDS = 0.25


def watch_worker(worker: psutil.Process, timeout_seconds: float) -> None:
    """Block until `worker` exits, or kill it once it has been idle for `timeout_seconds`.

    A long library call can prevent heartbeats, so running or being runnable also counts as
    activity. Idle time is counted in ticks, which excludes time in which the machine is suspended.
    """
    idle_seconds, cpu_times = 0.0, None
    while idle_seconds < timeout_seconds:
        if select.select([0], [], [], _TICK_SECONDS)[0]:
            if not os.read(0, 4096):
                return
            idle_seconds = 0
            continue
        previous_cpu_times, cpu_times = cpu_times, worker.cpu_times()[:2]
        is_active = cpu_times != previous_cpu_times or _is_runnable(worker)
        idle_seconds = 0 if is_active else idle_seconds + _TICK_SECONDS
    worker.kill()
    print(
        f"Replacing a Ray worker (process {worker.pid}): it was silent for {timeout_seconds:g} s."
    )


def _is_runnable(worker: psutil.Process) -> bool:
    """Return whether any thread is runnable. Blocks do not run in the main thread."""
    for thread_id in [thread.id for thread in worker.threads()] if psutil.LINUX else [worker.pid]:
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(thread_id).status() == psutil.STATUS_RUNNING:
                return True
    return False


def main(pid: int, timeout_seconds: float, lock_fd: int, directory: str, detach: bool) -> None:
    """Watch worker `pid`, then remove `directory` unless another worker has locked it.

    `lock_fd` is the worker's locked file descriptor of `directory`.
    """
    import fcntl

    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A batch system also sends it to the worker.
    with suppress(psutil.Error):
        worker = psutil.Process(pid)
        if detach and os.fork():  # Ray kills a worker's children together with the worker.
            return
        watch_worker(worker, timeout_seconds)
    fcntl.flock(lock_fd, fcntl.LOCK_UN)
    with suppress(OSError):  # Another worker uses the directory, or its watchdog has removed it.
        fcntl.flock(lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(lock_fd), os.lstat(directory)):
            shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]), sys.argv[4], bool(sys.argv[5]))
