"""Liveness checks for local processes, and termination of process trees."""

import os
import time
from contextlib import suppress

import psutil

from fedgap.protocol.clock import get_active_time


class HeartbeatMonitor:
    """Tracks the activity of process `pid`: its heartbeats and its CPU use.

    A blocked process sends heartbeats from a thread. A process that holds the GIL cannot, but it
    is then running or runnable. CPU time counts as activity if it grows by more than
    `min_cpu_seconds` between two calls to `get_idle_seconds`.
    """

    def __init__(self, pid: int, min_cpu_seconds: float = 0) -> None:
        self._pid, self._min_cpu_seconds = pid, min_cpu_seconds
        self._cpu_seconds, self._last_activity_time = 0.0, get_active_time()

    def record_heartbeat(self) -> None:
        """Reset the idle time."""
        self._last_activity_time = get_active_time()

    def get_idle_seconds(self) -> float:
        """Sample the process's CPU use, and return the seconds since its last observed activity."""
        with suppress(psutil.Error):
            process = psutil.Process(self._pid)
            previous_seconds, self._cpu_seconds = self._cpu_seconds, sum(process.cpu_times()[:2])
            # Only on Linux does the status "running" mean running or runnable.
            is_runnable = psutil.LINUX and process.status() == psutil.STATUS_RUNNING
            if is_runnable or self._cpu_seconds - previous_seconds > self._min_cpu_seconds:
                self.record_heartbeat()
        return get_active_time() - self._last_activity_time


def kill_process_tree(root: psutil.Process) -> None:
    """Kill `root` and all of its descendants, except the calling process."""
    while [process for process in _find_process_tree(root) if _kill_if_alive(process)]:
        time.sleep(0.01)


def _find_process_tree(root: psutil.Process) -> set[psutil.Process]:
    """Return `root`, its descendants and, on POSIX, the orphans in the session that it leads."""
    processes = {root}
    with suppress(psutil.Error):
        processes.update(root.children(recursive=True))
    for pid in psutil.pids() if hasattr(os, "getsid") else ():
        with suppress(OSError, psutil.Error):
            if os.getsid(pid) == root.pid:
                processes.add(psutil.Process(pid))
    return processes


def _kill_if_alive(process: psutil.Process) -> bool:
    """Kill `process` unless it is the calling process, and return whether it was killed."""
    with suppress(psutil.Error):
        if process.pid != os.getpid() and process.status() != psutil.STATUS_ZOMBIE:
            process.kill()
            return True
    return False
