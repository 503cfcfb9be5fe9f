"""The pool of nodes on a Flower Grid, and request-response exchanges with all of them.

The clients are partitioned into one shard for each slot, and each slot is assigned to one node.
"""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedgap.protocol.clock import get_active_time
from fedgap.protocol.errors import StoppedError
from fedgap.protocol.rounds import wire

_MESSAGE_TTL_SECONDS = 1e8  # In effect unlimited: a round has no deadline.
_NODE_POLL_SECONDS = 1.0  # Interval between checks of which nodes are connected.
_NOTICE_DELAY_SECONDS = 10  # A shorter wait for nodes is not logged.


class NodeLostError(Exception):
    """The running blocks were lost. They can be retried once every slot has a node."""


class _PoolMember(NamedTuple):
    id: int
    name: str


class NodePool:
    """Interchangeable nodes: any node can fill any slot, and surplus nodes are spares.

    Args:
        grid: The transport. It raises `ConnectionError` when it cannot reach SuperLink.
        timeout_seconds: How long to wait for a missing node.
        log_message: Receives status messages for the user.
        is_resident: Whether nodes keep client state in memory and handle one message at a time.
            Only then can several batches run concurrently.
    """

    def __init__(
        self,
        grid: Grid,
        timeout_seconds: float,
        log_message: Callable[[str], None],
        is_resident: bool,
    ) -> None:
        self.is_resident, self.log_message = is_resident, log_message
        self._grid, self._timeout_seconds = grid, timeout_seconds
        self._handshake = ""
        self._slots: list[_PoolMember | None] = []
        self._spares: dict[int, _PoolMember] = {}
        self._rejections: dict[int, str] = {}  # Node ID -> message for the user.
        self._pending_handshakes: dict[str, int] = {}  # Message ID -> node ID.

    def wait_for_nodes(self, handshake: Mapping[str, Any], slot_count: int) -> None:
        """Block until each of `slot_count` slots has a node that accepts `handshake`.

        Raises:
            StoppedError: A slot was still empty after `timeout_seconds`.
        """
        self._handshake = json.dumps(handshake)
        self._slots += [None] * (slot_count - len(self._slots))
        start_time, has_logged = get_active_time(), False
        for interval in _iter_poll_intervals():
            try:
                if not (empty_slots := self._fill_slots(self._poll_nodes())):
                    return
                status = self._describe_missing(empty_slots)
            except ConnectionError as error:
                status = str(error)
            elapsed_seconds = get_active_time() - start_time
            if elapsed_seconds > self._timeout_seconds:
                raise self._create_timeout_error(status)
            if not has_logged and elapsed_seconds > _NOTICE_DELAY_SECONDS:
                remaining_seconds = self._timeout_seconds - elapsed_seconds
                self.log_message(f"{status} Waiting up to {remaining_seconds:.0f} s more.")
                has_logged = True
            time.sleep(10 * interval)

    def send_requests(self, payloads: list[bytes], pipeline_slot: int) -> list[str]:
        """Send `payloads[slot]` to the node in each slot, and return the message IDs.

        A node keeps separate state for each `pipeline_slot`, so that batches can be interleaved.

        Raises:
            NodeLostError: SuperLink is unreachable, or did not accept every message.
        """
        messages = [
            _create_message(
                "train",
                member.id,
                requests=payloads[slot],
                slot=slot,
                slot_count=len(payloads),
                pipeline_slot=pipeline_slot,
            )
            for slot, member in enumerate(filter(None, self._slots))
        ]
        try:
            message_ids = list(filter(None, self._grid.push_messages(messages)))
        except ConnectionError as error:
            raise NodeLostError(error) from error
        if len(message_ids) < len(self._slots):
            raise NodeLostError(
                f"SuperLink accepted {len(message_ids)} of {len(self._slots)} server messages."
            )
        return message_ids

    def receive_responses(self, message_ids: list[str]) -> list[bytes]:
        """Return the response payloads for `message_ids`, as [slot].

        An error on a node is re-raised here without waiting for the other nodes.

        Raises:
            NodeLostError: A node failed or was replaced, or SuperLink is unreachable.
            StoppedError: A node stayed disconnected for `timeout_seconds`, with no replacement.
        """
        try:
            responses = dict(self._iter_responses(message_ids))
        except ConnectionError as error:
            raise NodeLostError(error) from error
        return [responses[slot] for slot in range(len(message_ids))]

    def _iter_responses(self, message_ids: list[str]) -> Iterator[tuple[int, bytes]]:
        """Yield (slot, payload) in order of arrival.

        A disconnected node may only be busy, so it keeps its slot until a spare is available.
        """
        pending_slots = {message_id: slot for slot, message_id in enumerate(message_ids)}
        last_poll_time = last_complete_time = get_active_time()
        empty_slots: list[int] = []
        for interval in _iter_poll_intervals():
            for reply in (replies := list(self._grid.pull_messages(list(pending_slots)))):
                slot = pending_slots.pop(reply.metadata.reply_to_message_id)
                yield slot, self._unpack_reply(slot, reply)
            if not pending_slots:
                return
            if get_active_time() - last_poll_time > _NODE_POLL_SECONDS:
                previous_empty_slots, empty_slots = empty_slots, self._check_members()
                last_poll_time = get_active_time()
                if not empty_slots:
                    last_complete_time = last_poll_time
                elif last_poll_time - last_complete_time > self._timeout_seconds:
                    raise self._create_timeout_error(self._describe_missing(empty_slots))
                elif empty_slots != previous_empty_slots:
                    status = self._describe_missing(empty_slots)
                    self.log_message(f"{status} Waiting for it, or for a replacement.")
            time.sleep(0 if replies else interval)

    def _check_members(self) -> list[int]:
        """Return the slots with no connected node. Raise `NodeLostError` if a spare filled one."""
        previous_members = list(self._slots)
        empty_slots = self._fill_slots(self._poll_nodes())
        for slot, member in enumerate(previous_members):
            if member and member != self._slots[slot]:
                raise NodeLostError(f"Lost node {slot} ({member.name}); another node replaced it.")
        return empty_slots

    def _unpack_reply(self, slot: int, reply: Message) -> bytes:
        if reply.has_error():
            raise NodeLostError(f"{self._describe_slot(slot)} failed: {reply.error.reason}")
        record: Any = reply.content[wire.RECORD_NAME]
        if "error" not in record:
            return bytes(record["responses"])
        error = wire.unpack_error(record["error"])
        raise NodeLostError(error) if isinstance(error, StoppedError) else error

    def _poll_nodes(self) -> set[int]:
        """Send the handshake to new nodes, read their replies, and return the connected IDs.

        The handshake's record keys are fixed, so that a node of another version can reject it.
        """
        connected_ids = set(self._grid.get_node_ids())
        pending = {
            message_id: node_id
            for message_id, node_id in self._pending_handshakes.items()
            if node_id in connected_ids
        }
        self._pending_handshakes = {}  # If the grid raises below, the handshakes are sent again.
        assigned_ids = {member.id for member in self._slots if member}
        known_ids = {*assigned_ids, *self._spares, *self._rejections, *pending.values()}
        if new_ids := sorted(connected_ids - known_ids):
            message_ids = self._grid.push_messages(
                [_create_message("query", node_id, terms=self._handshake) for node_id in new_ids]
            )
            for message_id, node_id in zip(message_ids, new_ids, strict=False):
                if message_id:
                    pending[message_id] = node_id
        for reply in self._grid.pull_messages(list(pending)) if pending else ():
            node_id = pending.pop(reply.metadata.reply_to_message_id)
            record: Any = (
                {"name": f"Flower node {node_id}", "refusal": reply.error.reason}
                if reply.has_error()
                else reply.content[wire.RECORD_NAME]
            )
            if record["refusal"]:
                self._rejections[node_id] = f"Rejected {record['name']}: {record['refusal']}"
                self.log_message(self._rejections[node_id])
            else:
                self._spares[node_id] = _PoolMember(node_id, record["name"])
        self._pending_handshakes = pending
        return connected_ids

    def _fill_slots(self, connected_ids: set[int]) -> list[int]:
        """Assign spares to the slots with no connected node, and return the slots left over."""
        spare_ids = [node_id for node_id in self._spares if node_id in connected_ids]
        empty_slots = [
            slot
            for slot, member in enumerate(self._slots)
            if not member or member.id not in connected_ids
        ]
        for slot, node_id in zip(empty_slots, spare_ids, strict=False):
            self._slots[slot] = self._spares.pop(node_id)
        return empty_slots[len(spare_ids) :]

    def _create_timeout_error(self, status: str) -> StoppedError:
        return StoppedError(f"{status} Timed out after {self._timeout_seconds:g} s.")

    def _describe_missing(self, empty_slots: list[int]) -> str:
        slot_count = len(self._slots)
        status = f"Only {slot_count - len(empty_slots)} of {slot_count} nodes have joined."
        if lost_nodes := [self._describe_slot(slot) for slot in empty_slots if self._slots[slot]]:
            suffix = f", and {len(lost_nodes) - 3} more" if len(lost_nodes) > 3 else ""
            status = f"Lost {', '.join(lost_nodes[:3])}{suffix}."
        return " ".join([status, *list(self._rejections.values())[-1:]])

    def _describe_slot(self, slot: int) -> str:
        member = self._slots[slot]
        return f"node {slot} ({member.name if member else 'none'})"


def _create_message(message_type: str, node_id: int, **fields: Any) -> Message:
    content = RecordDict({wire.RECORD_NAME: ConfigRecord(fields)})
    return Message(content, node_id, message_type, ttl=_MESSAGE_TTL_SECONDS)


def _iter_poll_intervals() -> Iterator[float]:
    """Yield sleep times in seconds, with exponential backoff so that short rounds stay fast."""
    interval = 0.001
    while True:
        yield interval
        interval = min(1.3 * interval, 0.05)
