"""A corrupt run directory gives either the original results or an error message, and never a crash."""

import json
import random
import shutil

import pytest

import fedgap
from fedgap.protocol.errors import DamageError
from fedgap.protocol.log.manifest import compute_file_checksum


@pytest.fixture(params=["study", "app"])
def run_directory(request, analyze_study, make_small_study, tmp_path, pytestconfig):
    if request.param == "app":
        return shutil.copytree(
            pytestconfig.rootpath / "tests/fixtures/format-1/app", tmp_path / "a"
        )
    return analyze_study(
        make_small_study({"replicates.datasets": 8, "data.samples": 6, "data.pool": 12})
    ).run_directory


def list_log_files(run_directory):
    return sorted([*run_directory.rglob("*.parquet"), *run_directory.rglob("*.json")])


def corrupt_bytes(content, generator):
    offset = generator.randrange(len(content))
    flipped = (
        content[:offset]
        + bytes([content[offset] ^ 1 << generator.randrange(8)])
        + content[offset + 1 :]
    )
    zeroed = content[:offset].ljust(len(content), b"\0")
    return generator.choice([*[flipped] * 6, zeroed, content[:offset], b"", b"[]", b"[" * 5000])


def test_verify_detects_any_file_change(run_directory):
    generator, expected = random.Random(0), fedgap.Analysis.from_directory(run_directory)
    for path in generator.choices(list_log_files(run_directory), k=60):
        content = path.read_bytes()
        path.unlink()
        if (draw := generator.random()) < 0.8:
            path.write_bytes(corrupt_bytes(content, generator))
        elif draw < 0.9:
            path.mkdir()
        with pytest.raises(fedgap.FedgapError):
            fedgap.verify(run_directory)
        try:
            # The analysis does not read every file.
            assert fedgap.Analysis.from_directory(run_directory) == expected
        except fedgap.FedgapError as error:
            assert str(run_directory) in str(error)
        if path.is_dir():
            path.rmdir()
        path.write_bytes(content)


@pytest.mark.parametrize("run_directory", ["study"], indirect=True)
@pytest.mark.parametrize("trial_count", [60, pytest.param(1000, marks=pytest.mark.slow)])
def test_corrupt_file_with_valid_checksum_does_not_crash_verify(run_directory, trial_count):
    generator, block, detected_count = random.Random(0), min(run_directory.glob("cells/*/*")), 0
    original_checksums = (block / "seal.json").read_text()
    for path in generator.choices(sorted(block.rglob("*.parquet")), k=trial_count):
        content = path.read_bytes()
        path.write_bytes(corrupt_bytes(content, generator))
        checksums = json.loads(original_checksums) | {
            path.relative_to(block).as_posix(): compute_file_checksum(path)
        }
        (block / "seal.json").write_text(json.dumps(checksums))
        try:
            fedgap.verify(run_directory)
        except DamageError:
            detected_count += 1
        path.write_bytes(content)
    assert detected_count > trial_count / 3


def test_unrelated_files_and_directories_are_ignored(run_study, analyze_study, make_small_study):
    directory = run_study(make_small_study({"replicates.datasets": 6})).run_directory
    names = ["notes", "0000/1st-2nd", "0000/00000000-00000004 copy", "0000/3-4", "0007/0-1"]
    for name in names:
        (directory / "cells" / name).mkdir(parents=True)
        (directory / "cells" / name / "mine.txt").touch()
    (directory / "cells/0000/.DS_Store").touch()
    (directory / "cells/0000/00000008-00000012").touch()  # A file at a block directory's path.
    (directory / "messages").mkdir()  # As in a Flower app's run directory.
    assert run_study(make_small_study(), out=directory) == analyze_study(make_small_study())
    assert fedgap.verify(directory).startswith("3 blocks are intact")
    assert all((directory / "cells" / name / "mine.txt").exists() for name in names)
