"""The node's and the server's use of Flower's private interfaces. `superlink.py` has the link's.

No public interface keeps a ClientApp alive between messages, or runs a ServerApp that is already
loaded. That is why Flower's minor version is pinned.
"""

import datetime
import io
import zipfile
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.common.constant import SUPERLINK_NODE_ID, TIMESTAMP_HEADER
from flwr.common.serde import message_from_proto, message_to_proto, run_from_proto
from flwr.proto import control_pb2, fab_pb2, fleet_pb2, message_pb2, runtime_pb2
from flwr.proto.node_pb2 import Node
from flwr.serverapp import Grid, ServerApp
from flwr.supercore import constant
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.inflatable import inflatable_object
from flwr.supercore.primitives.asymmetric import public_key_to_bytes, sign_message
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufClient, ProtobufRequestContext
from flwr.supercore.run import Run
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.fleet_http_client import FleetHttpClient

from fedgap.experiments.deployment import APP
from fedgap.experiments.deployment.connection import LinkConnection
from fedgap.experiments.deployment.routes import decode_frames, encode_frames
from fedgap.protocol.rounds.wire import RECORD_NAME

_LEASE_SECONDS = 300  # Flower requires a value, but `AuthMiddleware` decides who is connected.
# SuperLink accepts a timestamp from 305 s behind its clock to 5 s ahead of it.
_SIGNATURE_BACKDATE_SECONDS = 60


class FleetClient:
    """A node's client of SuperLink's Fleet API."""

    def __init__(self, connection: LinkConnection) -> None:
        self._connection, self._node = connection, Node()

    def register_node(self) -> int:
        """Register and activate a new node with a new key pair, and return its ID."""
        self._private_key = ec.generate_private_key(ec.SECP256R1())
        self._public_key = public_key_to_bytes(self._private_key.public_key())
        self._connection.send_heartbeat()  # The response has the link's time.
        with self._connection.translate_errors():
            control = _create_client(ControlHttpClient, self._connection, {})
            control.RegisterNode(control_pb2.RegisterNodeRequest(public_key=self._public_key))
            request = fleet_pb2.ActivateNodeRequest(
                public_key=self._public_key, heartbeat_interval=_LEASE_SECONDS
            )
            headers = self._create_signature_headers()
            fleet = _create_client(FleetHttpClient, self._connection, headers)
            self._node = Node(node_id=fleet.ActivateNode(request).node_id)
        return self._node.node_id

    def receive_message(self) -> Message | None:
        """Long-poll for the next message, and return None if none arrives in time."""
        request = fleet_pb2.PullMessagesRequest(node=self._node).SerializeToString()
        content = self._connection.pull_messages(request, self._create_signature_headers())
        return next(_unpack_messages(content), None)

    def send_reply(self, reply: Message) -> None:
        """Upload `reply` for the server."""
        content = _pack_messages([reply], fleet_pb2.PushMessagesRequest(node=self._node))
        self._connection.push_messages(content, self._create_signature_headers)

    def _create_signature_headers(self) -> dict[str, str]:
        """Return Flower's authentication headers. They sign the link's time, to tolerate skew."""
        seconds = self._connection.get_link_time() - _SIGNATURE_BACKDATE_SECONDS
        timestamp = datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat()
        signature = sign_message(self._private_key, timestamp.encode())
        return {
            TIMESTAMP_HEADER: timestamp,
            constant.FLEET_HTTP_PUBLIC_KEY_HEADER: b64encode(self._public_key).decode(),
            constant.FLEET_HTTP_SIGNATURE_HEADER: b64encode(signature).decode(),
        }


