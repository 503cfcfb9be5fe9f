"""Resolution of `data.path` to input files and client names."""

import glob
import os
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from fedgap.protocol.config.objects import is_memory_table
from fedgap.protocol.errors import InputError, MissingInputError
from fedgap.protocol.log.manifest import compute_file_checksum
from fedgap.protocol.paths import check_local_path


class InputFile(NamedTuple):
    """One input file or in-memory table."""

    client_name: str  # used if each file is a client
    configured_path: str  # as written in the study, or as matched by its pattern
    path: Path  # or the name of an in-memory table

    def get_change_token(self) -> object:
        """Return a value that changes with the file. An in-memory table's name is its checksum."""
        stat = None if is_memory_table(self.configured_path) else self.path.stat()
        return stat and (stat.st_ino, stat.st_size, stat.st_ctime_ns)

    def compute_checksum(self) -> str:
        """Return the checksum of the content."""
        return (
            self.configured_path
            if is_memory_table(self.configured_path)
            else compute_file_checksum(self.path)
        )


def locate_inputs(paths: list[str] | dict[str, str], study_directory: Path) -> list[InputFile]:
    """Return the files of `paths` in order, with each pattern's matches in natural sort order.

    Raises:
        InputError: A path is a URI, a directory, missing or repeated, or a pattern has no match.
    """
    for configured_path in paths.values() if isinstance(paths, dict) else paths:
        check_local_path(configured_path)
    if isinstance(paths, dict):
        names, configured_paths = list(paths), list(paths.values())
    else:
        configured_paths = [
            match for pattern in paths for match in _expand_pattern(pattern, study_directory)
        ]
        numeric_names = [str(number) for number in range(len(configured_paths))]
        names = (
            numeric_names
            if any(map(is_memory_table, configured_paths))
            else _derive_client_names(configured_paths)
        )
    full_paths = [
        Path(text) if is_memory_table(text) else study_directory / text for text in configured_paths
    ]
    for path in full_paths:
        if os.path.isdir(path):  # noqa: PTH112, since Path's raises on a name that is too long
            raise InputError(
                f'data.path: {path} is a directory. Name its files, as in "DIR/*.csv".'
            )
        if not (os.path.lexists(path) or is_memory_table(str(path))):
            raise MissingInputError(f"data.path: {path} does not exist.")
    for path, count in Counter(
        path.resolve() if path.is_file() else path for path in full_paths
    ).items():
        if count > 1:
            raise InputError(f"data.path names {path} {count} times.")
    return [*map(InputFile, names, configured_paths, full_paths, strict=True)]


def _expand_pattern(pattern: str, study_directory: Path) -> list[str]:
    if not glob.has_magic(pattern) or os.path.lexists(study_directory / pattern):
        return [pattern]
    matches = glob.glob(pattern, root_dir=study_directory)  # noqa: PTH207
    if not matches:
        raise MissingInputError(f"data.path: no file matches {study_directory / pattern}.")
    return sorted(
        matches, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
    )


def _derive_client_names(paths: list[str]) -> list[str]:
    """Strip the common prefix and suffix of `paths`: `a/processed.va.data` may give `va`."""
    tokenized_paths = [re.split(r"(?<=[./])|(?=[./])", path) for path in paths]
    for end in (0, -1):
        while (
            min(map(len, tokenized_paths)) > 1
            and len({tokens[end] for tokens in tokenized_paths}) == 1
        ):
            tokenized_paths = [
                tokens[1:] if end == 0 else tokens[:-1] for tokens in tokenized_paths
            ]
    names = ["".join(tokens) for tokens in tokenized_paths]
    return names if len(set(names)) == len(names) and all(names) else paths
