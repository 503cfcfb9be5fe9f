"""The privacy noise follows from a secret of the run directory, or from `privacy.noise_seed`."""

import base64
import hashlib
import hmac
import shutil
import struct

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from rich.console import Console
from scipy.stats import kstest, norm

import fedgap
from fedgap.analyzer.io.logs import RunLog
from fedgap.analyzer.sections.privacy import has_secret_noise
from fedgap.experiments.artifacts.replay import replay_run
from fedgap.experiments.execution.noise_secret import SECRET_FILE
from fedgap.experiments.execution.run import run_plan
from fedgap.experiments.planning.plan import make_plan
from fedgap.protocol.errors import DamageError
from fedgap.protocol.rounds.blocks import Block
from fedgap.server.transforms.privacy import NoiseSource, create_noise_source

# After one round, the model is the mean update plus N(0, (noise_multiplier · clip / clients)²).
STUDY = {
    "clients": 2,
    "rounds": 1,
    "replicates": {"datasets": 6, "block": 4, "runs": 2},
    "data": {"source": "gaussian", "dimension": 101, "samples": 4},
    "model": {"kind": "mean"},
    "client": {"lr": 0.5, "steps": 1},
    "privacy": {"clip": 2, "noise_multiplier": 1},
}
KEY = bytes(range(32))


@pytest.fixture
def run_into(tmp_path):
    """run_into(name, settings): the opened run directory `name`, after running STUDY into it."""

    def run_into(name, settings=None):
        run_plan(make_plan(STUDY, settings), tmp_path / name, "local", 1, Console(quiet=True))
        return RunLog.open(tmp_path / name)

    return run_into


def read_models(log):
    return np.concatenate([log.read_models(block)["model"][0] for block in log.blocks])


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_runs_cells_and_references_share_no_noise(run_into):
    noiseless = read_models(run_into("noiseless", {"privacy.noise_multiplier": 0}).get_cell_log())
    settings = {"references": ["float32"], "sweep": {"uplink.bits_per_parameter": [32, 33]}}
    logs = [*run_into("first", settings).cells, *run_into("second", settings).cells]
    noise = np.array([(read_models(log) - noiseless).ravel() for log in logs])
    assert len(noise) == 6
    # The secret cannot be seeded, so the tolerance is 7 standard errors.
    second_moments = noise @ noise.T / noise.shape[1]
    standard_errors = np.sqrt((1 + np.eye(6)) / noise.shape[1])
    assert (abs(second_moments - np.eye(6)) < 7 * standard_errors).all()


def test_two_runs_of_one_study_differ_and_each_resumes_and_replays(run_into):
    digests = set()
    for name in ("first", "second"):
        run = run_into(name, {"rounds": 3})
        digests.add(digest := run.get_cell_log().digest)
        shutil.rmtree(next(iter(run.get_cell_log().blocks.values())))
        resumed = run_into(name, {"rounds": 3})
        assert resumed.get_cell_log().digest == digest
        assert replay_run(resumed) == 12
    assert len(digests) == 2


def test_an_extended_run_keeps_its_noise(run_into):
    models = read_models(run_into("run").get_cell_log())
    extended = run_into("run", {"replicates.datasets": 12})  # which reruns datasets 4 and 5
    assert np.array_equal(read_models(extended.get_cell_log())[:6], models)
    assert replay_run(extended) == 24


def test_only_the_secret_file_holds_the_secret(run_into):
    run = run_into("run")
    secret = (run.directory / SECRET_FILE).read_bytes()
    assert len(secret) == 32
    assert (run.directory / SECRET_FILE).stat().st_mode & 0o777 == 0o600
    assert has_secret_noise(run.get_cell_log().full_config)
    analysis = fedgap.analyze(run.directory)
    contents = read_files(run.directory) | {"results": repr(dict(analysis)).encode()}
    encodings = secret, secret.hex().encode(), base64.b64encode(secret)
    matches = [
        name
        for name, content in contents.items()
        if any(encoding in content for encoding in encodings)
    ]
    assert matches == [run.directory / SECRET_FILE]


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot be read"), (b"", "is damaged"), (KEY, "another run")]
)
def test_a_missing_or_damaged_secret_stops_resuming_and_replay(run_into, content, message):
    directory = run_into("run").directory
    (directory / SECRET_FILE).unlink()
    if content is not None:
        (directory / SECRET_FILE).write_bytes(content)
    files = read_files(directory)
    with pytest.raises(DamageError, match=f"{SECRET_FILE} .*{message}"):
        run_into("run", {"replicates.datasets": 12})
    with pytest.raises(DamageError, match=f"{SECRET_FILE} .*{message}"):
        fedgap.verify(directory, replay=True)
    assert read_files(directory) == files
    assert run_into("run").manifest.finished  # a finished run needs no noise
    assert "within budget" in fedgap.verify(directory)


def test_a_directory_with_a_secret_and_no_block_gets_a_new_secret(run_into, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / SECRET_FILE).write_bytes(KEY)
    assert replay_run(run_into("run")) == 12
    assert (tmp_path / "run" / SECRET_FILE).read_bytes() != KEY


def test_noise_seed_gives_reproducible_noise_that_cells_share(run_into):
    settings = {"privacy.noise_seed": 7, "sweep": {"privacy.noise_multiplier": [0, 1, 3]}}
    first, second = run_into("first", settings), run_into("second", settings)
    assert [log.digest for log in first.cells] == [log.digest for log in second.cells]
    noiseless, low_noise, high_noise = map(read_models, first.cells)
    np.testing.assert_allclose(high_noise - noiseless, 3 * (low_noise - noiseless), atol=1e-5)
    assert (
        run_into("third", {"privacy.noise_seed": 8}).get_cell_log().digest != first.cells[1].digest
    )
    assert not (first.directory / SECRET_FILE).exists()
    assert not any(has_secret_noise(log.full_config) for log in first.cells)
    assert replay_run(first) == 36


def test_secret_noise_is_the_aes_256_keystream_of_the_cell_key():
    (cell,) = make_plan(STUDY).manifest.cells
    cell_key = hmac.new(KEY, b"cell 0", hashlib.sha256).digest()
    expected = []
    for index in range(2):  # of dataset 5, run 1, round 9
        counter = struct.pack("<4I", 5, 1, 9, index)
        encryptor = Cipher(algorithms.AES256(cell_key), modes.CTR(counter)).encryptor()
        words = struct.unpack("<2Q", encryptor.update(bytes(16)))
        expected += [norm.ppf((word // 4096 + 0.5) / 2**52) for word in words]
    noise = create_noise_source(cell, KEY).draw_normal(Block(4, 6, 2), 9, 3)
    np.testing.assert_allclose(noise[3], expected[:3])
    with pytest.raises(ValueError, match="run_secret is not given"):
        create_noise_source(cell, None)


def test_secret_noise_is_normal_never_repeats_and_does_not_depend_on_the_block():
    source = NoiseSource(KEY)
    noise = np.array([source.draw_normal(Block(0, 8, 3), number, 501) for number in (1, 2)])
    assert kstest(noise.ravel(), "norm").pvalue > 0.01
    assert len(np.unique(noise)) == noise.size
    assert np.array_equal(source.draw_normal(Block(2, 4, 3), 2, 501), noise[1, 6:12])
