"""Storage for client state between rounds. Both stores give bitwise identical results."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Protocol

import numpy as np

from fedgap.client.runner.block_context import BlockContext
from fedgap.client.runner.client_batch import ClientBatch
from fedgap.client.runner.client_round import apply_downlink
from fedgap.client.runner.client_state import ClientState
from fedgap.protocol.arrays import Floats, Indices
from fedgap.protocol.rounds.messages import Messages
from fedgap.protocol.rounds.sparse_rows import SparseRows
from fedgap.protocol.rounds.transcripts import TranscriptDigests


class StateStore(Protocol):
    """The state of one node's clients in one block."""

    def add_broadcast(self, decoded: Floats) -> None:
        """Apply a `decoded` broadcast [federation, coordinate] to every client's global model."""

    def receive_unicast(
        self, round_number: int, downlink: Messages, transcripts: TranscriptDigests
    ) -> None:
        """Decode and apply the per-client messages `downlink`, and record them in `transcripts`."""

    def iter_training_batches(self, round_number: int) -> Iterator[ClientBatch]:
        """Yield, in client order, batches that cover the node's participants of the round."""

    def load_state(self, batch: ClientBatch) -> ClientState:
        """Return the current state of `batch`."""

    def save_state(self, batch: ClientBatch, state: ClientState, round_number: int) -> None:
        """Store the `state` of `batch` after it has trained in round `round_number`."""


class DenseStateStore:
    """A cross-silo `StateStore`: fixed batches keep their data and state in memory."""

    def __init__(self, context: BlockContext, batches: Iterable[ClientBatch]) -> None:
        self._context = context
        self._states = {batch: ClientState(batch) for batch in batches}

    def add_broadcast(self, decoded: Floats) -> None:
        for state in self._states.values():
            copies = state.global_parameters.reshape(-1, *decoded.shape)
            apply_downlink(self._context, copies, decoded)

    def receive_unicast(
        self, round_number: int, downlink: Messages, transcripts: TranscriptDigests
    ) -> None:
        assert self._context.downlink
        for batch, state in self._states.items():
            clients = batch.client_indices
            decoded = self._context.downlink.decode_messages(
                round_number,
                (clients, batch.federation_indices),
                downlink.filter_by_recipient(range(clients[0], clients[-1] + 1)),
            )
            apply_downlink(self._context, state.global_parameters, decoded)
        transcripts.record_messages(downlink)

    def iter_training_batches(self, round_number: int) -> Iterator[ClientBatch]:
        return iter(self._states)

    def load_state(self, batch: ClientBatch) -> ClientState:
        return self._states[batch]

    def save_state(self, batch: ClientBatch, state: ClientState, round_number: int) -> None:
        """Do nothing: training modifies the stored state in place."""


class SparseStateStore:
    """A cross-device `StateStore`, whose time and memory scale with the participant count.

    Clients that have received only broadcasts share one copy of the global model. A client's data
    is drawn in each round in which it trains, and its state exists from the first such round.
    """

    def __init__(self, context: BlockContext, clients: range) -> None:
        federation_count = context.block.federation_count
        self._context = context
        self._replica_bounds = clients.start * federation_count, clients.stop * federation_count
        self._create_rows = partial(SparseRows, clients.stop * federation_count)
        self._broadcast_model = context.initial_parameters.copy()  # [federation, coordinate]
        # Overrides of `_broadcast_model`: persistent ones, and ones valid for the current round.
        self._client_models = self._create_rows()
        self._round_models = self._create_rows()
        self._arrays: dict[str, SparseRows] = defaultdict(self._create_rows)
        self._uplink_parameters = self._create_rows()

    def add_broadcast(self, decoded: Floats) -> None:
        apply_downlink(self._context, self._broadcast_model, decoded)

    def receive_unicast(
        self, round_number: int, downlink: Messages, transcripts: TranscriptDigests
    ) -> None:
        context, schedule = self._context, self._context.schedule
        to_participants = context.cell.preamble.to_participants
        assert context.downlink
        replicas = recipients = self._filter_hosted(schedule.get_recipients(round_number))
        if to_participants and round_number in context.cell.checkpoints:
            # `downlink` includes the messages of `UnicastDownlink.encode_for_evaluation`.
            scored_replicas = schedule.get_replica_indices(context.scored_clients)
            replicas = np.union1d(recipients, self._filter_hosted(scored_replicas))
        addresses = clients, federations = schedule.get_addresses(replicas)
        models = self._broadcast_model[federations]
        self._client_models.read_rows(replicas, models)
        decoded = context.downlink.decode_messages(round_number, addresses, downlink)
        apply_downlink(context, models, decoded)

        rows = np.searchsorted(replicas, recipients)
        self._round_models = self._create_rows()
        if to_participants:
            self._round_models.write_rows(replicas, models)
        if not (to_participants and context.downlink.is_lossless):
            self._client_models.write_rows(recipients, models[rows])
        headers = Messages(clients[rows], federations[rows], downlink.bits[rows])
        transcripts.record_messages(headers, downlink.fingerprints[rows])

    def iter_training_batches(self, round_number: int) -> Iterator[ClientBatch]:
        participants = self._filter_hosted(self._context.schedule.get_participants(round_number))
        for replicas in self._context.split_into_batches(participants):
            yield ClientBatch(self._context, replicas)

    def load_state(self, batch: ClientBatch) -> ClientState:
        state, replicas = ClientState(batch, self._broadcast_model), batch.replica_indices
        self._client_models.read_rows(replicas, state.global_parameters)
        self._round_models.read_rows(replicas, state.global_parameters)
        for name, array in state.get_persistent_state().items():
            self._arrays[name].read_rows(replicas, array)
        # A new state has no `memory` array, because the algorithm determines its shape.
        state.memory = self._arrays["memory"].read_rows(replicas)
        if state.uplink_parameters is not None:
            self._uplink_parameters.read_rows(replicas, state.uplink_parameters)
        return state

    def save_state(self, batch: ClientBatch, state: ClientState, round_number: int) -> None:
        replicas = batch.replica_indices
        for name, array in state.get_persistent_state().items():
            self._arrays[name].write_rows(replicas, array)
        if state.uplink_parameters is not None:
            is_last = batch.last_rounds == round_number
            self._uplink_parameters.write_rows(replicas[is_last], state.uplink_parameters[is_last])

    def _filter_hosted(self, replicas: Indices) -> Indices:
        """Return those of the sorted `replicas` that belong to this node's clients."""
        return replicas[slice(*np.searchsorted(replicas, self._replica_bounds))]
