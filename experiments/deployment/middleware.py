"""ASGI middleware around SuperLink: authenticates every request, and tracks connected callers.

Flower's open-source edition lets anyone use its Control and Runtime APIs, and so execute code.
The middleware also accepts chunked uploads, and replaces Flower's polling with long polling.
"""

import asyncio
import hmac
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from fedgap.experiments.deployment import routes
from fedgap.experiments.deployment.routes import (
    CALLER_TIMEOUT_SECONDS,
    HEARTBEAT_SECONDS,
    EndReason,
)
from fedgap.protocol.clock import get_active_time

if TYPE_CHECKING:
    from fedgap.experiments.deployment.superlink import SuperLink

_SHUTDOWN_GRACE_SECONDS = 60  # Maximum wait for nodes to poll the end-of-run status.
_DOWNLOAD_CHUNK_BYTES = 1 << 20  # Every chunk sent counts as a heartbeat of its receiver.
_NODE_PATHS = (
    "/v1/fleet/activate-node",
    "/v1/control/register-node",
    routes.HEARTBEAT_PATH,
    routes.PUSH_PATH,
    routes.PULL_PATH,
)


@dataclass
class _CallerSession:
    """The state of one calling process. A node that registers again gets a new `node_id`."""

    last_seen_time: float = 0
    node_id: int | None = None
    upload_chunks: list[bytes] = field(default_factory=list)


