"""The node pool, on an in-memory grid and a simulated clock."""

import itertools
import json
from types import SimpleNamespace

import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from fedgap.protocol.errors import InputError, StoppedError
from fedgap.protocol.rounds import wire
from fedgap.server.flower import node_pool
from fedgap.server.flower.node_pool import NodeLostError, NodePool

HANDSHAKE = {"seed": 0}
TIMEOUT_SECONDS = 30


class FakeGrid:
    """Connected nodes accept their own handshake, and echo requests or reply with `errors`."""

    def __init__(self):
        self.handshakes = {10: HANDSHAKE, 11: HANDSHAKE}  # Of the connected nodes, by ID.
        self.errors = {}
        self.is_reachable = True
        self.messages = {}

    def get_node_ids(self):
        self.check_connection()
        return list(self.handshakes)

    def push_messages(self, messages):
        self.check_connection()
        message_ids = [str(len(self.messages) + index) for index in range(len(messages))]
        self.messages.update(zip(message_ids, messages, strict=True))
        return message_ids

    def pull_messages(self, message_ids):
        self.check_connection()
        return [
            self.create_reply(message_id)
            for message_id in message_ids
            if self.messages[message_id].metadata.dst_node_id in self.handshakes
        ]

    def check_connection(self):
        if not self.is_reachable:
            raise ConnectionError("The link is unreachable.")

    def create_reply(self, message_id):
        message = self.messages[message_id]
        node_id, record = message.metadata.dst_node_id, message.content[wire.RECORD_NAME]
        if message.metadata.message_type == "query":
            is_match = json.loads(record["terms"]) == self.handshakes[node_id]
            fields = {"name": f"host-{node_id}", "refusal": "" if is_match else "seed differs"}
        elif node_id in self.errors:
            fields = {"error": wire.pack_error(self.errors[node_id], "a node")}
        else:
            fields = {"responses": b"%d:%s" % (node_id, record["requests"])}
        vars(message.metadata)["_message_id"] = message_id
        return Message(RecordDict({wire.RECORD_NAME: ConfigRecord(fields)}), reply_to=message)


@pytest.fixture
def grid():
    return FakeGrid()


@pytest.fixture
def pool(grid, monkeypatch):
    """A pool whose clock advances by one second at every read."""
    monkeypatch.setattr(node_pool, "get_active_time", itertools.count().__next__)
    monkeypatch.setattr(node_pool, "time", SimpleNamespace(sleep=lambda _: None))
    for name in ("_task_id", "_run_id", "_node_id"):  # Flower's `Message` requires these.
        monkeypatch.setattr(TaskIdentity, name, 1)
    return NodePool(grid, TIMEOUT_SECONDS, lambda _: None, is_resident=True)


def exchange_payloads(pool):
    return pool.receive_responses(pool.send_requests([b"a", b"b"], pipeline_slot=0))


def test_responses_are_ordered_by_slot_and_spares_are_unused(pool, grid):
    grid.handshakes[12] = HANDSHAKE
    pool.wait_for_nodes(HANDSHAKE, 2)
    pull_in_order = grid.pull_messages
    grid.pull_messages = lambda message_ids: pull_in_order(message_ids[::-1])
    assert exchange_payloads(pool) == [b"10:a", b"11:b"]


def test_node_with_another_handshake_is_queried_once_and_gets_no_slot(pool, grid):
    grid.handshakes[10] = {"seed": 1}
    with pytest.raises(StoppedError, match="seed differs"):
        pool.wait_for_nodes(HANDSHAKE, 2)
    assert len(grid.messages) == 2
    grid.handshakes[12] = HANDSHAKE
    pool.wait_for_nodes(HANDSHAKE, 2)
    assert exchange_payloads(pool) == [b"11:a", b"12:b"]


def test_spare_takes_the_slot_of_a_disconnected_node(pool, grid):
    pool.wait_for_nodes(HANDSHAKE, 2)
    grid.handshakes[12] = grid.handshakes.pop(10)
    with pytest.raises(NodeLostError):
        exchange_payloads(pool)
    assert exchange_payloads(pool) == [b"12:a", b"11:b"]


def test_disconnected_node_keeps_its_slot_if_it_returns_before_the_timeout(pool, grid):
    pool.wait_for_nodes(HANDSHAKE, 2)
    del grid.handshakes[10]
    pool.log_message = lambda _: grid.handshakes.update({10: HANDSHAKE})
    assert exchange_payloads(pool) == [b"10:a", b"11:b"]


def test_disconnected_node_without_a_spare_times_out(pool, grid):
    pool.wait_for_nodes(HANDSHAKE, 2)
    del grid.handshakes[11]
    with pytest.raises(StoppedError, match="host-11"):
        exchange_payloads(pool)


def test_unreachable_link_loses_the_batch_and_then_times_out(pool, grid):
    pool.wait_for_nodes(HANDSHAKE, 2)
    message_ids = pool.send_requests([b"a", b"b"], pipeline_slot=0)
    grid.is_reachable = False
    with pytest.raises(NodeLostError):
        pool.receive_responses(message_ids)
    with pytest.raises(NodeLostError):
        pool.send_requests([b"a", b"b"], pipeline_slot=0)
    with pytest.raises(StoppedError):
        pool.wait_for_nodes(HANDSHAKE, 2)


@pytest.mark.parametrize(
    ("error", "expected_class"), [(InputError("bad"), InputError), (MemoryError(), NodeLostError)]
)
def test_node_error_is_retryable_only_for_exhausted_resources(pool, grid, error, expected_class):
    pool.wait_for_nodes(HANDSHAKE, 2)
    grid.errors[11] = error
    with pytest.raises(expected_class):
        exchange_payloads(pool)
