"""Starts the child processes of every runtime, sends them jobs, replaces them and stops them.

This module runs in fedgap's main process, and `ParentConnection` in each child. A child leads its
own process group, so Ctrl-C reaches only the main process. Children are spawned and never forked,
because forking is unsafe on macOS.
"""

import logging
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self

import psutil

from fedgap.experiments.runtimes import JobExecutor, ProgressCallback, WorkerLostError
from fedgap.experiments.runtimes.supervision.liveness import HeartbeatMonitor, kill_process_tree
from fedgap.experiments.runtimes.supervision.parent import READY_MARKER, ParentConnection
from fedgap.protocol.clock import DEFAULT_TIMEOUT_SECONDS
from fedgap.protocol.errors import StoppedError
from fedgap.protocol.rounds import wire
from fedgap.server.retries import run_with_retries
from fedgap.server.rounds import Job, JobOutcome

_MAX_CONSECUTIVE_LOSSES = 5
_POLL_SECONDS = 0.2
_MIN_CPU_SECONDS_PER_POLL = 0.025  # Threads that only wait for the GIL use less than this.


@contextmanager
def supervise_workers(
    name: str,
    entry_point: str,
    *arguments: object,
    environment: Mapping[str, str],
    count: int = 1,
    scratch_directory: Path | None = None,
    grace_seconds: float = 3,
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
) -> Iterator[list[JobExecutor]]:
    """Start `count` worker processes, and yield a job executor for each.

    A lost worker is replaced, and its replacement receives the jobs that have no outcome yet.

    Args:
        name: What error messages call a worker.
        entry_point: A "module:function", called with a `ParentConnection` and `arguments`.
        arguments: Picklable arguments of the entry point.
        environment, scratch_directory, grace_seconds, timeout_seconds: See `ProcessSupervisor`.
        count: The number of workers.
    """
    with ProcessSupervisor(
        environment, timeout_seconds, scratch_directory, grace_seconds
    ) as supervisor:
        workers = [supervisor.start_process(name, entry_point) for _ in range(count)]
        for worker in workers:
            worker.send_message(arguments)

        def run_attempt(
            index: int, jobs: Sequence[Job], report_progress: ProgressCallback
        ) -> Iterator[JobOutcome]:
            try:
                yield from workers[index].execute_jobs(jobs, report_progress)
            except WorkerLostError:
                workers[index].kill_tree()
                workers[index] = supervisor.start_process(name, entry_point)
                workers[index].send_message(arguments)
                raise

        yield [partial(execute_with_retries, partial(run_attempt, index)) for index in range(count)]


def execute_with_retries(
    execute_jobs: JobExecutor, jobs: Sequence[Job], report_progress: ProgressCallback
) -> Iterator[JobOutcome]:
    """Call `execute_jobs`, and again with the unfinished jobs after each `WorkerLostError`."""
    return run_with_retries(
        lambda unfinished_jobs: execute_jobs(unfinished_jobs, report_progress),
        jobs,
        WorkerLostError,
        _MAX_CONSECUTIVE_LOSSES,
        logging.getLogger("fedgap").warning,
    )


class ProcessSupervisor:
    """A context manager that starts child processes, and stops all of them on exit.

    Args:
        environment: The children's environment variables.
        timeout_seconds: A child with no heartbeat and no CPU use for this long is killed.
        scratch_directory: The children's working directory, which they remove when they exit.
        grace_seconds: How long the children may take to clean up before they are killed.
        on_loss: Called from another thread with the error of a child that failed.
    """

    def __init__(
        self,
        environment: Mapping[str, str],
        timeout_seconds: float,
        scratch_directory: Path | None = None,
        grace_seconds: float = 3,
        on_loss: Callable[[Exception], None] = lambda _: None,
    ) -> None:
        self._create_process = partial(
            WorkerProcess, environment, timeout_seconds, scratch_directory, on_loss
        )
        self._grace_seconds, self._lock, self._is_closed = grace_seconds, threading.Lock(), False
        self.processes: list[WorkerProcess] = []

    def start_process(self, name: str, entry_point: str) -> WorkerProcess:
        """Start a child that imports `entry_point`, a "module:function", and waits for arguments.

        Raises:
            StoppedError: The supervisor has already exited.
        """
        with self._lock:
            if self._is_closed:
                raise StoppedError("The run has ended.")
            self.processes.append(process := self._create_process(name))
        sys_path = [str(Path(entry).absolute()) for entry in sys.path]
        process.send_message((name, entry_point, sys_path))
        return process

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock, ExitStack() as cleanup:
            self._is_closed = True
            for process in self.processes:
                cleanup.callback(process.kill_tree)
                process.request_shutdown()
            deadline = time.monotonic() + self._grace_seconds
            for process in self.processes:
                process.exited.wait(deadline - time.monotonic())