class AuthMiddleware:
    """An ASGI app that serves fedgap's routes, and passes other authorized requests to SuperLink.

    Args:
        superlink: The wrapped SuperLink.
        secrets: The server's secret and the nodes' secret.
        server_timeout_seconds: The run ends after this long without a request from a server.
        node_timeout_seconds: A node counts as disconnected after this long without a request.
        request_exit: Called once the run has ended and the nodes have had time to be notified.

    Attributes:
        end_reason: Why the run ended, or None while it continues.
    """

    def __init__(
        self,
        superlink: SuperLink,
        secrets: tuple[str, str],
        server_timeout_seconds: float,
        node_timeout_seconds: float,
        request_exit: Callable[[], None],
    ) -> None:
        self._superlink, self._request_exit = superlink, request_exit
        self._server_timeout_seconds = server_timeout_seconds
        self._node_timeout_seconds = node_timeout_seconds
        self._secrets = [secret.encode() for secret in secrets]
        # By (is_server, caller ID).
        self._callers: defaultdict[tuple[bool, str], _CallerSession] = defaultdict(_CallerSession)
        self._server = self._no_server = _CallerSession(get_active_time())
        self._message_events: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._unnotified_node_count = 0
        self.end_reason: EndReason | None = None

    @property
    def had_server(self) -> bool:
        """Whether a server has ever authenticated."""
        return self._server is not self._no_server

    async def watch_server(self) -> None:
        """End the run once the server has been idle for `server_timeout_seconds`."""
        while not self.end_reason:
            if self._get_server_idle_seconds() > self._server_timeout_seconds:
                node_count = len(self._list_connected_nodes())
                self._finish_run(EndReason.SERVER_TIMEOUT, node_count, CALLER_TIMEOUT_SECONDS)
            await asyncio.sleep(0.2)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), scope["path"]
        response = (
            PlainTextResponse("ok")
            if path == routes.HEALTH_PATH
            else self._authenticate_request(request, path)
        )
        if response is None and path.startswith("/fedgap/"):
            try:
                response = await self._handle_request(request, path)
            except ClientDisconnect:
                return
            except Exception as error:  # The caller reports the error and reconnects.
                response = PlainTextResponse(str(error) or type(error).__name__, 409)
            response.headers[routes.TIME_HEADER] = str(time.time())
            response.headers[routes.SERVER_IDLE_HEADER] = str(self._get_server_idle_seconds())
        await (response or self._superlink.app)(scope, receive, send)

    def _authenticate_request(self, request: Request, path: str) -> Response | None:
        """Return an error response, or else store the caller in `request.state` and return None."""
        received_secret = request.headers.get(routes.SECRET_HEADER, "").encode()
        is_server, is_node = (
            hmac.compare_digest(received_secret, secret) for secret in self._secrets
        )
        if not (is_server or (is_node and path in _NODE_PATHS)):
            challenge = {routes.CHALLENGE_HEADER: routes.SECRET_HEADER}
            return PlainTextResponse("the credentials are not valid for it", 401, challenge)
        caller = self._callers[is_server, request.headers.get(routes.CALLER_HEADER, "")]
        now = get_active_time()
        if is_server and caller is not self._server:
            if self.had_server and now - self._server.last_seen_time < CALLER_TIMEOUT_SECONDS:
                return PlainTextResponse("another server is using the link", 409)
            self._server = caller
        caller.last_seen_time = now
        request.state.caller, request.state.is_server = caller, is_server
        return None

    async def _handle_request(self, request: Request, path: str) -> Response:
        caller, body = request.state.caller, await request.body()
        if path == routes.PUSH_PATH:
            return self._handle_push(request, caller, body)
        if path == routes.PULL_PATH:
            return await self._handle_pull(request, caller, body)
        if path == routes.NODES_PATH:
            return JSONResponse(self._list_connected_nodes())
        if path == routes.END_PATH:
            self._finish_run(EndReason.FINISHED, int(body), _SHUTDOWN_GRACE_SECONDS)
        return Response()

    def _handle_push(self, request: Request, caller: _CallerSession, chunk: bytes) -> Response:
        offset = int(request.headers[routes.OFFSET_HEADER])
        length = int(request.headers[routes.LENGTH_HEADER])
        if offset == 0:
            caller.upload_chunks = []
        if offset != (expected_offset := sum(map(len, caller.upload_chunks))):
            raise ValueError(f"expected a chunk at offset {expected_offset}, received {offset}")
        caller.upload_chunks.append(chunk)
        if offset + len(chunk) == length:
            content, caller.upload_chunks = b"".join(caller.upload_chunks), []
            for recipient_id in self._superlink.push_messages(request, content):
                self._message_events[recipient_id].set()
        return Response()

    async def _handle_pull(self, request: Request, caller: _CallerSession, body: bytes) -> Response:
        """Return the caller's messages, or an empty body after `HEARTBEAT_SECONDS` without any."""
        caller.node_id, pull_messages = self._superlink.prepare_pull(request, body)
        message_event, content = self._message_events[caller.node_id], b""
        with suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_SECONDS):
                while not (self.end_reason or (content := pull_messages())):
                    message_event.clear()
                    await message_event.wait()
        if self.end_reason:
            self._unnotified_node_count -= 1
            if self._unnotified_node_count == 0:
                asyncio.get_running_loop().call_later(0.5, self._request_exit)
            return PlainTextResponse(self.end_reason, routes.RUN_ENDED_STATUS)

        async def iter_chunks() -> AsyncIterator[bytes]:
            for start in range(0, len(content), _DOWNLOAD_CHUNK_BYTES):
                yield content[start : start + _DOWNLOAD_CHUNK_BYTES]
                caller.last_seen_time = get_active_time()

        if len(content) <= _DOWNLOAD_CHUNK_BYTES:
            return Response(content)
        return StreamingResponse(iter_chunks(), headers={"content-length": str(len(content))})

    def _list_connected_nodes(self) -> list[int]:
        cutoff_time = get_active_time() - self._node_timeout_seconds
        return [
            caller.node_id
            for (is_server, _), caller in self._callers.items()
            if not is_server and caller.node_id and caller.last_seen_time > cutoff_time
        ]

    def _get_server_idle_seconds(self) -> float:
        """Return the seconds since the server's next heartbeat was due."""
        return get_active_time() - self._server.last_seen_time - HEARTBEAT_SECONDS * self.had_server

    def _finish_run(self, reason: EndReason, node_count: int, grace_seconds: float) -> None:
        self.end_reason, self._unnotified_node_count = reason, node_count
        for message_event in self._message_events.values():
            message_event.set()
        delay = grace_seconds if node_count else 0.5
        asyncio.get_running_loop().call_later(delay, self._request_exit)
