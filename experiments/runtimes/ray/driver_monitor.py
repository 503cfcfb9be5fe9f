"""Detects a stopped Ray driver, and the stopped or dead processes of its private cluster.

This runs in fedgap's main process. Some Ray calls hold the GIL for seconds, so a driver that sends
no heartbeat may be healthy, and the driver cannot reliably monitor other processes.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from fedgap.experiments.runtimes.supervision.liveness import HeartbeatMonitor

_CRITICAL_PROCESS_NAMES = ("gcs_server", "raylet")  # The head's database; the node's scheduler.
_POLL_SECONDS = 0.5


@contextmanager
def kill_unresponsive_processes(driver_argument: str, timeout_seconds: float) -> Iterator[None]:
    """While active, kill any process in the driver's tree that is stopped for `timeout_seconds`.

    The driver is the child with `driver_argument` on its command line. It is also killed when a
    critical process of its cluster dies, and the supervisor then replaces it.
    """
    stop_event = threading.Event()

    def watch_drivers() -> None:
        while not stop_event.wait(_POLL_SECONDS):
            for child in psutil.Process().children():
                with suppress(psutil.Error):
                    if driver_argument in child.cmdline():
                        _watch_driver(child, timeout_seconds, stop_event)

    threading.Thread(target=watch_drivers, daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()


def _watch_driver(
    driver: psutil.Process, timeout_seconds: float, stop_event: threading.Event
) -> None:
    monitors: dict[psutil.Process, HeartbeatMonitor] = {}  # One for each stopped process.
    critical_processes: set[psutil.Process] = set()
    while all(map(_is_alive, (driver, *critical_processes))) and not stop_event.is_set():
        previous_monitors, monitors = monitors, {}
        for process in (driver, *driver.children(recursive=True)):
            with suppress(psutil.Error):
                name = process.name()
                if name in _CRITICAL_PROCESS_NAMES and process.ppid() == driver.pid:
                    critical_processes.add(process)
                if process.status() != psutil.STATUS_STOPPED:
                    continue
                monitors[process] = previous_monitors.get(process) or HeartbeatMonitor(process.pid)
                if monitors[process].get_idle_seconds() > timeout_seconds:
                    message = "Killing %s (process %d), which was silent for %g s."
                    logging.getLogger("fedgap").warning(message, name, process.pid, timeout_seconds)
                    process.kill()
        stop_event.wait(_POLL_SECONDS)
    if not stop_event.is_set():
        driver.kill()


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False
