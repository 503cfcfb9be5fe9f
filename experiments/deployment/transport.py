"""An httpx transport that uses `http.client`, with one connection per thread.

httpx's default transport processes each 16 kB of a download in Python, at three times the cost.
"""

import http.client
import ssl
import threading
import time
from contextlib import suppress

import httpx

_MAX_IDLE_SECONDS = 60  # An older connection is not reused. The link's keep-alive is much longer.


class HttpClientTransport(httpx.BaseTransport):
    """A request fails when one read, or the upload of its body, exceeds `stall_seconds`."""

    def __init__(
        self, address: str, ssl_context: ssl.SSLContext, stall_seconds: float | None
    ) -> None:
        self._address, self._ssl_context, self._stall_seconds = address, ssl_context, stall_seconds
        # Thread ID -> its connection, and the time of the connection's last use.
        self._idle_connections: dict[int, tuple[http.client.HTTPSConnection, float]] = {}

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        thread_id = threading.get_ident()
        idle_entry = self._idle_connections.pop(thread_id, None)
        connection, last_use_time = idle_entry or (self._create_connection(), 0)
        if time.time() - last_use_time > _MAX_IDLE_SECONDS:
            connection.close()  # The next request reopens it.
        try:
            connection.request(request.method, request.url.path, request.read(), request.headers)
            response = connection.getresponse()
            content = response.read()
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError | http.client.HTTPException):
                raise httpx.TransportError(str(error) or type(error).__name__) from error
            raise
        self._idle_connections[thread_id] = connection, time.time()
        return httpx.Response(response.status, headers=response.getheaders(), content=content)

    def close(self) -> None:
        with suppress(KeyError):
            while True:
                _, (connection, _) = self._idle_connections.popitem()
                connection.close()

    def _create_connection(self) -> http.client.HTTPSConnection:
        return http.client.HTTPSConnection(
            self._address, timeout=self._stall_seconds, context=self._ssl_context
        )
