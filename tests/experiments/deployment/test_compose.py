"""docker-compose.yml: its own commands, with a network namespace in place of each container."""

import json
import os
import shutil
import subprocess
import time
from contextlib import ExitStack

import pytest

import fedgap

# Lets a container resolve the host name `link`.
HOSTS_FILE_PREFIX = [
    "unshare",
    "-m",
    "sh",
    "-c",
    'mount --bind hosts /etc/hosts && exec "$@"',
    "sh",
]


@pytest.fixture
def services(pytestconfig, tmp_path):
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose")
    variables = {
        "FOLDER": str(tmp_path),
        "STUDY": "study.toml",
        "CLIENTS": "2",
        "OUT": "runs/study",
    }
    command = ["docker-compose", "config", "--format", "json"]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, env=os.environ | variables)
    return json.loads(output)["services"]


@pytest.fixture
def start_containers(services, namespace, open_namespace, tmp_path):
    """A function that starts the link, the server and the nodes, and returns (host, process) pairs.

    A bridge in `namespace` connects the hosts.
    """
    (tmp_path / "hosts").write_text("10.9.0.1 link\n")
    namespace.run("ip", "link", "add", "switch", "up", "type", "bridge")

    def start_container(name, host_number):
        host, port = stack.enter_context(open_namespace(tmp_path)), f"port{host_number}"
        namespace.run(
            "ip", "link", "add", port, "type", "veth", "peer", "eth0", "netns", host.holder.pid
        )
        namespace.run("ip", "link", "set", port, "master", "switch", "up")
        host.run(
            "sh", "-c", f"ip address add 10.9.0.{host_number}/24 dev eth0 && ip link set eth0 up"
        )
        command = [
            word.replace("/credentials", f"{tmp_path}/credentials")
            for word in services[name]["command"]
        ]
        return host, host.start(*HOSTS_FILE_PREFIX, *command)

    names = ["link", "server", *["node"] * services["node"]["deploy"]["replicas"]]
    with ExitStack() as stack:
        yield lambda: [
            start_container(name, host_number) for host_number, name in enumerate(names, 1)
        ]


def test_output_directory_is_set_by_a_variable(services):
    assert services["server"]["command"][-2:] == ["--out", "runs/study"]
    assert services["server"]["environment"] == {"FEDGAP_OUT_NAME": "OUT"}


def wait_for_digests(containers, directory):
    for host, process in containers:
        errors = process.communicate(timeout=300)[1]
        assert process.returncode == 0, errors
        assert not host.list_processes()
    assert (directory / "runs/study/report.html").exists()
    return [cell["digest"] for cell in fedgap.analyze(directory / "runs/study")["cells"]]


@pytest.mark.slow
def test_services_match_local_digests(
    services, start_containers, study, wait_until, compute_local_digests, tmp_path
):
    for service in services.values():
        assert "ports" not in service
        assert not service["user"].startswith("0")
    containers = start_containers()
    health_check = services["node"]["healthcheck"]["test"][1:]
    wait_until(
        lambda: containers[-1][0].start(*HOSTS_FILE_PREFIX, *health_check).wait() == 0, seconds=60
    )
    assert wait_for_digests(containers, tmp_path) == compute_local_digests(study, {"clients": 2})


@pytest.mark.slow
@pytest.mark.parametrize("port", ["port4", "port1", "port2"])
def test_run_survives_a_30_second_network_partition(
    start_containers,
    namespace,
    long_study,
    count_blocks,
    wait_until,
    compute_local_digests,
    tmp_path,
    port,
):
    containers = start_containers()
    wait_until(count_blocks)
    namespace.run("ip", "link", "set", port, "nomaster")
    time.sleep(30)
    assert count_blocks() < 200
    namespace.run("ip", "link", "set", port, "master", "switch")
    assert wait_for_digests(containers, tmp_path) == compute_local_digests(
        long_study, {"clients": 2}
    )