class LinkGrid(Grid):
    """A Grid on SuperLink's Runtime API. After a connection error, it starts a new Flower run.

    Flower's own Grid sleeps for a second whenever a message's header arrives before its body,
    takes a minute to detect a lost node, and exits the process when SuperLink restarts.
    """

    def __init__(self, connection: LinkConnection) -> None:
        self._connection, self._run, self._task_id = connection, Run.create_empty(0), 0
        self._token_headers: dict[str, str] = {}

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        """Return the IDs of the nodes that contacted the link in the last few seconds."""
        with self._ensure_run():
            return self._connection.list_node_ids()

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        messages = list(messages)
        with self._ensure_run():
            # Flower's `TaskIdentity` is global to the process, which may have other runs.
            for message in messages:
                vars(message.metadata).update(_run_id=self._run.run_id, _src_task_id=self._task_id)
            content = _pack_messages(messages, runtime_pb2.PushAppMessagesRequest())
            self._connection.push_messages(content, self._token_headers.copy)
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Long-poll for replies to `message_ids`. The result is empty if none arrives in time."""
        request = runtime_pb2.PullAppMessagesRequest(message_ids=message_ids).SerializeToString()
        with self._ensure_run():
            content = self._connection.pull_messages(request, self._token_headers)
            return list(_unpack_messages(content))

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        raise NotImplementedError("Use push_messages and pull_messages, to detect a lost node.")

    @contextmanager
    def _ensure_run(self) -> Iterator[None]:
        """Start a Flower run if there is none, and discard it on a `ConnectionError`."""
        try:
            if not self._token_headers:
                with self._connection.translate_errors():
                    self._token_headers = self._start_run()
            yield
        except ConnectionError:
            self._token_headers = {}
            raise

    def _start_run(self) -> dict[str, str]:
        """Stop earlier servers' runs, submit the app, acquire its task, and return its token."""
        control = _create_client(ControlHttpClient, self._connection, {})
        for run_id, run in control.ListRuns(control_pb2.ListRunsRequest()).run_dict.items():
            if run.status.status != "finished":
                control.StopRun(control_pb2.StopRunRequest(run_id=run_id))
        with zipfile.ZipFile(bundle := io.BytesIO(), "w") as archive:
            archive.writestr(
                zipfile.ZipInfo("pyproject.toml"), (APP / "pyproject.toml").read_text("utf-8")
            )
        control.StartRun(control_pb2.StartRunRequest(fab=fab_pb2.Fab(content=bundle.getvalue())))
        response = _create_client(RuntimeHttpClient, self._connection, {}).AcquireTask(
            runtime_pb2.AcquireTaskRequest(supported_task_types=[constant.TaskType.SERVER_APP])
        )
        token_headers = {constant.TASK_TOKEN_HEADER: response.token}
        client = _create_client(RuntimeHttpClient, self._connection, token_headers)
        task = client.PullTaskInput(runtime_pb2.PullTaskInputRequest())
        self._run, self._task_id = run_from_proto(task.run), task.task_id
        TaskIdentity.task_id, TaskIdentity.run_id = task.task_id, task.run.run_id
        TaskIdentity.node_id = SUPERLINK_NODE_ID
        return token_headers


def run_server_app(app: ServerApp, connection: LinkConnection, timeout_seconds: float) -> None:
    """Run `app` in this process, and let it wait `timeout_seconds` for a missing node.

    Its Flower run starts when it first uses the grid. `connection` is closed on return.
    """
    with connection.run_heartbeat_thread():
        app(LinkGrid(connection), create_context(patience=timeout_seconds, resident=True))


def create_context(**run_config: Any) -> Context:
    """Return the Flower context of an app that fedgap runs in its own process."""
    return Context(0, 0, {}, RecordDict(), run_config)


class _HeaderInterceptor:
    def __init__(self, headers: Mapping[str, str]) -> None:
        self._headers = headers

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        context.request.headers.update(self._headers)
        return call_next(context)


def _create_client[Client: ProtobufClient](
    client_class: type[Client], connection: LinkConnection, headers: Mapping[str, str]
) -> Client:
    """Return a Flower client that uses `connection`. Its constructor would apply ALL_PROXY."""
    client = client_class.__new__(client_class)
    client._base_url, client._client = f"https://{connection.address}", connection.http
    client._interceptors, client._retry_invoker = (_HeaderInterceptor(headers),), None
    return client


@inflatable_object.no_object_id_recompute()
def _pack_messages(messages: list[Message], request: Any) -> bytes:
    """Return frames: `request` with the messages' headers, then each object's ID and body."""
    nested_objects = {}
    for message in messages:
        vars(message.metadata)["_message_id"] = message.object_id
        request.messages_list.append(message_to_proto(remove_content_from_message(message)))
        request.message_object_trees.append(inflatable_object.get_object_tree(message))
        nested_objects.update(inflatable_object.get_all_nested_objects(message))
    frames = [request.SerializeToString()]
    for object_id, nested_object in nested_objects.items():
        frames += [object_id.encode(), nested_object.deflate()]
    return encode_frames(frames)


def _unpack_messages(content: bytes) -> Iterator[Message]:
    """Yield the messages in `content`, which has two frames for each: its header and its record."""
    frames = decode_frames(content)
    for header, record in zip(frames, frames, strict=True):
        message = message_from_proto(message_pb2.Message.FromString(header))
        if message.has_content():
            message.content = RecordDict({RECORD_NAME: ConfigRecord.inflate(record)})
        yield message
