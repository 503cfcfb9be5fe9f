"""`fedgap link`, `server` and `node`: startup order, fault recovery and authentication."""

import json
import shutil
import signal
import sys

import pytest

# Requests from the test's link every path that it serves, with the secret in argv[1].
REQUEST_ALL_PATHS_SCRIPT = """
import json, sys, httpx
from fedgap.experiments.deployment import routes, superlink
fedgap_paths = [
    routes.HEARTBEAT_PATH, routes.NODES_PATH, routes.END_PATH, routes.PUSH_PATH, routes.PULL_PATH
]
paths = [*superlink.SuperLink().app.openapi()["paths"], *fedgap_paths]
with httpx.Client(base_url="https://127.0.0.1:9470", verify=False, trust_env=False) as link:
    headers = {routes.SECRET_HEADER: sys.argv[1]}
    print(json.dumps({path: link.post(path, headers=headers).status_code for path in paths}))
"""

# A sitecustomize module that shifts the clock by SKEW seconds.
SKEWED_CLOCK_SCRIPT = """
import datetime, os, time
skew, true_time, true_date = float(os.environ["SKEW"]), time.time, datetime.datetime
time.time = lambda: true_time() + skew
import flwr.supercore.date
class Date(true_date):
    @classmethod
    def now(cls, tz=None):
        return true_date.fromtimestamp(time.time(), tz)
flwr.supercore.date.datetime = type("datetime", (), {"datetime": Date, "UTC": datetime.UTC})
"""


def wait_for_exit_codes(*processes):
    return [process.wait(30) for process in processes]


@pytest.mark.slow
def test_roles_start_in_any_order_with_clock_skew_and_exit(
    namespace, start_role, study, read_digests, compute_local_digests, tmp_path
):
    (tmp_path / "skewed").mkdir()
    (tmp_path / "skewed/sitecustomize.py").write_text(SKEWED_CLOCK_SCRIPT)
    skewed = {"PYTHONPATH": str(tmp_path / "skewed")}
    nodes = [start_role("node", environment=skewed | {"SKEW": skew}) for skew in ("8", "-3600")]
    server = start_role("server", environment={"ALL_PROXY": "socks5://127.0.0.1:9"})
    assert "Waiting for credentials" in server.stderr.readline()
    link = start_role("link")
    assert read_digests(server) == compute_local_digests(study)
    assert wait_for_exit_codes(link, *nodes) == [0, 0, 0]
    assert not namespace.list_processes()


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["node", "server", "link"])
def test_killed_role_is_replaced(
    namespace,
    start_role,
    long_study,
    count_blocks,
    wait_until,
    read_digests,
    compute_local_digests,
    victim,
):
    roles = {name: start_role(name) for name in ("link", "server", "node")} | {
        "other": start_role("node")
    }
    wait_until(count_blocks)
    roles[victim].kill()
    assert count_blocks() < 200
    roles[victim].wait()
    roles[victim] = start_role(victim)
    assert read_digests(roles["server"]) == compute_local_digests(long_study)
    assert wait_for_exit_codes(*roles.values()) == [0] * 4
    assert not namespace.list_processes()


@pytest.mark.slow
def test_timeout_error_names_the_lost_node(
    start_role, long_study, count_blocks, wait_until, read_digests, compute_local_digests
):
    _, _, lost_node, server = (
        start_role("link"),
        start_role("node"),
        start_role("node"),
        start_role("server", "--patience", 15),
    )
    wait_until(count_blocks)
    lost_node.kill()
    errors = server.communicate(timeout=60)[1]
    assert server.returncode == 1
    assert f"(process {lost_node.pid} on " in errors
    assert "the same command resumes" in errors
    start_role("node")
    assert read_digests(start_role("server")) == compute_local_digests(long_study)


