"""These tests start Ray only inside a network namespace that has only loopback."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import psutil
import pytest

from fedgap.experiments.runtimes.ray import create_private_environment


class TwoNodeCluster:
    """A cluster in a namespace, whose nodes see an empty directory in place of `hidden`.

    If `empty`, it starts with only a head that has no CPU.
    """

    def __init__(self, namespace, hidden, node_environment=(), empty=False):
        self.namespace = namespace
        self.fedgap, self.scratch, self.hidden = (
            partial(namespace.fedgap, "ray"),
            namespace.home,
            hidden,
        )
        namespace.environment = create_private_environment(namespace.home)
        mount_prefix = [
            "unshare",
            "-m",
            "sh",
            "-c",
            'mount -t tmpfs none "$0" && exec "$@"',
            hidden,
        ]
        script = [
            sys.executable,
            "-P",
            Path(__file__).with_name("two_nodes.py"),
            *["empty"] * empty,
        ]
        environment = {"TMPDIR": str(namespace.home)} | dict(node_environment)
        self.cluster = namespace.start(
            *mount_prefix,
            *script,
            environment=environment,
            stdin=subprocess.PIPE,
            stderr=None,
            cwd="/",
        )
        namespace.environment["RAY_ADDRESS"] = self.cluster.stdout.readline().strip()
        assert namespace.environment["RAY_ADDRESS"]

    def get_second_raylet(self, command="find"):
        """Return the second node's raylet. With "replace", replace that node first."""
        return psutil.Process(self.send_command(command))

    def send_command(self, command):
        """Send `command` to two_nodes.py, and return its integer response."""
        print(command, file=self.cluster.stdin, flush=True)
        return int(self.cluster.stdout.readline())

    def list_run_directories(self):
        """Return the temporary run directories that exist on the nodes."""
        return list(self.scratch.glob("fedgap-*"))


@pytest.fixture(scope="module")
def two_nodes(open_namespace, tmp_path_factory):
    with open_namespace() as namespace:
        yield TwoNodeCluster(namespace, tmp_path_factory.mktemp("hidden"))


@pytest.fixture
def create_cluster(namespace, tmp_path_factory):
    """A function that starts a two-node cluster for one test."""
    return partial(TwoNodeCluster, namespace, tmp_path_factory.mktemp("hidden"))


PLUGIN = """
import os, signal, sys, time
from pathlib import Path

import fedgap
from fedgap.client.algorithms.sgd import Sgd
from sibling import SHARED_DIRECTORY


class Client(Sgd):
    '''SGD that, in a Ray worker, lists the copied files and applies flagged faults.'''

    def speak(self, turn):
        if "ray" in sys.modules and sys.modules["ray"].is_initialized() and turn.round == 2:
            plugin_directory = Path(__file__).parent
            roots = [path for path in plugin_directory.parents if path.name == "study"]
            study_root = roots[0] if roots else plugin_directory
            file_names = sorted(path.name for path in study_root.rglob("*.*") if path.suffix != ".pyc")
            node = sys.modules["ray"].get_runtime_context().get_node_id()
            (SHARED_DIRECTORY / f"node-{node}").write_text("\\n".join([fedgap.__file__, *file_names]))
            (SHARED_DIRECTORY / f"worker-{os.getpid()}").touch()
            apply_faults({path.name for path in SHARED_DIRECTORY.iterdir()})
        return super().speak(turn)


def apply_faults(flags):
    if "input-error" in flags:
        raise fedgap.InputError("client.lr: rejected by the plug-in.")
    if "crash" in flags:
        raise KeyError("plug-in bug")
    if "missing-module" in flags:
        import absent_from_the_nodes
    if "die-once" in flags:
        (SHARED_DIRECTORY / "die-once").unlink(missing_ok=True)
    if flags & {"die", "die-once"}:
        os.kill(os.getpid(), signal.SIGKILL)
    while "barrier" in flags and len(list(SHARED_DIRECTORY.glob("worker-*"))) < 2:
        time.sleep(0.05)
    while (SHARED_DIRECTORY / "hold").exists():
        time.sleep(0.05)
    if "busy" in flags:
        (SHARED_DIRECTORY / "busy").unlink()
        time.sleep(3)
        interval, end = sys.getswitchinterval(), time.monotonic() + 4
        sys.setswitchinterval(100)  # as in a long call into a library, no other thread runs
        while time.monotonic() < end:
            pass
        sys.setswitchinterval(interval)
    if "delay" in flags:
        time.sleep(0.1)
"""

STUDY = """
clients = 3
rounds = 3
replicates = {datasets = 24, block = 4}
data = {source = "linear", dimension = 20, samples = 12}
model = {kind = "linear"}
client = {algorithm = "instrumented:Client", steps = 2, lr = 0.05}
uplink = {bits_per_parameter = 4, codec = "fast"}
downlink = {bits_per_parameter = 4, codec = "fast"}
"""


@pytest.fixture
def shared_directory(tmp_path):
    """A directory that both the test and the instrumented client can access."""
    (tmp_path / "shared_directory").mkdir()
    return tmp_path / "shared_directory"


@pytest.fixture
def create_instrumented_study(shared_directory, tmp_path):
    """A function that writes a study with the instrumented client to a new directory."""

    def create_instrumented_study(parent=tmp_path):
        directory = Path(tempfile.mkdtemp(dir=parent))
        (directory / "instrumented.py").write_text(PLUGIN)
        (directory / "sibling.py").write_text(
            f"import pathlib\nSHARED_DIRECTORY = pathlib.Path('{shared_directory}')"
        )
        (directory / "study.toml").write_text(STUDY)
        return directory / "study.toml"

    return create_instrumented_study
