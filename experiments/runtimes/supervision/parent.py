"""The main program of every child process, and its connection to fedgap's main process.

Messages are pickled over the child's standard input and output. The child exits when its input
closes, which also happens when the main process is killed.
"""

import gc
import os
import pickle
import pkgutil
import shutil
import sys
import threading
import time
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from typing import Any

import psutil

from fedgap.experiments.runtimes import JobExecutor, WorkerLostError
from fedgap.experiments.runtimes.supervision.liveness import kill_process_tree
from fedgap.protocol.rounds import wire

READY_MARKER = b"fedgap's child is ready\n"  # Output before this comes from interpreter startup.
_HEARTBEAT_SECONDS = 0.25


class ParentConnection:
    """A child's connection to the main process.

    Attributes:
        cleanup: Callbacks that run when the child shuts down.
    """

    def __init__(self, scratch_directory: str) -> None:
        self._input, self._output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # A plug-in must not block on input.
        os.dup2(2, 1)  # A plug-in's output must not mix with the messages or the results.
        self._scratch_directory, self._send_lock = scratch_directory, threading.Lock()
        self._inbox: SimpleQueue[bytes] = SimpleQueue()
        self.cleanup = ExitStack()
        self._output.write(READY_MARKER)

    def run(self) -> None:
        """Call the entry point. Even after an error, only the reader thread exits the process."""
        (reader := threading.Thread(target=self._read_until_closed)).start()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        name = "a child process"
        try:
            name, entry_point, sys_path = self.receive_message()
            function = pkgutil.resolve_name(entry_point)
            arguments = self.receive_message()
            sys.path[:0] = sys_path  # After the imports, so that no user module shadows a library.
            function(self, *arguments)
        except WorkerLostError as error:
            self.send_message(error)
        except Exception as error:
            self.send_message(wire.pack_error(error, name))
        finally:
            self.send_message(WorkerLostError())
            reader.join()

    def receive_message(self) -> Any:
        """Block until the main process's next message, and return it."""
        return pickle.loads(self._inbox.get())

    def serve_jobs(self, execute_jobs: JobExecutor) -> None:
        """Pass every received list of jobs to `execute_jobs`, until the process exits."""
        while True:
            for outcome in execute_jobs(self.receive_message(), self.send_message):
                self.send_message(outcome)
            self.send_message(None)

    def send_message(self, message: object) -> None:
        """Send a picklable `message` to the main process."""
        content = pickle.dumps(message)
        with self._send_lock, suppress(OSError):  # On a broken pipe, shutdown has already begun.
            self._output.write(content)
            self._output.flush()

    def _send_heartbeats(self) -> None:
        while True:
            self.send_message(...)
            time.sleep(_HEARTBEAT_SECONDS)

    def _read_until_closed(self) -> None:
        """Queue incoming messages until the input closes, then clean up and exit the process.

        Messages are pickled twice, so that this thread never blocks on an import.
        """
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                self._inbox.put(pickle.load(self._input))
        try:
            self.cleanup.close()
        finally:
            with suppress(OSError):  # The process must exit even with no free file descriptor.
                kill_process_tree(psutil.Process())
            if self._scratch_directory:
                shutil.rmtree(self._scratch_directory, ignore_errors=True)
            os._exit(0)


if __name__ == "__main__":  # Arguments: the scratch directory, and a name for `ps` to show.
    gc.set_threshold(50_000)  # Imports allocate many objects, none of which is garbage.
    ParentConnection(sys.argv[1]).run()