class WorkerProcess:
    """A handle to one child process.

    Attributes:
        failure: The error to raise once the child has failed, and None until then.
        exited: Set when the child's output has closed, or the child has been killed.
    """

    def __init__(
        self,
        environment: Mapping[str, str],
        timeout_seconds: float,
        scratch_directory: Path | None,
        on_loss: Callable[[Exception], None],
        name: str,
    ) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-Pum", ParentConnection.__module__, scratch_directory or "", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            cwd=scratch_directory,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # For Windows.
        )
        pid = self._process.pid
        self._name, self._on_loss = f"{name} (process {pid})", on_loss
        self._psutil_process = psutil.Process(pid)
        self._heartbeat_monitor = HeartbeatMonitor(pid, _MIN_CPU_SECONDS_PER_POLL)
        self._outbox: SimpleQueue[bytes] = SimpleQueue()
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._kill_lock, self._is_killed = threading.Lock(), False
        self.failure: Exception | None = None
        self.exited = threading.Event()
        enforce_timeout = partial(self._enforce_timeout, timeout_seconds)
        for target in (self._write_messages, self._read_messages, enforce_timeout):
            threading.Thread(target=target, daemon=True).start()

    def send_message(self, message: object) -> None:
        """Queue `message` for the child. This never blocks, since the child may be unresponsive."""
        self._outbox.put(pickle.dumps(message))

    def receive_message(self) -> Any:
        """Block until the child's next message and return it, or raise the child's failure."""
        if isinstance(message := self._inbox.get(), Exception):
            self._inbox.put(message)  # Later calls must raise it too.
            raise message
        return message

    def execute_jobs(
        self, jobs: Sequence[Job], report_progress: ProgressCallback
    ) -> Iterator[JobOutcome]:
        """Run `jobs` in the child, which sends outcomes and progress values, and finally None."""
        self.send_message(jobs)
        while (message := self.receive_message()) is not None:
            if isinstance(message, JobOutcome):
                yield message
            else:
                report_progress(message)

    def request_shutdown(self) -> None:
        """Close the child's standard input, which makes it clean up and exit."""
        self._record_failure(StoppedError("The run has ended."), is_loss=False)
        self._outbox.put(b"")

    def kill_tree(self) -> None:
        """Kill the child and all of its descendants."""
        with self._kill_lock:
            if not self._is_killed:
                kill_process_tree(self._psutil_process)
                self._process.wait()
                self._is_killed = True
        self.request_shutdown()
        self.exited.set()

    def _record_failure(self, error: Exception, is_loss: bool = True) -> None:
        if self.failure is None:
            self.failure = error
            self._inbox.put(error)
            if is_loss:
                self._on_loss(error)

    def _create_exit_error(self) -> WorkerLostError:
        return WorkerLostError(f"Lost {self._name}, perhaps for lack of memory.")

    def _write_messages(self) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:
            while content := self._outbox.get():
                pickle.dump(content, pipe)
                pipe.flush()

    def _read_messages(self) -> None:
        """Dispatch the child's output: `...` is a heartbeat, and `bytes` is a packed error."""
        assert self._process.stdout
        with suppress(EOFError, OSError, pickle.UnpicklingError), self._process.stdout as pipe:
            while (line := pipe.readline()) and not line.endswith(READY_MARKER):
                pass
            while True:
                message = pickle.load(pipe)
                self._heartbeat_monitor.record_heartbeat()
                if isinstance(message, bytes):
                    self._record_failure(wire.unpack_error(message))
                elif isinstance(message, WorkerLostError):
                    self._record_failure(message if message.args else self._create_exit_error())
                elif message is not ...:
                    self._inbox.put(message)
        self._record_failure(self._create_exit_error())
        self.exited.set()

    def _enforce_timeout(self, timeout_seconds: float) -> None:
        """Kill an idle child. This also detects a dead child whose fork keeps its output open."""
        while not self.exited.wait(_POLL_SECONDS):
            idle_seconds = self._heartbeat_monitor.get_idle_seconds()
            if idle_seconds > timeout_seconds and self.failure is None:
                message = f"Lost {self._name}, which was silent for {timeout_seconds:g} s."
                self._record_failure(WorkerLostError(message))
                self.kill_tree()
