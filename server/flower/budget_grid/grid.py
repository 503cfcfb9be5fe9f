"""`BudgetGrid`, which wraps the Grid of a user's Flower app."""

import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from os import PathLike
from pathlib import Path
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp

from fedgap.protocol.config.settings import apply_overrides
from fedgap.protocol.errors import FedgapError, InputError
from fedgap.protocol.log.app_log import AppManifest
from fedgap.protocol.paths import check_local_path
from fedgap.protocol.tensor_payloads.link_config import validate_link_table
from fedgap.server.flower.budget_grid.channel import AppChannel, OutgoingMessage, PendingMessage

_MAX_POLL_INTERVAL = 3.0  # seconds; equal to Flower's poll interval


class BudgetGrid(Grid):
    """A Flower Grid that limits the arrays of every message to a bit budget, and logs all messages.

    The ClientApp must have `budget_mod` as its first mod. A link with no budget is lossless, and
    its bits are only counted.

    Args:
        grid: The ServerApp's Grid.
        out: Output directory, which must be empty or absent. "{run_id}" is replaced by Flower's run
            ID.
        bits_per_parameter: Budget of both links.
        uplink: Keys of a study's [uplink] table, such as `{"bits": 100_000, "codec": "fast"}`. They
            override `bits_per_parameter`.
        downlink: The same for the downlink.
        seed: Seed of the codecs' random draws.
        payloads: Whether to log payloads. If False, only their fingerprints are logged.

    Raises:
        InputError: `grid` is not a Grid, a link setting is invalid, or `out` is not usable.
    """

    def __init__(
        self,
        grid: Grid,
        out: str | PathLike[str],
        bits_per_parameter: float | None = None,
        *,
        uplink: Mapping[str, Any] | None = None,
        downlink: Mapping[str, Any] | None = None,
        seed: int = 0,
        payloads: bool = True,
    ) -> None:
        if not isinstance(grid, Grid):
            raise InputError(f"BudgetGrid wraps a ServerApp's Grid, not a {type(grid).__name__}.")
        shared_settings = {"bits_per_parameter": bits_per_parameter}
        uplink_table = validate_link_table("uplink", apply_overrides(shared_settings, uplink or {}))
        downlink_table = validate_link_table(
            "downlink", apply_overrides(shared_settings, downlink or {})
        )
        if "{run_id}" in str(out):
            out = str(out).replace("{run_id}", str(grid.run.run_id))
        check_local_path(out)
        output_directory = Path(out).expanduser().absolute()
        versions = {name: metadata.version(name) for name in ("fedgap", "flwr", "numba", "numpy")}
        manifest = AppManifest(
            name=output_directory.name,
            seed=seed,
            uplink=uplink_table,
            downlink=downlink_table,
            versions=versions,
        )
        self._grid, self._links = grid, AppChannel(output_directory, manifest, payloads)
        self._lock, self._active_call_count = (
            threading.Lock(),
            0,
        )  # legacy strategies use one thread per node
        self.failure: FedgapError | None = None  # once set, every exchange raises it
        self._round_number, self._group_id = 0, ""
        self._training_node_ids: set[int] = set()  # the nodes that were sent a model in this round
        self._pending: dict[
            str, tuple[str, PendingMessage]
        ] = {}  # app's ID -> (last attempt's ID, state)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Encode, log and push `messages`, and return their IDs, as `Grid.push_messages` does."""
        with self._track_call(), self._lock:
            return self._push_messages(list(messages))

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """Return the available decoded replies. Resend to a node that lost its model copy."""
        with self._track_call(), self._lock:
            return self._pull_replies(message_ids)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        """Push `messages`, and return the replies that arrive within `timeout` seconds."""
        with self._track_call():
            with self._lock:
                message_ids = self._push_messages(list(messages))
            start_time, replies = time.monotonic(), []
            while message_ids := [
                message_id for message_id in message_ids if message_id in self._pending
            ]:
                if timeout is not None and time.monotonic() - start_time > timeout:
                    break
                time.sleep(min(0.01 + (time.monotonic() - start_time) / 10, _MAX_POLL_INTERVAL))
                with self._lock:
                    replies += self._pull_replies(message_ids)
            with self._lock:
                for message_id in message_ids:
                    self._links.mark_unconfirmed(self._pending.pop(message_id)[1])
            return replies

    def set_run(self, run: Any) -> None:
        self._grid.set_run(run)

    @property
    def run(self) -> Any:
        return self._grid.run

    def create_message(self, *arguments: Any, **options: Any) -> Message:
        return self._grid.create_message(*arguments, **options)

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def get_nodes(self) -> Any:
        return self._grid.get_nodes()

    @contextmanager
    def _track_call(self) -> Iterator[None]:
        """Record a failure, and flush the log when the last concurrent call returns."""
        if self.failure:
            raise self.failure
        with self._lock:
            self._active_call_count += 1
        try:
            yield
        except FedgapError as error:  # legacy strategies would treat it as one node's failure
            self.failure = error
            raise
        finally:
            with self._lock:
                self._active_call_count -= 1
                if not self._active_call_count:
                    self._links.log.flush_part()

    def _update_round_number(self, messages: list[Message]) -> None:
        """Start a new round at training messages, unless they continue the last round's group.

        A group continues until a node is sent its second model.
        """
        if training := [
            message
            for message in messages
            if message.metadata.message_type.split(".")[0] == "train"
        ]:
            group_id = training[0].metadata.group_id
            node_ids = {
                message.metadata.dst_node_id
                for message in training
                if message.content.array_records
            }
            if not group_id or group_id != self._group_id or node_ids & self._training_node_ids:
                self._round_number, self._group_id, self._training_node_ids = (
                    self._round_number + 1,
                    group_id,
                    set(),
                )
            self._training_node_ids |= node_ids

    def _push_messages(self, messages: list[Message]) -> list[str]:
        self._update_round_number(messages)
        message_ids: list[Any] = [None] * len(messages)  # as in Flower, None for a rejected message
        for index, outgoing in self._links.prepare_messages(messages, max(self._round_number, 1)):
            message_ids[index] = self._send_message(outgoing)
        return message_ids

    def _send_message(
        self, outgoing: OutgoingMessage, app_id: str | None = None, retry_count: int = 0
    ) -> str | None:
        """Push one message. The first attempt shares the app's metadata, where Flower sets its ID."""
        (content, pending), app_metadata = (
            self._links.encode_message(outgoing, retry_count),
            outgoing.metadata,
        )
        address = app_metadata.dst_node_id, app_metadata.message_type
        message = (
            Message(content, *address, ttl=app_metadata.ttl, group_id=app_metadata.group_id)
            if retry_count
            else Message(content=content, metadata=app_metadata)  # type: ignore[call-overload]
        )
        if message_id := next(iter(self._grid.push_messages([message])), None):
            self._pending[app_id or message_id] = (message_id, pending)
        return message_id

    def _pull_replies(self, message_ids: Iterable[str]) -> list[Message]:
        app_ids = {
            self._pending[message_id][0]: message_id
            for message_id in message_ids
            if message_id in self._pending
        }
        pulled = self._grid.pull_messages(list(app_ids)) if app_ids else ()
        replies_by_id = {app_ids[reply.metadata.reply_to_message_id]: reply for reply in pulled}
        replies = []
        for app_id in sorted(
            replies_by_id, key=lambda message_id: self._pending[message_id][1].entry.message
        ):
            reply, (_, pending) = replies_by_id.pop(app_id), self._pending.pop(app_id)
            if (result := self._links.decode_reply(pending, reply)) is None:
                self._send_message(pending.outgoing, app_id, pending.retry_count + 1)
                continue
            vars(reply.metadata)["_reply_to_message_id"] = app_id
            field_name = "content" if isinstance(result, RecordDict) else "error"
            replies.append(Message(metadata=reply.metadata, **{field_name: result}))  # type: ignore[call-overload]
        return replies


def with_budget(app: ServerApp, *arguments: Any, **options: Any) -> ServerApp:
    """Wrap a ServerApp that is built from `server_fn`, and so has no access to its Grid.

    Args:
        app: The ServerApp.
        *arguments: Positional arguments of `BudgetGrid` after `grid`.
        **options: Keyword arguments of `BudgetGrid`.

    Returns:
        A ServerApp that runs `app` on a `BudgetGrid`.

    Raises:
        InputError: `app` is not a ServerApp.
    """
    if not isinstance(app, ServerApp):
        raise InputError(f"with_budget wraps a ServerApp, not a {type(app).__name__}.")
    wrapped_app = ServerApp()

    @wrapped_app.main()
    def main(grid: Grid, context: Context) -> None:
        app(budget_grid := BudgetGrid(grid, *arguments, **options), context)
        if budget_grid.failure:
            raise budget_grid.failure

    return wrapped_app
