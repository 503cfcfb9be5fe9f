import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fedgap
from fedgap.protocol.errors import DamageError
from fedgap.protocol.log import block_checksums


@pytest.fixture
def finished_run(analyze_study, make_small_study):
    """A finished run's analysis, with the cell, block and directory of its second block."""
    analysis = analyze_study(make_small_study({"server.participation": 0.7}))
    (log,) = analysis.run.cells
    block, block_directory = list(log.blocks.items())[1]
    return analysis, log.cell, block, block_directory


def test_intact_run_verifies_and_replays(finished_run, run_command):
    process = run_command("verify", finished_run[0].run.directory, "--replay")
    assert process.returncode == 0
    assert "3 blocks are intact. Their 108 messages" in process.stdout
    assert "in 12 federations" in process.stdout


@pytest.mark.parametrize(
    "name",
    [*block_checksums.REQUIRED_FILES, block_checksums.CHECKSUM_FILE, "../../../manifest.json"],
)
def test_bit_flip_or_truncation_is_detected_and_never_changes_results(finished_run, name):
    analysis, _, _, block_directory = finished_run
    path, run_directory = block_directory / name, analysis.run.directory
    original, generator = path.read_bytes(), np.random.default_rng(0)
    corrupt_contents = [original[:-1], original[: len(original) // 2], b""]
    for offset in generator.integers(len(original), size=8):
        corrupt_contents.append(
            original[:offset]
            + bytes([original[offset] ^ 1 << generator.integers(8)])
            + original[offset + 1 :]
        )
    for content in corrupt_contents:
        path.write_bytes(content)
        with pytest.raises(DamageError, match=path.name):
            fedgap.verify(run_directory)
        try:
            actual = fedgap.Analysis.from_directory(run_directory)
        except DamageError:
            continue
        assert name in (
            block_checksums.MESSAGES_FILE,
            block_checksums.MODELS_FILE,
            block_checksums.CHECKSUM_FILE,
        )  # The analysis does not need these files.
        assert actual == analysis


def test_missing_block_is_reported_and_rerun_restores_it(
    finished_run, run_command, run_study, make_small_study
):
    analysis, _, _, block_directory = finished_run
    run_directory = analysis.run.directory
    shutil.rmtree(block_directory)
    process = run_command("verify", run_directory)
    assert process.returncode == 1
    assert block_directory.name in process.stderr
    partial = fedgap.analyze(run_directory)
    assert not partial["finished"]
    assert "8 of 12 federations" in partial["cells"][0]["notes"][0]
    (block_directory.parent / "00000000-00000004" / block_checksums.RISKS_FILE).write_bytes(
        b"damaged"
    )
    assert run_study(make_small_study({"server.participation": 0.7}), out=run_directory) == analysis


def test_block_in_wrong_directory_is_detected(finished_run):
    analysis, _, _, block_directory = finished_run
    shutil.copytree(
        block_directory.parent / "00000000-00000004", block_directory, dirs_exist_ok=True
    )
    with pytest.raises(DamageError, match="another block"):
        fedgap.verify(analysis.run.directory)


def replace_value(table, column, row, value):
    values = table[column].to_pylist()
    values[row] = value
    return table.set_column(
        table.column_names.index(column), column, pa.array(values, table[column].type)
    )


@pytest.mark.parametrize(
    ("modify_table", "message"),
    [
        (
            lambda table: replace_value(table, "bits", 0, 85),
            "client .'s message is over its budget",
        ),
        (
            lambda table: replace_value(table, "payload", 0, bytes(11)),
            "does not match its fingerprint",
        ),
        (lambda table: table.slice(1), "not the messages that were due"),
        (lambda table: table.slice(0, 32), "round 3's downlink is missing"),
        (lambda table: pa.concat_tables([table.slice(12), table.slice(0, 12)]), "out of order"),
    ],
)
def test_wrong_transcript_is_detected_despite_valid_checksums(finished_run, modify_table, message):
    analysis, cell, block, block_directory = finished_run
    pq.write_table(
        modify_table(pq.read_table(block_directory / block_checksums.MESSAGES_FILE)),
        block_directory / block_checksums.MESSAGES_FILE,
    )
    block_checksums.write_checksums(block_directory, cell, block)
    with pytest.raises(DamageError, match=message):
        fedgap.verify(analysis.run.directory)


def test_replay_uses_only_messages_and_preamble_and_detects_mismatch(finished_run):
    from fedgap.experiments.artifacts.replay import replay_block
    from fedgap.protocol.config.preamble import Preamble
    from fedgap.server.transforms.privacy import NoiseSource

    analysis, _, block, block_directory = finished_run
    arguments = block, block_directory / block_checksums.MESSAGES_FILE, NoiseSource(0)
    preamble = json.loads((analysis.run.directory / "manifest.json").read_text())["cells"][0][
        "preamble"
    ]
    assert replay_block(Preamble(**preamble), *arguments) == 4
    with pytest.raises(DamageError, match="round 1 does not follow"):
        replay_block(Preamble(**preamble | {"server": "median"}), *arguments)


def test_dropped_payloads_keep_the_digest_and_still_verify(analyze_study, make_small_study):
    expected_digest = analyze_study(make_small_study())["cells"][0]["digest"]
    analysis = analyze_study(make_small_study({"log.payloads": 5}))
    assert analysis["cells"][0]["digest"] == expected_digest
    assert "in 5 federations" in fedgap.verify(analysis.run.directory, replay=True)
    rows = pq.read_table(list(analysis.run.directory.glob("**/messages/*.parquet"))).to_pylist()
    assert {row["dataset"] for row in rows if row["payload"] is not None} == set(range(5))
