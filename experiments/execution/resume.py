"""Checks that a run can resume in a directory: only with the same study, inputs and versions."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedgap.experiments.execution.noise_secret import SECRET_FILE
from fedgap.protocol.errors import InputError
from fedgap.protocol.log.block_checksums import get_immutable_settings
from fedgap.protocol.log.manifest import MANIFEST_FILE, Manifest, translate_directory_errors


def merge_stored_manifest(directory: Path, new: Manifest) -> Manifest:
    """Return `new` with the failures and the noise secret's hash that `directory` has stored.

    Raises:
        InputError: `directory` has blocks of another study, other inputs or other versions.
    """
    if not (old := read_stored_manifest(directory, new)):
        return new
    if old.versions != new.versions:
        raise InputError(
            f"{directory} needs more blocks, but other versions began it, and their results could "
            f"differ: {_describe_version_changes(old, new)}. `fedgap analyze` still reads what it "
            "has. To go on, install the versions in its manifest.json, or choose another --out."
        )
    if [(cell.origin, cell.block) for cell in old.cells] != [
        (cell.origin, cell.block) for cell in new.cells
    ]:
        raise _create_mismatch_error(directory, "the same study now resolves to other cells")
    return new.model_copy(
        update={"failures": old.failures, "noise_secret_sha256": old.noise_secret_sha256}
    )


def read_stored_manifest(directory: Path, new: Manifest) -> Manifest | None:
    """Return the manifest in `directory`, or None if it has no blocks, so that any study may use it.

    Raises:
        InputError: `directory` is not a run directory, or its study or inputs differ from `new`.
    """
    names = set[str]()
    with translate_directory_errors(directory), suppress(FileNotFoundError):
        names = {entry.name for entry in directory.iterdir() if not entry.name.startswith(".")}
    names.discard(SECRET_FILE)  # it is written before the first manifest
    if names and MANIFEST_FILE not in names:
        raise InputError(
            f"{directory} holds other files and is not a run directory. Choose another --out."
        )
    old = Manifest.read(directory) if names else None
    if not old or "cells" not in names:
        return None
    old_values, new_values = get_immutable_settings(old.study), get_immutable_settings(new.study)
    if (new_count := new.study.replicates.datasets) < (old_count := old.study.replicates.datasets):
        raise _create_mismatch_error(
            directory, f"replicates.datasets was {old_count} and is now {new_count}"
        )
    for key in _find_changed_keys(old_values, new_values):
        old_value, new_value = old_values.get(key, "not set"), new_values.get(key, "not set")
        raise _create_mismatch_error(directory, f"{key} was {old_value!r} and is now {new_value!r}")
    for name in _find_changed_keys(old.inputs, new.inputs):
        raise _create_mismatch_error(directory, f"{name} has changed")
    return old


def _create_mismatch_error(directory: Path, change: str) -> InputError:
    return InputError(
        f"{directory} holds another run: {change}. Only [analysis] and a larger "
        "replicates.datasets may change. Choose another --out."
    )


def _describe_version_changes(old: Manifest, new: Manifest) -> str:
    if old.format != new.format:
        return f"fedgap {old.versions['fedgap']} wrote it, in log format {old.format}"
    labels = {"source": "the checksum of fedgap's source"}
    return "; ".join(
        f"{labels.get(name, name)} was {old.versions.get(name, 'not recorded')} and is now "
        f"{new.versions.get(name, 'not recorded')}"
        for name in _find_changed_keys(old.versions, new.versions)
    )


def _find_changed_keys(old_values: Mapping[str, Any], new_values: Mapping[str, Any]) -> list[str]:
    return sorted(
        key for key in {*old_values, *new_values} if old_values.get(key) != new_values.get(key)
    )
