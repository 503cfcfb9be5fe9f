"""A TLS connection to the link, authenticated with one role's secret."""

import secrets
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from fedgap.experiments.deployment import routes
from fedgap.experiments.deployment.addresses import parse_address
from fedgap.experiments.deployment.credentials import Role, RoleCredentials
from fedgap.experiments.deployment.transport import HttpClientTransport
from fedgap.experiments.runtimes import validate_timeout
from fedgap.protocol.errors import FedgapError, InputError, StoppedError

_CHUNK_SECONDS = 1  # Target upload time of a chunk, at the throughput of the previous one.
_MIN_CHUNK_BYTES, _INITIAL_CHUNK_BYTES, _MAX_CHUNK_BYTES = 1 << 13, 1 << 16, 1 << 22
_MAX_STALL_SECONDS = 20  # The longest time for which a request may make no progress.
# OpenSSL's X509_V_ERR_CERT_NOT_YET_VALID and X509_V_ERR_CERT_HAS_EXPIRED.
_CERTIFICATE_DATE_CODES = (9, 10)


class RunEndedError(StoppedError):
    """The server has ended the run normally."""


class LinkConnection:
    """A connection whose requests raise `ConnectionError`, or `InputError` for wrong credentials.

    Args:
        address: The link's HOST:PORT.
        credentials: The credentials of the caller's role.
        stall_seconds: A request fails after this long without progress, whatever its total
            duration. With None, it waits for as long as the link process exists.
        check_link: Called before each request and after a failed one. It raises if it knows that
            the link process has exited.

    Attributes:
        server_idle_seconds: The link's last report of how long its server has been idle.
    """

    def __init__(
        self,
        address: str,
        credentials: RoleCredentials,
        stall_seconds: float | None,
        check_link: Callable[[], None] = lambda: None,
    ) -> None:
        self.address, self._check_link = address, check_link
        self.http = httpx.Client(
            base_url=f"https://{address}",
            headers={
                routes.SECRET_HEADER: credentials.secret,
                routes.CALLER_HEADER: secrets.token_hex(8),
            },
            transport=HttpClientTransport(address, credentials.create_ssl_context(), stall_seconds),
            trust_env=False,  # Use no proxy: the link is the only host that the user named.
        )
        self.server_idle_seconds = 0.0
        self._chunk_bytes, self._clock_offset = _INITIAL_CHUNK_BYTES, 0.0

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert httpx errors to this class's errors. Wrap every use of `http` in this."""
        self._check_link()
        try:
            yield
        except httpx.HTTPStatusError as error:
            raise self._convert_error_response(error.response) from error
        except httpx.TransportError as error:
            self._check_link()
            raise self._convert_transport_error(error) from error

    def get_link_time(self) -> float:
        """Return an estimate of `time.time()` on the link's machine."""
        return time.time() + self._clock_offset

    def send_heartbeat(self) -> None:
        """Notify the link that this process is alive."""
        self._send_request(routes.HEARTBEAT_PATH)

    def list_node_ids(self) -> list[int]:
        """Return the IDs of the connected nodes."""
        return list(self._send_request(routes.NODES_PATH).json())

    def push_messages(
        self, content: bytes, get_auth_headers: Callable[[], Mapping[str, str]]
    ) -> None:
        """Upload serialized messages in chunks, whose size adapts to the throughput."""
        offset = 0
        while offset < len(content):
            chunk_bytes, start_time = self._chunk_bytes, time.monotonic()
            chunk = content[offset : offset + chunk_bytes]
            headers = {routes.OFFSET_HEADER: str(offset), routes.LENGTH_HEADER: str(len(content))}
            self._chunk_bytes = _MIN_CHUNK_BYTES  # This size remains if the request fails.
            self._send_request(routes.PUSH_PATH, chunk, {**get_auth_headers(), **headers})
            seconds = max(time.monotonic() - start_time, 1e-6)
            if len(chunk) == chunk_bytes or seconds > _CHUNK_SECONDS:
                target_bytes = max(len(chunk) * _CHUNK_SECONDS / seconds, _MIN_CHUNK_BYTES)
                chunk_bytes = int(min(target_bytes, 4 * chunk_bytes, _MAX_CHUNK_BYTES))
            self._chunk_bytes, offset = chunk_bytes, offset + len(chunk)

    def pull_messages(self, request: bytes, auth_headers: Mapping[str, str]) -> bytes:
        """Long-poll for serialized messages. The result is empty if none arrives in time."""
        return self._send_request(routes.PULL_PATH, request, auth_headers).content

    def request_shutdown(self, node_count: int) -> None:
        """Ask the link and its `node_count` nodes to exit. No result depends on this succeeding.

        This retries for as long as the link may keep the session of a killed server.
        """
        deadline = time.monotonic() + routes.CALLER_TIMEOUT_SECONDS + routes.HEARTBEAT_SECONDS
        while time.monotonic() < deadline:
            with suppress(ConnectionError):
                self._send_request(routes.END_PATH, str(node_count).encode())
                return
            time.sleep(0.5)

    @contextmanager
    def run_heartbeat_thread(self) -> Iterator[None]:
        """Send heartbeats while the context is active, and close the connection on exit."""
        stop_event = threading.Event()

        def send_heartbeats() -> None:
            while not stop_event.is_set():
                # The caller's own requests fail in the same way, and it handles the error.
                with suppress(ConnectionError, FedgapError, RuntimeError):
                    self.send_heartbeat()
                stop_event.wait(routes.HEARTBEAT_SECONDS)

        threading.Thread(target=send_heartbeats, daemon=True).start()
        try:
            yield
        finally:
            stop_event.set()
            self.http.close()

    def _send_request(
        self, path: str, content: bytes = b"", headers: Mapping[str, str] | None = None
    ) -> httpx.Response:
        start_time = time.time()
        with self.translate_errors():
            response = self.http.post(path, content=content, headers=headers).raise_for_status()
        self.server_idle_seconds = float(response.headers[routes.SERVER_IDLE_HEADER])
        if (now := time.time()) - start_time < _MAX_STALL_SECONDS:  # Else the timestamp is stale.
            self._clock_offset = float(response.headers[routes.TIME_HEADER]) - now
        return response

    def _convert_error_response(self, response: httpx.Response) -> Exception:
        if response.status_code == routes.RUN_ENDED_STATUS:
            if response.text == routes.EndReason.FINISHED:
                return RunEndedError("The link has ended the run.")
            return StoppedError(f"The link at {self.address} timed out waiting for a server.")
        # Flower also responds with 401, to a stale signature or task token. Reconnecting fixes that.
        has_wrong_secret = response.headers.get(routes.CHALLENGE_HEADER) == routes.SECRET_HEADER
        error_class = InputError if has_wrong_secret else ConnectionError
        reason = response.text[:200].rstrip(".")
        return error_class(f"The link at {self.address} rejected the request: {reason}.")

    def _convert_transport_error(self, error: httpx.TransportError) -> Exception:
        if not isinstance(error.__cause__, ssl.SSLCertVerificationError):
            reason = str(error).rstrip(".")
            return ConnectionError(f"Cannot reach the link at {self.address}: {reason}.")
        if error.__cause__.verify_code in _CERTIFICATE_DATE_CODES:
            return InputError(
                f"The certificate of the link at {self.address} is not valid at this machine's "
                f"date, {time.strftime('%Y-%m-%d')}. Set the clock of whichever machine is wrong."
            )
        return InputError(
            f"The link at {self.address} has other credentials. Copy them from its machine."
        )


