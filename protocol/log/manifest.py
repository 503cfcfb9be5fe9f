"""The manifest of a run directory, and the checksum functions for its files."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import xxhash
from pydantic import ValidationError, model_validator

from fedgap.protocol.config.cell import RefusedCell, ResolvedConfig
from fedgap.protocol.config.components import Options
from fedgap.protocol.config.study import Study
from fedgap.protocol.errors import DamageError, InputError
from fedgap.protocol.rounds.blocks import Block

LOG_FORMAT = 3
MANIFEST_FILE = "manifest.json"


def compute_file_checksum(path: Path) -> str:
    """Return the XXH3-128 of the file `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def compute_json_checksum(value: Any) -> str:
    """Return the XXH3-128 of a JSON `value`, independent of the order of its keys."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def get_cell_directory(run_directory: Path, cell_index: int) -> Path:
    """Return the directory of a cell's finished blocks."""
    return run_directory / "cells" / f"{cell_index:04d}"


def get_block_directory(run_directory: Path, cell_index: int, block: Block) -> Path:
    """Return the directory of a finished block."""
    return get_cell_directory(run_directory, cell_index) / f"{block.start:08d}-{block.stop:08d}"


def check_path_encoding(path: Path) -> None:
    """Raise InputError if `path` is not valid UTF-8, which JSON and pyarrow require."""
    if re.search("[\0\ud800-\udfff]", str(path)):
        printable_path = str(path).encode(errors="backslashreplace").decode()
        raise InputError(
            f"The path {printable_path} is not UTF-8 text. Rename it, or use another directory."
        )


@contextmanager
def translate_directory_errors(run_directory: Path) -> Iterator[None]:
    """Raise InputError, naming `run_directory`, in place of an OSError."""
    check_path_encoding(run_directory)
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot use {run_directory} as the run directory: {error.strerror}."
        ) from error


def create_private_directory(directory: Path) -> None:
    """Create `directory` if it is missing, and restrict it to its owner."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory.chmod(0o700)


def write_file_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path` through a temporary file, readable only by its owner."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        temporary_path.touch(0o600)
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_manifest_json(run_directory: Path) -> dict[str, Any]:
    """Return the manifest's JSON as it was written, without its checksum.

    Raises:
        InputError: The manifest cannot be read, or has a newer format.
        DamageError: It does not match its checksum.
    """
    check_path_encoding(path := run_directory / MANIFEST_FILE)
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        is_intact = content.pop("checksum") == compute_json_checksum(content)
        is_newer = content["format"] > LOG_FORMAT
    except OSError as error:
        raise InputError(
            f"{run_directory} is not a run directory: {MANIFEST_FILE}: {error.strerror}."
        ) from error
    except ValueError, KeyError, AttributeError, TypeError, RecursionError:
        is_intact = False
    if not is_intact:
        raise DamageError(f"{path} is damaged: it does not match its checksum.")
    if is_newer:
        raise InputError(
            f"{run_directory} has log format {content['format']}: upgrade fedgap to read it."
        )
    return content


def write_manifest_json(run_directory: Path, content: dict[str, Any]) -> None:
    """Write `content` as the manifest, with its checksum."""
    text = json.dumps(content | {"checksum": compute_json_checksum(content)}, separators=(",", ":"))
    write_file_atomically(run_directory / MANIFEST_FILE, text.encode())


class ManifestFile(Options):
    """The base class of manifests: a JSON file that contains its own checksum."""

    format: int = 1  # the run directories of Flower apps still use format 1

    def write(self, run_directory: Path) -> None:
        """Write the manifest to `run_directory`."""
        write_manifest_json(run_directory, self.model_dump(mode="json"))

    @classmethod
    def read(cls, run_directory: Path) -> Self:
        """Read the manifest of `run_directory`. Raise DamageError if it is invalid."""
        try:
            return cls.model_validate(read_manifest_json(run_directory))
        except ValidationError as error:
            raise DamageError(
                f"{run_directory / MANIFEST_FILE} is not a valid manifest: {error}"
            ) from error


class Manifest(ManifestFile):
    """A study's resolved configuration and the status of its run."""

    format: int = LOG_FORMAT
    name: str
    study: Study
    cells: list[ResolvedConfig]
    refused: list[RefusedCell] = []
    inputs: dict[str, str] = {}  # checksums of the data files and of the plug-ins' source
    # The versions of Python and the packages, and under "source" the checksum of fedgap's code.
    versions: dict[str, str] = {}
    failures: dict[int, str] = {}  # by cell
    finished: bool = False
    noise_secret_sha256: str | None = None  # identifies the secret of the privacy noise, if any

    @model_validator(mode="after")
    def _set_format_2_noise_seeds(self) -> Self:
        """Format 2 derived the privacy noise from `seed`, as `privacy.noise_seed = seed` does."""
        for index, cell in enumerate(self.cells):
            if self.format == 2 and cell.preamble.privacy:
                privacy = cell.study.privacy.model_copy(update={"noise_seed": cell.study.seed})
                study = cell.study.model_copy(update={"privacy": privacy})
                self.cells[index] = cell.model_copy(update={"study": study})
        return self
