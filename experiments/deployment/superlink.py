"""SuperLink, and the link's use of Flower's private interfaces.

Through Flower's HTTP routes, one message takes eight requests, whose overhead far exceeds their
work. Here one request calls the same handlers in sequence, on the same state.
"""

import gc
import os
from collections.abc import Callable
from typing import Any

import anyio.to_thread
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto import fleet_pb2, message_pb2, runtime_pb2
from flwr.proto.node_pb2 import Node
from flwr.server.superlink.linkstate import in_memory_linkstate
from flwr.supercore.constant import TASK_TOKEN_HEADER
from flwr.supercore.corestate import in_memory_corestate
from flwr.supercore.dependencies.task import authenticate_task
from flwr.superlink.main import create_app
from flwr.superlink.routers.fleet.node_auth import authenticate_node
from flwr.superlink.servicer.fleet import fleet_handlers
from flwr.superlink.servicer.runtime import runtime_handlers
from starlette.requests import Request

from fedgap.experiments.deployment.routes import decode_frames, encode_frames


class SuperLink:
    """An in-memory SuperLink that runs no app, and authenticates nodes by their registered keys.

    It patches global state of Flower and AnyIO, so it needs its own process.
    """

    def __init__(self) -> None:
        for name in ("FLWR_DATABASE", "FLWR_OIDC_ENABLED", "FLWR_ENABLE_EVENT_LOG"):
            os.environ.pop(name, None)
        # Flower's leases expire by the wall clock, even while all processes are suspended.
        for module in (in_memory_linkstate, in_memory_corestate):
            vars(module)["HEARTBEAT_PATIENCE"] = 10**7
        self.app = create_app()
        self.app.state.enable_supernode_auth = True
        self._state = self.app.state.linkstate_factory.state()
        self._state.object_store.verify = False  # TLS already ensures integrity.
        gc.freeze()

        async def run_inline(function: Any, *arguments: Any, **_: Any) -> Any:
            return function(*arguments)

        anyio.to_thread.run_sync = run_inline  # type: ignore[assignment]  # No handler blocks.

    def push_messages(self, request: Request, content: bytes) -> list[int]:
        """Store the messages in `content` with all their objects, and return their recipients."""
        frames = decode_frames(content)
        proto_class = (
            runtime_pb2.PushAppMessagesRequest
            if request.state.is_server
            else fleet_pb2.PushMessagesRequest
        )
        proto = proto_class.FromString(next(frames))
        bodies = {object_id.decode(): body for object_id, body in zip(frames, frames, strict=True)}
        node, call_handler = self._authenticate_caller(request, proto)
        response = call_handler("push_messages", proto)
        for message in proto.messages_list:
            if (message_id := message.metadata.message_id) not in response.objects_to_push:
                raise ValueError(f"SuperLink did not accept message {message_id}")
        run_id = proto.messages_list[0].metadata.run_id
        for object_id in response.objects_to_push:
            object_request = message_pb2.PushObjectRequest(
                node=node,
                run_id=run_id,
                session_id=response.session_id,
                object_id=object_id,
                object_content=bodies[object_id],
            )
            if not call_handler("push_object", object_request).stored:
                raise ValueError(f"SuperLink did not store object {object_id}")
        return [message.metadata.dst_node_id for message in proto.messages_list]

    def prepare_pull(self, request: Request, content: bytes) -> tuple[int, Callable[[], bytes]]:
        """Return the caller's node ID, and a non-blocking function that dequeues its messages."""
        is_server = request.state.is_server
        proto_class = (
            runtime_pb2.PullAppMessagesRequest if is_server else fleet_pb2.PullMessagesRequest
        )
        proto = proto_class.FromString(content)
        node, call_handler = self._authenticate_caller(request, proto)
        store = self._state.object_store
        options = {} if is_server else {"store": store}

        def pull_messages() -> bytes:
            """Return each message's header and its one record. Its other objects are redundant."""
            response, frames = call_handler("pull_messages", proto, **options), []
            trees = response.message_object_trees
            for header, tree in zip(response.messages_list, trees, strict=True):
                records = [record for child in tree.children for record in child.children]
                record = store.get(records[0].object_id) if records else b""
                frames += [header.SerializeToString(), record]
                store.delete(tree.object_id)
            return encode_frames(frames)

        return node.node_id, pull_messages

    def _authenticate_caller(self, request: Request, proto: Any) -> tuple[Node, Callable[..., Any]]:
        """Verify a server's task token or a node's signature.

        Returns:
            The caller's node, and a function that calls one of its Flower handlers by name.
        """
        dependencies = {"state": self._state}
        if request.state.is_server:
            token = request.headers.get(TASK_TOKEN_HEADER)
            dependencies["task"] = authenticate_task(request, token, self._state)
            node, handlers = Node(node_id=SUPERLINK_NODE_ID), vars(runtime_handlers)
        else:
            request.scope["app"], request.state.protobuf_request = self.app, proto
            authenticate_node(request)
            node, handlers = proto.node, vars(fleet_handlers)

        def call_handler(name: str, handler_request: Any, **options: Any) -> Any:
            return handlers[name](handler_request, **dependencies, **options)

        return node, call_handler
