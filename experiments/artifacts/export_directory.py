"""Write an export into a directory without replacing or deleting a file of the user's.

An index in the directory has the checksum of each exported file. A file may be replaced or deleted
only while its content matches that checksum.
"""

import json
import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import xxhash
from pydantic import TypeAdapter, ValidationError

from fedgap.protocol.errors import InputError
from fedgap.protocol.log.manifest import compute_file_checksum, write_file_atomically

_INDEX_NAME = ".fedgap-export.json"
type _Index = dict[str, list[str]]  # by relative path; two checksums while a file is replaced


def write_export(directory: Path, files: Mapping[str, bytes], input_path: Path | None) -> None:
    """Write `files` by their relative paths, and delete the earlier export's other files.

    Raises `InputError` before any change if that would affect `input_path` or a user's file.
    """
    try:
        index = _read_index(directory)
        owned = {
            name: checksum
            for name, checksums in index.items()
            if (checksum := _get_checksum(directory / name)) and checksum in checksums
        }
        _check_input(directory, {*files, *owned}, input_path)
        _check_conflicts(directory, files.keys() - owned.keys())

        new_index = {name: [xxhash.xxh3_128_hexdigest(content)] for name, content in files.items()}
        pending = {name: [old, *new_index.get(name, ())] for name, old in owned.items()}
        # The next export then also recognizes the files of an interrupted one.
        _write_file(directory / _INDEX_NAME, json.dumps(new_index | pending).encode())
        for name in owned.keys() - files.keys():
            _delete_file(directory, name)
        for name, content in files.items():
            _write_file(directory / name, content)
        _write_file(directory / _INDEX_NAME, json.dumps(new_index).encode())
    except OSError as error:
        raise InputError(
            f"Cannot write {error.filename or directory}: {error.strerror}. Choose another --out."
        ) from error
    for name in sorted(index.keys() - owned.keys() - files.keys()):
        if os.path.lexists(path := directory / name):
            logging.getLogger("fedgap").warning(
                f"{path} was modified after an earlier export, so it is kept. It is not part of "
                "this export."
            )


def _read_index(directory: Path) -> _Index:
    """Return the index of `directory`, without entries that point outside of it."""
    path = directory / _INDEX_NAME
    if not path.exists():
        return {}
    try:
        index: _Index = TypeAdapter(_Index).validate_json(path.read_bytes())
    except ValidationError as error:
        raise InputError(
            f"{path} is not a valid index of exported files. Choose another --out."
        ) from error
    return {
        name: checksums
        for name, checksums in index.items()
        if not Path(name).anchor and ".." not in Path(name).parts
    }


def _get_checksum(path: Path) -> str | None:
    """Return None unless `path` is a regular file, since an export writes nothing else."""
    return compute_file_checksum(path) if path.is_file(follow_symlinks=False) else None


def _check_input(directory: Path, names: Iterable[str], input_path: Path | None) -> None:
    for path in (directory / name for name in names):
        if input_path and path.exists() and path.samefile(input_path):
            raise InputError(
                f"--predict: the export would replace or delete its input, {input_path}. Move that "
                "file, or choose another --out."
            )


def _check_conflicts(directory: Path, names: Iterable[str]) -> None:
    """Raise `InputError` if any of `names` exists, or has a parent that is not a directory."""
    paths = {directory / name for name in names}
    parents = {parent for path in paths for parent in path.parents if not parent.is_dir()}
    if conflicts := sorted(filter(os.path.lexists, paths | parents)):
        others = f" and {len(conflicts) - 1:,} more" if len(conflicts) > 1 else ""
        raise InputError(
            f"The export would replace {conflicts[0]}{others}, which fedgap has no record of "
            "writing or which was modified since. Nothing was written. Choose another --out, or "
            "move what is there. If an earlier version of fedgap exported it, delete that export."
        )


def _write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file_atomically(path, content)


def _delete_file(directory: Path, name: str) -> None:
    """Delete `name`, and the subdirectories of `directory` that become empty."""
    (directory / name).unlink()
    with suppress(OSError):
        for parent in Path(name).parents[:-1]:
            (directory / parent).rmdir()