def connect_to_link(
    address: str,
    credentials_directory: Path,
    role: Role,
    timeout_seconds: float,
    log_message: Callable[[str], None],
) -> LinkConnection:
    """Return a connection to the link at `address`, once the credentials of `role` exist.

    Args:
        address: The link's HOST:PORT.
        credentials_directory: The directory of the role's credentials file.
        role: The caller's role.
        timeout_seconds: How long to wait for the credentials file.
        log_message: Receives a message if the file does not exist yet.

    Raises:
        InputError: An argument or the credentials file is invalid, or the wait timed out.
    """
    parse_address(address, "--link")
    validate_timeout(timeout_seconds)
    stall_seconds = min(max(timeout_seconds, routes.CALLER_TIMEOUT_SECONDS), _MAX_STALL_SECONDS)
    hint = f"`fedgap link` creates {role}.json: copy it to {credentials_directory}."
    for attempt in range(round(10 * timeout_seconds)):
        with suppress(FileNotFoundError):
            credentials = RoleCredentials.from_directory(credentials_directory, role)
            return LinkConnection(address, credentials, stall_seconds)
        if attempt == 0:
            log_message(f"Waiting for credentials. {hint}")
        time.sleep(0.1)
    raise InputError(f"No credentials after {timeout_seconds:g} s. {hint}")
