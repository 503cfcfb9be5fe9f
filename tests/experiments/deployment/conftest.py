"""A study with many short batches, and the processes that run it."""

import subprocess

import pytest

STUDY = """
clients = 3
rounds = 3
replicates = {datasets = 12, block = 4}
data = {source = "linear", dimension = 20, samples = 12}
model = {kind = "mlp", hidden = [8]}
client = {steps = 2, lr = 0.05, batch_size = 6}
uplink = {bits_per_parameter = 2}
downlink = {bits_per_parameter = 2}
"""


@pytest.fixture
def study(tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    return tmp_path / "study.toml"


@pytest.fixture
def long_study(study):
    """A study that Flower runs in several batches, so that a test can interrupt it."""
    study.write_text(STUDY.replace("datasets = 12", "datasets = 800"))
    return study


@pytest.fixture
def count_blocks(tmp_path):
    """A function that counts the finished block directories in runs/study."""
    return lambda: len(list(tmp_path.glob("runs/study/cells/*/*")))


@pytest.fixture
def start_role(namespace):
    """A function that starts `fedgap link`, `server` or `node`, with the credentials in `keys`."""

    def start_role(name, *options, environment=()):
        default_arguments = {
            "link": [],
            "node": ["study.toml"],
            "server": ["study.toml", "--nodes", 2, "--json"],
        }
        return namespace.start(
            "fedgap",
            name,
            *default_arguments[name],
            "--credentials",
            "keys",
            *options,
            environment=environment,
            stdin=subprocess.DEVNULL,
        )

    return start_role
