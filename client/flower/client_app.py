"""The Flower ClientApp: verifies that it has the server's study, then handles round requests."""

import json
import os
import pickle
import socket
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, cast

import cloudpickle
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedgap.client.runner.host import ClientHost
from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.errors import FedgapError
from fedgap.protocol.rounds import wire


class StudyNode:
    """A node that can host any shard of a study's clients. The server assigns the shard.

    Args:
        cells: The study's resolved cells.
        study_directory: The base directory of the study's relative paths.
        handshake: The values that must equal the server's.
        is_resident: Whether one process handles every message, so that client state can stay in
            memory. Otherwise it is pickled into the Flower context, which is never transmitted.
        device: The PyTorch device to train on.
    """

    def __init__(
        self,
        cells: Sequence[ResolvedConfig],
        study_directory: Path,
        handshake: Mapping[str, Any],
        is_resident: bool,
        device: str,
    ) -> None:
        self.handshake, self._is_resident = handshake, is_resident
        self._get_host = lru_cache(1)(partial(ClientHost, cells, study_directory, device=device))
        self._runners_by_pipeline_slot: dict[int, Any] = {}

    def handle_requests(
        self, payload: bytes, slot: int, slot_count: int, pipeline_slot: int, state: RecordDict
    ) -> bytes:
        """Run the serialized round requests in `payload`, and return the serialized responses.

        The node hosts client shard `slot` of `slot_count`. The blocks of other pipeline slots are
        not affected. `state` is the Flower context's, and is used only by a non-resident node.
        """
        host = self._get_host(slot, slot_count)
        if self._is_resident:
            host.runners = self._runners_by_pipeline_slot.pop(pipeline_slot, {})
        else:
            record = state.config_records.get("clients")
            host.runners = pickle.loads(cast(bytes, record["runners"])) if record else {}
        responses = host.handle_requests(wire.unpack_requests(payload))
        if self._is_resident:
            self._runners_by_pipeline_slot[pipeline_slot] = host.runners
        else:
            state["clients"] = ConfigRecord({"runners": cloudpickle.dumps(host.runners)})
        return wire.pack_responses(responses)


def create_client_app(get_node: Callable[[Context], StudyNode]) -> ClientApp:
    """Return a ClientApp that passes each message to the node `get_node(context)`."""
    app = ClientApp()

    @app.query()
    def check_handshake(message: Message, context: Context) -> Message:
        server_handshake = json.loads(str(message.content[wire.RECORD_NAME]["terms"]))
        try:
            reason = _describe_mismatch(get_node(context).handshake, server_handshake)
        except FedgapError as error:
            reason = str(error)
        context.state["handshake"] = ConfigRecord({"name": _get_process_name(), "refusal": reason})
        return _create_reply(message, context.state.config_records["handshake"])

    @app.train()
    def handle_train_message(message: Message, context: Context) -> Message:
        record: Any = message.content[wire.RECORD_NAME]
        slot = record["slot"]
        try:
            responses = get_node(context).handle_requests(
                record["requests"],
                slot,
                record["slot_count"],
                record["pipeline_slot"],
                context.state,
            )
        except Exception as error:  # Flower would report it after a minute, without its class.
            packed_error = wire.pack_error(error, f"node {slot} ({_get_process_name()})")
            return _create_reply(message, ConfigRecord({"error": packed_error}))
        return _create_reply(message, ConfigRecord({"responses": responses, "slot": slot}))

    return app


def get_rejection_reason(context: Context) -> str:
    """Return why this node failed its latest handshake, or "" if it did not."""
    return str(context.state.config_records.get("handshake", ConfigRecord()).get("refusal", ""))


def _describe_mismatch(node_values: Mapping[str, Any], server_values: Mapping[str, Any]) -> str:
    """Describe the first key at which the two handshakes differ, or return "" if none does."""
    for key in {**server_values, **node_values}:
        if node_values.get(key) != server_values.get(key):
            return (
                f"{key} is {node_values.get(key, 'not set')} on the node "
                f"and {server_values.get(key, 'not set')} on the server."
            )
    return ""


def _get_process_name() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _create_reply(message: Message, record: ConfigRecord) -> Message:
    return Message(RecordDict({wire.RECORD_NAME: record}), reply_to=message)
