"""One copy of a dataset for all processes of a run on one machine.

The process that plans a run loads the rows, and saves them in a temporary directory that lasts
until it exits. Its workers memory-map those files. A process that cannot access them, as on another
machine, loads the rows itself. SIGTERM and SIGHUP delete the files before they end the process.
"""

import json
import os
import signal
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fedgap.client.sources.dataset.loading import LoadedDataset
from fedgap.protocol.errors import InputError

_METADATA_FILE = "metadata.json"
_directories: dict[str, str] = {}  # each dataset's directory, by cache key
_owned_directories: list[TemporaryDirectory[str]] = []  # created by this process


def load_shared_dataset(cache_key: str, load: Callable[[], LoadedDataset]) -> LoadedDataset:
    """Return the read-only dataset for `cache_key`, calling `load` only if it is not stored.

    Raises:
        InputError: The temporary directory has too little space.
    """
    if cache_key not in _directories or not Path(_directories[cache_key], _METADATA_FILE).exists():
        _directories[cache_key] = _save_dataset(load())
    directory = Path(_directories[cache_key])
    arrays = {path.stem: np.asarray(np.load(path, "r")) for path in directory.glob("*.npy")}
    return LoadedDataset(**json.loads((directory / _METADATA_FILE).read_bytes()) | arrays)


def get_directories() -> dict[str, str]:
    """Return the datasets' directories, for `register_directories` in another process."""
    return dict(_directories)


def register_directories(directories: Mapping[str, str]) -> None:
    """Reuse another process's `directories`, where they are accessible."""
    _directories.update(directories)


def clear_datasets() -> None:
    """Delete this process's copies, so that a new plan reloads rows that may have changed."""
    _directories.clear()
    while _owned_directories:
        _owned_directories[-1].cleanup()  # before `pop`, since a signal can interrupt it
        _owned_directories.pop()


def _install_signal_handlers() -> None:
    """Handle SIGTERM and SIGHUP, whose default action runs no finalizer of a temporary directory.

    A signal that the caller handles or ignores is left unchanged. Python allows only the main
    thread to set a handler.
    """
    if threading.current_thread() is threading.main_thread():
        for signal_number in signal.Signals:
            is_default = signal.getsignal(signal_number) == signal.SIG_DFL
            if is_default and signal_number.name in ("SIGTERM", "SIGHUP"):  # Windows has no SIGHUP
                signal.signal(signal_number, partial(_delete_rows_and_exit, os.getpid()))


def _delete_rows_and_exit(owner_pid: int, signal_number: int, _frame: object) -> None:
    """End the process with `signal_number`. A fork must not delete the files of `owner_pid`."""
    if os.getpid() == owner_pid:
        clear_datasets()
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
    os._exit(128 + signal_number)  # the default action does not end a container's PID 1


def _save_dataset(dataset: LoadedDataset) -> str:
    _install_signal_handlers()
    _owned_directories.append(
        directory := TemporaryDirectory(prefix="fedgap-rows-", ignore_cleanup_errors=True)
    )
    arrays = {
        name: value for name, value in dataset._asdict().items() if isinstance(value, np.ndarray)
    }
    metadata = {name: value for name, value in dataset._asdict().items() if name not in arrays}
    try:
        for name, array in arrays.items():
            np.save(Path(directory.name, name), array)
        Path(directory.name, _METADATA_FILE).write_text(json.dumps(metadata), "utf-8")
    except OSError as error:
        raise InputError(
            f"data: the workers' copy of the rows, {dataset.features.nbytes / 1e6:,.0f} MB, does not "
            f"fit in {Path(directory.name).parent}: {error}. Set TMPDIR to a directory with more "
            "free space."
        ) from error
    return directory.name
