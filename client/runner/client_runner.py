"""Runs one node's clients through the rounds of one block."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fedgap.client.evaluation.evaluator import Evaluator
from fedgap.client.runner.block_context import BlockContext
from fedgap.client.runner.client_batch import ClientBatch
from fedgap.client.runner.client_round import run_client_round
from fedgap.client.runner.client_state import ClientState
from fedgap.client.runner.state_stores import DenseStateStore, SparseStateStore, StateStore
from fedgap.protocol.rounds.messages import ClientReport, Messages
from fedgap.protocol.rounds.transcripts import TranscriptDigests


class ClientRunner:
    """Applies each downlink, evaluates at checkpoints, trains, and finally reports.

    Args:
        context: The block's shared configuration.
        clients: The node's clients.
        scored_batches: Batches that cover the scored clients among `clients`, in order. A dense
            store holds only these: either all clients are scored, or there is no server and the
            others have no effect.
        run_round: Trains one batch for a round number, and returns its uplink.

    Attributes:
        next_round: The round number of the next request.
    """

    def __init__(
        self,
        context: BlockContext,
        clients: range,
        scored_batches: Sequence[ClientBatch],
        run_round: Callable[[ClientBatch, ClientState, int], Messages] = run_client_round,
    ) -> None:
        self._context, self._clients, self._run_round = context, clients, run_round
        self._store: StateStore = (
            SparseStateStore(context, clients)
            if context.cell.preamble.uses_sparse_client_state
            else DenseStateStore(context, scored_batches)
        )
        self._evaluators = [Evaluator(batch) for batch in scored_batches]
        self._transcripts = TranscriptDigests(
            context.select_scored_clients(clients), context.block.federation_count
        )
        self.next_round = 1

    def handle_request(self, downlink: Messages) -> Messages | ClientReport:
        """Apply `downlink` u_{t-1} and return the uplink v_t, or the report after u_m.

        A node with no scored client returns empty `Messages` in place of a report.
        """
        cell, completed_round = self._context.cell, self.next_round - 1
        self.next_round += 1
        if completed_round:
            self._receive_downlink(completed_round, downlink.filter_by_recipient(self._clients))
        if completed_round == cell.preamble.rounds:
            return self._build_report(completed_round) if self._evaluators else Messages()
        if completed_round in cell.checkpoints:
            for evaluator in self._evaluators:
                state = self._store.load_state(evaluator.client_batch)
                evaluator.evaluate_checkpoint(state, completed_round)
        return self._train_participants(completed_round + 1)

    def _receive_downlink(self, round_number: int, downlink: Messages) -> None:
        if (channel := self._context.downlink) is None:
            return
        if downlink.is_broadcast:
            addresses = downlink.get_broadcast_addresses(self._context.block.federation_count)
            self._store.add_broadcast(channel.decode_messages(round_number, addresses, downlink))
            self._transcripts.record_messages(downlink)
        else:
            self._store.receive_unicast(round_number, downlink, self._transcripts)

    def _train_participants(self, round_number: int) -> Messages:
        parts = []
        for batch in self._store.iter_training_batches(round_number):
            state = self._store.load_state(batch)
            parts.append(self._run_round(batch, state, round_number))
            self._store.save_state(batch, state, round_number)
        uplink = Messages.concatenate(parts)
        self._transcripts.record_messages(uplink)
        return uplink

    def _build_report(self, round_number: int) -> ClientReport:
        # Each evaluator's data and duplicate models are freed before the next one runs.
        reports = []
        while self._evaluators:
            evaluator = self._evaluators.pop(0)
            state = self._store.load_state(evaluator.client_batch)
            evaluator.evaluate_checkpoint(state, round_number)
            reports.append(evaluator.build_report(state).deduplicate_models())
        return replace(ClientReport.concatenate(reports), transcripts=self._transcripts.digests)
