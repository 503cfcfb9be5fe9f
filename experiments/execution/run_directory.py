"""The directory of a run in progress: locking it, and committing finished blocks."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from rich.filesize import decimal

from fedgap.experiments.execution.noise_secret import create_noise_secret, read_noise_secret
from fedgap.experiments.execution.resume import merge_stored_manifest, read_stored_manifest
from fedgap.experiments.planning.sizing import (
    check_block_count,
    estimate_log_bytes,
    estimate_results_bytes,
)
from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.errors import DamageError, InputError
from fedgap.protocol.log.block_checksums import MESSAGES_FILE, verify_checksums
from fedgap.protocol.log.manifest import (
    Manifest,
    check_path_encoding,
    create_private_directory,
    get_block_directory,
    get_cell_directory,
    read_manifest_json,
    translate_directory_errors,
    write_manifest_json,
)
from fedgap.protocol.rounds.messages import BlockFailure
from fedgap.server.rounds import Job, JobOutcome

_LOCK_FILE, _STAGING_PREFIX = ".lock", ".staging-"
_DISK_MARGIN_BYTES, _MIN_EVICTED_BYTES = 2e6, 8e6
_BLOCK_NAME = re.compile("[0-9]{8}-[0-9]{8}")
_DatasetRange = tuple[ResolvedConfig, int, int]  # a cell, and its start and stop dataset indices


class RunDirectory:
    """A locked run directory. Workers write only under `staging_directory`."""

    def __init__(self, directory: Path, manifest: Manifest) -> None:
        self.path, self.manifest = directory, manifest
        self.staging_directory = Path(
            tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=directory.resolve())
        )
        self._verified_blocks: set[Path] = set()
        self._evictions = ThreadPoolExecutor(1)

    def update_manifest(self, **changes: Any) -> None:
        """Apply `changes` to the manifest's fields, in memory and on disk."""
        self.manifest = self.manifest.model_copy(update=changes)
        self.manifest.write(self.path)

    def list_pending_jobs(self, manifest: Manifest) -> list[Job]:
        """Return a job for each block of `manifest` that is absent or corrupt.

        Raises:
            InputError: The run has too many blocks, or does not fit on the disk. This is checked
                first, because listing takes time and memory.
        """
        check_block_count(manifest.cells)
        self._check_disk_space_for_ranges(
            (cell, start, cell.datasets)
            for cell in manifest.cells
            if cell.index not in manifest.failures
            and (start := len(_list_block_directories(self.path, cell)) * cell.block)
            < cell.datasets - 1
        )
        jobs = list(_iterate_pending_jobs(self.path, manifest, self._verified_blocks))
        noise_secret = read_noise_secret(self.path, manifest) if jobs else None
        return [job._replace(noise_secret=noise_secret) for job in jobs]

    def check_disk_space(self, jobs: list[Job]) -> float:
        """Return the estimated bytes of the logs of `jobs` and of the results.

        Raises:
            InputError: The disk has less free space.
        """
        ranges: list[_DatasetRange] = []
        for cell, block, _ in jobs:
            is_adjacent = ranges and ranges[-1][0] is cell and ranges[-1][2] == block.start
            ranges.append((cell, ranges.pop()[1] if is_adjacent else block.start, block.stop))
        return self._check_disk_space_for_ranges(ranges)

    def _check_disk_space_for_ranges(self, ranges: Iterable[_DatasetRange]) -> float:
        log_bytes = sum(
            estimate_log_bytes(
                cell, start * cell.study.replicates.runs, stop * cell.study.replicates.runs
            )
            for cell, start, stop in ranges
        )
        result_bytes = estimate_results_bytes(self.manifest.cells)
        if log_bytes and log_bytes + result_bytes + _DISK_MARGIN_BYTES > (
            free_bytes := shutil.disk_usage(self.path).free
        ):
            raise InputError(
                f"The logs need about {decimal(int(log_bytes))} of disk and the results "
                f"{decimal(int(result_bytes))}, but {self.path} has {decimal(free_bytes)} free. Make room, "
                "lower replicates.datasets, or set log.payloads to keep the payloads of only the "
                "first few federations."
            )
        return log_bytes + result_bytes

    def commit_block(self, outcome: JobOutcome) -> None:
        """Move a finished block out of staging, or record why its cell failed."""
        if isinstance(outcome.result, BlockFailure):
            self.update_manifest(
                failures={outcome.cell: outcome.result.reason} | self.manifest.failures
            )
            return
        block_directory = get_block_directory(self.path, outcome.cell, outcome.block)
        with translate_directory_errors(block_directory.parent):
            block_directory.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(block_directory):
            self._remove_block(block_directory)
        outcome.result.rename(block_directory)
        self._verified_blocks.add(block_directory)
        if (block_directory / MESSAGES_FILE).stat().st_size > _MIN_EVICTED_BYTES and hasattr(
            os, "posix_fadvise"
        ):
            self._evictions.submit(_drop_from_page_cache, block_directory / MESSAGES_FILE)

    def close(self) -> None:
        """Delete the staging directory, with any unfinished blocks."""
        self._evictions.shutdown(cancel_futures=True)
        shutil.rmtree(self.staging_directory, ignore_errors=True)

    def remove_superseded_blocks(self) -> None:
        """Remove the partial last block of a run that is being extended, so that it is rerun."""
        for cell in self.manifest.cells:
            stored = _list_block_directories(self.path, cell)
            blocks = cell.list_blocks() if stored else ()
            planned = {get_block_directory(self.path, cell.index, block) for block in blocks}
            for block_directory in {*stored} - planned:
                if int(block_directory.name.partition("-")[0]) < cell.datasets:
                    self._remove_block(block_directory)

    def _remove_block(self, block_directory: Path) -> None:
        """Delete a block. It is renamed first, so that an interruption leaves no partial block."""
        with tempfile.TemporaryDirectory(dir=self.staging_directory) as temporary_directory:
            block_directory.rename(Path(temporary_directory, "block"))