@pytest.mark.slow
def test_unauthorized_callers_are_rejected(
    namespace, start_role, study, tmp_path, read_digests, compute_local_digests
):
    link, server, _ = start_role("link"), start_role("server"), start_role("node")
    assert "Listening" in link.stderr.readline()

    def request_all_paths(secret):
        return json.loads(
            namespace.start(sys.executable, "-c", REQUEST_ALL_PATHS_SCRIPT, secret).communicate()[0]
        )

    statuses = {path: status for path, status in request_all_paths("").items() if path != "/health"}
    assert {"/v1/control/start-run", "/v1/fleet/pull-messages"} <= statuses.keys()
    assert set(statuses.values()) == {401}
    credentials = json.loads((tmp_path / "keys/node.json").read_text())
    statuses = request_all_paths(credentials["secret"])
    for path in ("/v1/control/start-run", "/fedgap/end", "/fedgap/nodes"):
        assert statuses[path] == 401
    assert statuses["/fedgap/pull"] == 409  # The request has no node signature.

    shutil.copytree(tmp_path / "keys", tmp_path / "guessed")
    (tmp_path / "guessed/node.json").write_text(json.dumps(credentials | {"secret": "0" * 64}))
    for options, reason in (
        (["--credentials", "guessed"], "credentials are not valid"),
        (["--set", "client.lr=0.5"], "client.lr is 0.5 on the node and 0.05 on the server"),
    ):
        rejected_node = start_role("node", *options)
        assert reason in rejected_node.communicate(timeout=60)[1]
        assert rejected_node.returncode == 2
    start_role("node")
    assert read_digests(server) == compute_local_digests(study)


@pytest.mark.slow
def test_node_with_different_source_is_rejected(start_role, study, source_copy):
    with (source_copy / "protocol/keys.py").open("a") as file:
        file.write("GOLDEN_GAMMA += np.uint64(2)\n")
    start_role("link"), start_role("server")
    node = start_role("node", environment={"PYTHONPATH": str(source_copy.parent)})
    assert "the checksum of fedgap's source is" in node.communicate(timeout=60)[1]
    assert node.returncode == 2


@pytest.mark.slow
def test_readable_credentials_and_used_port_are_rejected(start_role, study, tmp_path):
    link = start_role("link")
    assert "Listening" in link.stderr.readline()
    assert "already in use" in start_role("link").communicate(timeout=60)[1]
    (tmp_path / "keys/node.json").chmod(0o644)
    assert "chmod 600" in start_role("node").communicate(timeout=60)[1]


@pytest.mark.slow
def test_link_and_nodes_time_out_without_a_server(start_role, study, tmp_path):
    link, short_timeout_node, long_timeout_node = (
        start_role("link", "--patience", 12),
        start_role("node", "--patience", 1),
        start_role("node"),
    )
    for process, expected_text in (
        (short_timeout_node, "has no server. Timed out after 1 s."),
        (link, "No server has connected. Timed out after 12 s."),
        (long_timeout_node, "timed out waiting for a server"),
    ):
        assert expected_text in process.communicate(timeout=120)[1]
        assert process.returncode == 1


@pytest.mark.slow
def test_server_error_names_the_variable_and_link_exits(start_role, study, run_study, tmp_path):
    run_study(study, {"rounds": 2}, tmp_path / "runs/study")
    server = start_role("server", environment={"FEDGAP_OUT_NAME": "OUT"})
    assert "Waiting for credentials" in server.stderr.readline()
    link = start_role("link", "--patience", 3)
    assert "Choose another OUT." in server.communicate(timeout=60)[1]
    assert wait_for_exit_codes(server, link) == [2, 1]


@pytest.mark.parametrize("name", ["node", "server"])
def test_missing_data_error_says_every_machine_needs_it(run_command, tmp_path, name):
    (tmp_path / "s.toml").write_text(
        'clients = 2\nrounds = 1\nmodel = {kind = "linear"}\n'
        'data = {source = "file", path = "rows.csv", target = "y"}'
    )
    completed = run_command(
        name, "s.toml", *["--nodes=2"] * (name == "server"), "--credentials=keys"
    )
    assert completed.returncode == 2
    assert "rows.csv" in completed.stderr
    assert "The server and every node each need" in completed.stderr


@pytest.mark.slow
def test_spare_replaces_a_frozen_node(
    start_role, long_study, count_blocks, wait_until, read_digests, compute_local_digests
):
    _, _, frozen, server = (
        start_role("link"),
        start_role("node"),
        start_role("node"),
        start_role("server"),
    )
    wait_until(count_blocks)
    frozen.send_signal(signal.SIGSTOP)
    assert count_blocks() < 200
    start_role("node")
    assert read_digests(server) == compute_local_digests(long_study)
