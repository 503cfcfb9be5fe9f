"""The cluster that fedgap starts for itself."""

import re
import stat
import sys
from pathlib import Path

import pytest

QUERY_HEAD_SCRIPT = """
import sys, grpc
from ray.core.generated import gcs_service_pb2 as messages, gcs_service_pb2_grpc as services
head = services.NodeInfoGcsServiceStub(grpc.insecure_channel(sys.argv[1]))
for token in ([], [("authorization", "Bearer " + sys.argv[2])]):
    try:
        print(len(head.GetAllNodeInfo(messages.GetAllNodeInfoRequest(), metadata=token).node_info_list))
    except grpc.RpcError as error:
        print(error.code().name)
"""


def test_private_cluster_matches_local_digest_and_uses_only_loopback(
    namespace,
    create_instrumented_study,
    shared_directory,
    compute_local_digests,
    read_digests,
    tmp_path,
):
    study = create_instrumented_study()
    (shared_directory / "barrier").touch()
    process = namespace.fedgap(
        "ray", study, tmp_path / "ray", "--workers", 2, prefix=namespace.get_strace_prefix()
    )
    assert read_digests(process) == compute_local_digests(study)
    assert not namespace.list_processes()
    assert namespace.read_traced_addresses() == {"127.0.0.1"}


@pytest.mark.slow
def test_private_cluster_requires_token_and_exits_with_fedgap(
    namespace, create_instrumented_study, shared_directory, wait_until, tmp_path
):
    (shared_directory / "hold").touch()
    process = namespace.fedgap("ray", create_instrumented_study(), tmp_path / "ray", "--workers", 1)
    wait_until(lambda: list(shared_directory.glob("worker-*")) or process.poll() is not None)
    (head,) = [member for member in namespace.list_processes() if member.name() == "gcs_server"]
    home_directory, token = Path(head.environ()["HOME"]), head.environ()["RAY_AUTH_TOKEN"]
    assert stat.S_IMODE(home_directory.stat().st_mode) == 0o700
    assert not any(token in " ".join(member.cmdline()) for member in namespace.list_processes())
    socket_table = namespace.start("ss", "-Hltnp").communicate()[0]
    hosts = {line.split()[3].rpartition(":")[0] for line in socket_table.splitlines()}
    assert hosts, socket_table
    assert hosts <= {"127.0.0.1", "[::ffff:127.0.0.1]"}, socket_table

    (port,) = re.findall(r":(\d+) .*gcs_server", socket_table)
    query_process = namespace.start(
        sys.executable, "-c", QUERY_HEAD_SCRIPT, f"127.0.0.1:{port}", token
    )
    assert query_process.communicate(timeout=120)[0].split() == ["UNAUTHENTICATED", "1"]

    process.kill()
    process.communicate(timeout=60)
    wait_until(lambda: not namespace.list_processes() and not home_directory.exists(), seconds=20)