@contextmanager
def lock_run_directory(directory: Path, manifest: Manifest) -> Iterator[RunDirectory]:
    """Create `directory` with owner-only access, or reopen it for the same study, and lock it.

    Raises:
        InputError: It belongs to another study, or another process has locked it.
    """
    check_path_encoding(directory.absolute())
    merge_stored_manifest(directory, manifest)  # raises before anything is modified
    with _acquire_lock(directory):
        manifest = merge_stored_manifest(
            directory, manifest
        )  # another run may have ended meanwhile
        for stale_directory in directory.glob(f"{_STAGING_PREFIX}*"):
            shutil.rmtree(stale_directory, ignore_errors=True)
        with translate_directory_errors(directory):
            run_directory = RunDirectory(directory, create_noise_secret(directory, manifest))
        with closing(run_directory):
            yield run_directory


def reuse_finished_run(directory: Path, new: Manifest) -> bool:
    """Return whether `directory` contains the finished run of `new`, written by other versions.

    Its manifest is then left as it was written, apart from [analysis].
    """
    old = read_stored_manifest(directory, new)
    if not old or old.versions == new.versions or not old.finished:
        return False
    if old.study.replicates != new.study.replicates or any(
        _iterate_pending_jobs(directory, old, set())
    ):
        return False
    if old.study.analysis != new.study.analysis:
        with _acquire_lock(directory):
            # Edit the raw JSON: the current classes would serialize an old manifest differently.
            content = read_manifest_json(directory)
            content["study"]["analysis"] = new.study.analysis.model_dump(mode="json")
            write_manifest_json(directory, content)
    return True


@contextmanager
def _acquire_lock(directory: Path) -> Iterator[None]:
    """Lock a file in `directory`. NFS does not share locks on a directory itself."""
    lock = FileLock(directory / _LOCK_FILE, timeout=0, mode=0o600)
    with translate_directory_errors(directory):
        create_private_directory(directory)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"Another fedgap run is using {directory}.") from None
    try:
        yield
    finally:
        lock.release()


def _iterate_pending_jobs(
    directory: Path, manifest: Manifest, verified_blocks: set[Path]
) -> Iterator[Job]:
    """Yield the jobs of absent or corrupt blocks. Skip `verified_blocks`, and add to that set."""
    for cell in manifest.cells:
        has_directory = get_cell_directory(directory, cell.index).exists()
        for block in () if cell.index in manifest.failures else cell.list_blocks():
            if not has_directory:
                yield Job(cell, block)
            elif (
                block_directory := get_block_directory(directory, cell.index, block)
            ) not in verified_blocks:
                try:
                    verify_checksums(block_directory, cell, block)
                    verified_blocks.add(block_directory)
                except DamageError:
                    yield Job(cell, block)


def _list_block_directories(directory: Path, cell: ResolvedConfig) -> list[Path]:
    """List the entries of the cell's directory that are named like blocks. Others are the user's."""
    entries = get_cell_directory(directory, cell.index).glob("*")
    return [entry for entry in entries if _BLOCK_NAME.fullmatch(entry.name)]


def _drop_from_page_cache(path: Path) -> None:
    """Evict a large log from the page cache: reusing its pages is faster than allocating new ones."""
    with path.open("rb") as file:
        os.fdatasync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
