"""The connection to the link: framing, error classes, and transfers on a slow network."""

import shutil
import ssl
import sys

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedgap.experiments.deployment import routes
from fedgap.experiments.deployment.connection import LinkConnection, RunEndedError
from fedgap.experiments.deployment.credentials import RoleCredentials, ensure_credentials
from fedgap.experiments.deployment.routes import decode_frames, encode_frames
from fedgap.protocol.errors import InputError, StoppedError

# A server sends a node 1.25 MB, which takes 5 s on each hop. No request may stall for 3 s.
SEND_SCRIPT = """
import random
from pathlib import Path
from flwr.app import ConfigRecord, Message, RecordDict
from fedgap.experiments.deployment.connection import LinkConnection
from fedgap.experiments.deployment.credentials import RoleCredentials
from fedgap.experiments.deployment.flower_clients import FleetClient, LinkGrid

def connect_as(role_name, stall_seconds):
    credentials = RoleCredentials.from_directory(Path("keys"), role_name)
    return LinkConnection("127.0.0.1:9470", credentials, stall_seconds)

connect_as("node", 300).send_heartbeat()  # Waits until the link has started.
node, grid = FleetClient(connect_as("node", 3)), LinkGrid(connect_as("server", 3))
node_id, content = node.register_node(), random.Random(0).randbytes(1_250_000)
assert node.receive_message() is None
assert grid.get_node_ids() == [node_id]
record = ConfigRecord({"a": content})
grid.push_messages([Message(RecordDict({"fedgap": record}), node_id, "train")])
assert node.receive_message().content["fedgap"]["a"] == content
"""


@given(st.lists(st.binary()))
def test_frames_round_trip(frames):
    assert list(decode_frames(encode_frames(frames))) == frames


@pytest.fixture
def connection(tmp_path):
    """A connection on which no request is sent."""
    ensure_credentials(tmp_path / "keys")
    credentials = RoleCredentials.from_directory(tmp_path / "keys", "node")
    return LinkConnection("127.0.0.1:9470", credentials, stall_seconds=1)


@pytest.mark.parametrize(
    ("status", "headers", "text", "expected_class"),
    [
        (401, {routes.CHALLENGE_HEADER: routes.SECRET_HEADER}, "", InputError),
        (401, {}, "", ConnectionError),
        (409, {}, "", ConnectionError),
        (routes.RUN_ENDED_STATUS, {}, routes.EndReason.FINISHED, RunEndedError),
        (routes.RUN_ENDED_STATUS, {}, routes.EndReason.SERVER_TIMEOUT, StoppedError),
    ],
)
def test_error_response_maps_to_exception_class(connection, status, headers, text, expected_class):
    response = httpx.Response(
        status, headers=headers, text=text, request=httpx.Request("POST", "/")
    )
    with pytest.raises(expected_class) as raised, connection.translate_errors():
        response.raise_for_status()
    assert raised.type is expected_class


@pytest.mark.parametrize(
    ("verify_code", "hint"),
    [(9, "Set the clock"), (10, "Set the clock"), (18, "other credentials")],
)
def test_certificate_error_is_an_input_error(connection, verify_code, hint):
    cause = ssl.SSLCertVerificationError()
    cause.verify_code = verify_code
    with pytest.raises(InputError, match=hint), connection.translate_errors():
        raise httpx.TransportError("") from cause


@pytest.mark.slow
def test_transfer_may_exceed_the_stall_timeout(namespace, start_role):
    if not shutil.which("tc"):
        pytest.skip("needs tc")
    namespace.run("ip", "link", "set", "lo", "mtu", 1500)
    limit = ["tbf", "rate", "2mbit", "burst", "16kb", "latency", "200ms"]
    namespace.run("tc", "qdisc", "add", "dev", "lo", "root", *limit)
    assert "Listening" in start_role("link").stderr.readline()
    namespace.run(sys.executable, "-c", SEND_SCRIPT)
