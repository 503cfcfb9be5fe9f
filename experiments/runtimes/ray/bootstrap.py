"""The entry point of a Ray task. It is pickled by value, because a node may have no fedgap.

Libraries are imported inside the functions, so that each machine uses its own installation.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

_HEARTBEAT_SECONDS = 0.2
TaskBlock = tuple[int, int, int, int, bytes | None]  # Cell index, start, stop, runs, noise secret.


class JobBundle(NamedTuple):
    """Everything that a node needs to run a plan's blocks. The driver sets the last three fields.

    Attributes:
        plan_json: The serialized plan.
        timeout_seconds: The idle time after which the watchdog kills a worker.
        environment: Variables to set in each worker.
        sys_path: The main process's `sys.path` for a private cluster, and otherwise None.
        source_files: The text of fedgap's source files, by relative path.
        user_files: The local paths of the user's files, by their relative path on a node.
        watchdog_source: The text of watchdog.py.
        directory_prefix: The path prefix of each node's directory. A relative one starts at the
            node's temporary directory.
        marker_path: A file in the staging directory. A node that sees it writes its blocks there.
    """

    plan_json: str
    timeout_seconds: float
    environment: dict[str, str]
    sys_path: list[str] | None = None
    source_files: dict[str, str] = {}
    user_files: dict[str, Path] = {}
    watchdog_source: str = ""
    directory_prefix: str = ""
    marker_path: str = ""


def append_chunk(directory: Path, name: str, content: bytes) -> None:
    """Append `content` to the file `directory / name`, creating it and its parents if needed."""
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    with (directory / name).open("ab") as file:
        file.write(content)


def run_task(
    bundle_refs: list[Any], blocks: list[TaskBlock], update_interval: float
) -> Iterator[Any]:
    """Yield None on starting, then a `TaskUpdate` at least every `update_interval` seconds.

    `bundle_refs` has one object reference, to the bundle and the chunks of the user's files.
    """
    is_first_task = not hasattr(sys.modules.get("fedgap"), "_ray_task_runner")
    if is_first_task:
        import ray

        bundle, chunk_refs = ray.get(bundle_refs[0])
        os.environ.update(bundle.environment)
        node_id = ray.get_runtime_context().get_node_id()
        directory = Path(tempfile.gettempdir(), f"{bundle.directory_prefix}-{node_id[:8]}")
        _start_watchdog(bundle, directory)
    yield None
    if is_first_task:
        is_remote = bundle.sys_path is None
        files_root = _unpack_bundle(directory, bundle, chunk_refs) if is_remote else None
        sys.path[:0] = bundle.sys_path or []
        from fedgap.experiments.runtimes.ray.task_runner import TaskRunner

        runner = TaskRunner(bundle.plan_json, files_root, directory, Path(bundle.marker_path))
        vars(sys.modules["fedgap"])["_ray_task_runner"] = runner
    yield from sys.modules["fedgap"]._ray_task_runner.run_blocks(blocks, update_interval)


def _start_watchdog(bundle: JobBundle, directory: Path) -> None:
    """Start this worker's watchdog, and a thread that sends it heartbeats and restarts it."""
    lock_fd, detach = _lock_node_directory(directory), bundle.sys_path is None
    arguments = os.getpid(), bundle.timeout_seconds, lock_fd, directory, detach or ""

    def spawn_watchdog() -> subprocess.Popen[bytes]:
        command = [sys.executable, "-Puc", bundle.watchdog_source, *map(str, arguments)]
        return subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, pass_fds=[lock_fd], start_new_session=detach
        )

    def send_heartbeats(watchdog: subprocess.Popen[bytes]) -> None:
        while True:
            try:
                assert watchdog.stdin
                watchdog.stdin.write(b".")
            except BrokenPipeError:
                watchdog = spawn_watchdog()
            watchdog.poll()
            time.sleep(_HEARTBEAT_SECONDS)

    threading.Thread(target=send_heartbeats, args=[spawn_watchdog()], daemon=True).start()


def _lock_node_directory(directory: Path) -> int:
    """Create `directory` if needed, and return a descriptor whose lock prevents its removal."""
    import fcntl

    while True:
        with suppress(FileExistsError):
            directory.mkdir(mode=0o700)
        with suppress(FileNotFoundError):  # The last watchdog has just removed it.
            lock_fd = os.open(directory, os.O_RDONLY | os.O_NOFOLLOW)
            if os.fstat(lock_fd).st_uid != os.getuid():
                raise PermissionError(f"{directory} belongs to another user.")
            fcntl.flock(lock_fd, fcntl.LOCK_SH)
            if os.path.samestat(os.fstat(lock_fd), directory.lstat()):
                return lock_fd


def _unpack_bundle(directory: Path, bundle: JobBundle, chunk_refs: list[Any]) -> Path:
    """Unpack `bundle` once per node, and use its fedgap unless the installed one is identical.

    Returns:
        The directory that mirrors "/" on the user's machine, and holds the user's files.
    """
    import ray
    from filelock import FileLock

    unpacked_directory, draft_directory = directory / "files", directory / "draft"
    with FileLock(directory / "lock"):
        if not unpacked_directory.exists():
            shutil.rmtree(draft_directory, ignore_errors=True)
            for name, text in bundle.source_files.items():
                append_chunk(draft_directory / "code", name, text.encode())
            for chunk_ref in chunk_refs:
                append_chunk(draft_directory / "study", *ray.get(chunk_ref))
            draft_directory.rename(unpacked_directory)
    with suppress(Exception):  # The node may have no fedgap, or any version of it.
        from fedgap.protocol.jit import source

        if source.read_source_files() == bundle.source_files:
            return unpacked_directory / "study"
    for name in [name for name in sys.modules if name.partition(".")[0] == "fedgap"]:
        del sys.modules[name]
    sys.path.insert(0, str(unpacked_directory / "code"))
    return unpacked_directory / "study"
