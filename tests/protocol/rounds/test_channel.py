"""Both ends of a channel reject messages that violate the budget or the schedule."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from fedgap.client.runner.host import ClientHost
from fedgap.experiments.planning.plan import make_plan
from fedgap.protocol.errors import BudgetError, DamageError
from fedgap.protocol.rounds.messages import Messages, RoundRequest
from fedgap.server.block_server import BlockServer
from fedgap.server.transforms.privacy import NoiseSource


@pytest.fixture
def federation(make_small_study):
    """A server, a client host, their block and round 1's uplink, at 83 bits per message."""
    plan = make_plan(make_small_study({"uplink.bits": 83, "downlink.bits": 83}))
    (cell,) = plan.manifest.cells
    block, host = cell.list_blocks()[0], ClientHost([cell], plan.study_directory)
    (uplink,) = host.handle_requests([RoundRequest(0, block, 1, Messages())])
    server = BlockServer(cell.preamble, block, NoiseSource(cell.study.seed))
    return SimpleNamespace(server=server, host=host, block=block, uplink=uplink)


def increment_declared_bits(messages):
    return replace(messages, bits=messages.bits + (np.arange(len(messages)) == 1))


def set_padding_bit(messages):
    payloads, bits = messages.payloads.copy(), int(messages.bits[0])
    payloads[bits // 8] |= 0x80 >> bits % 8
    return replace(messages, payloads=payloads)


def append_byte(messages):
    return replace(messages, payloads=np.append(messages.payloads, np.uint8(0)))


VIOLATIONS = [increment_declared_bits, set_padding_bit, append_byte]


@pytest.mark.parametrize("exceed_budget", VIOLATIONS)
def test_the_server_rejects_an_uplink_over_budget(federation, exceed_budget):
    assert set(federation.uplink.bits) == {83}
    with pytest.raises(BudgetError, match="uplink, round 1"):
        federation.server.process_uplink(1, exceed_budget(federation.uplink))


@pytest.mark.parametrize("exceed_budget", VIOLATIONS)
def test_a_client_rejects_a_downlink_over_budget(federation, exceed_budget):
    downlink = exceed_budget(federation.server.process_uplink(1, federation.uplink))
    with pytest.raises(BudgetError, match="downlink, round 1"):
        federation.host.handle_requests([RoundRequest(0, federation.block, 2, downlink)])


def test_the_server_rejects_an_uplink_with_a_missing_client(federation):
    with pytest.raises(DamageError, match="not the messages that were due"):
        federation.server.process_uplink(1, federation.uplink.filter_by_recipient(range(2)))
