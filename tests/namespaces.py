"""Network namespaces that emulate hosts. They can reach only each other."""

import ipaddress
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from fedgap.experiments.runtimes.ray import create_private_environment

PIPE_OPTIONS = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
OFFLINE_FLOWER_ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


class Namespace:
    """A namespace with only loopback. Its commands get `environment`, and run in `working_directory`."""

    def __init__(self, home, working_directory=None):
        command = ["unshare", "-n", "sh", "-c", "ip link set lo up && echo up && exec cat"]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, **PIPE_OPTIONS)
        if not self.holder.stdout.readline():
            pytest.skip(f"needs a network namespace: {self.holder.communicate()[1]}")
        self.home, self.working_directory = home, working_directory
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}

    def start(self, *command, environment=(), **options):
        command = ["nsenter", "-n", "-t", self.holder.pid, *command]
        path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        environment = self.environment | path | dict(environment)
        options = PIPE_OPTIONS | {"cwd": self.working_directory} | options
        return subprocess.Popen(list(map(str, command)), env=environment, **options)

    def run(self, *command):
        """Run a command that must succeed, and return its combined output."""
        process = self.start(*command, stderr=subprocess.STDOUT)
        output = process.communicate(timeout=900)[0]
        assert process.returncode == 0, output
        return output

    def fedgap(self, runtime, study, out, *arguments, prefix=(), **options):
        """Start `fedgap run`, with the wrapper command `prefix` if there is one."""
        command = ["fedgap", "run", study, "--out", out, "--json", "--runtime", runtime, *arguments]
        return self.start(*prefix, *command, **options)

    def get_strace_prefix(self):
        """Return the wrapper command that records destinations for `read_traced_addresses`."""
        if not shutil.which("strace"):
            pytest.skip("needs strace")
        calls = "trace=connect,sendto,sendmsg,sendmmsg"
        return [
            "strace",
            "-f",
            "--seccomp-bpf",
            "-qq",
            "-s0",
            "-e",
            calls,
            "-o",
            self.home / "trace",
        ]

    def read_traced_addresses(self):
        """Return the IP addresses that the traced command tried to reach."""
        matches = re.findall(
            r'inet_addr\("(.*?)"|AF_INET6, "(.*?)"', (self.home / "trace").read_text()
        )
        addresses = (
            ipaddress.ip_address("".join(groups).removeprefix("::ffff:")) for groups in matches
        )
        return {"127.0.0.1" if ip.is_loopback else str(ip) for ip in addresses}

    def list_processes(self):
        """Return the processes in the namespace, except the one that keeps it open."""
        namespace_id, members = Path(f"/proc/{self.holder.pid}/ns/net").readlink(), []
        for process in psutil.process_iter():
            with suppress(OSError):
                if Path(f"/proc/{process.pid}/ns/net").readlink() == namespace_id:
                    members.append(process)
        return [process for process in members if process.pid != self.holder.pid]

    def close(self):
        while processes := self.list_processes():
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
        self.holder.communicate()


class StockFlowerNamespace(Namespace):
    """For Flower's own commands, whose connection `here` is a SuperLink in this namespace."""

    def __init__(self, home, working_directory):
        super().__init__(home, working_directory)
        (home / "config.toml").write_text(
            'superlink.here = {address = "127.0.0.1:8000", insecure = true}'
        )
        directories = dict.fromkeys(("RAY_TMPDIR", "FLWR_HOME"), str(home))
        self.environment = (
            create_private_environment(home) | OFFLINE_FLOWER_ENVIRONMENT | directories
        )

    def deploy(self, node_count):
        """Start a SuperLink and `node_count` SuperNodes, or the simulation engine if that is 0."""
        inherited_output = {"stdout": None, "stderr": None}
        engine = [] if node_count else ["--simulation"]
        link = self.start(
            "flower-superlink",
            "--insecure",
            "--host",
            "127.0.0.1",
            "--port",
            8000,
            *engine,
            **inherited_output,
        )
        while ":8000" not in self.run("ss", "-ltn"):
            assert link.poll() is None
            time.sleep(0.2)
        for node in range(node_count):
            options = [
                "--superlink",
                "127.0.0.1:8000",
                "--port",
                8001 + node,
                "--node-config",
                f"partition-id={node}",
            ]
            self.start("flower-supernode", "--insecure", *options, **inherited_output)


@pytest.fixture(scope="session")
def open_namespace():
    """A context manager that creates a namespace, and kills its processes on exit."""

    @contextmanager
    def open_namespace(working_directory=None, namespace_class=Namespace):
        if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
            pytest.skip("needs unshare, nsenter and ip")
        with tempfile.TemporaryDirectory(dir="/tmp") as home:  # Ray's socket paths must be short.
            namespace = namespace_class(Path(home), working_directory)
            try:
                yield namespace
            finally:
                namespace.close()

    return open_namespace


@pytest.fixture
def namespace(open_namespace, tmp_path):
    with open_namespace(tmp_path) as namespace:
        yield namespace


@pytest.fixture
def stock(open_namespace, tmp_path):
    with open_namespace(tmp_path, StockFlowerNamespace) as namespace:
        yield namespace
