"""Hosts one process's shard of the clients. Every runtime delivers its requests to a host."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from fedgap.client.models import move_model
from fedgap.client.runner.block_context import BlockContext
from fedgap.client.runner.client_batch import ClientBatch
from fedgap.client.runner.client_components import ClientComponents
from fedgap.client.runner.client_runner import ClientRunner
from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.errors import CellError, InputError, StoppedError
from fedgap.protocol.rounds.blocks import Block
from fedgap.protocol.rounds.messages import (
    BlockFailure,
    RoundRequest,
    RoundResponse,
    get_client_shard,
)


class ClientHost:
    """Dispatches requests to one `ClientRunner` per active block.

    Args:
        cells: The cells that requests may refer to.
        study_directory: The base of the study's relative paths.
        node_index: The index of this node's client shard.
        node_count: The number of shards.
        device: The torch device for models.

    Attributes:
        runners: The active blocks' runners, by cell index and block.
    """

    def __init__(
        self,
        cells: Iterable[ResolvedConfig],
        study_directory: Path,
        node_index: int = 0,
        node_count: int = 1,
        device: str = "cpu",
    ) -> None:
        self._cells = {cell.index: cell for cell in cells}
        self._node_index, self._node_count = node_index, node_count
        self._study_directory, self._device = study_directory, device
        self.runners: dict[tuple[int, Block], ClientRunner] = {}
        self.get_components = lru_cache(4)(self._build_components)

    def handle_requests(self, requests: Sequence[RoundRequest]) -> list[RoundResponse]:
        """Return one response per request. Runners of blocks that are not in `requests` are freed.

        A `CellError`, such as a divergence, becomes a `BlockFailure` response.

        Raises:
            StoppedError: A request is not for its block's next round.
            InputError: The node's data differs from the run's.
        """
        active_keys = {
            (request.cell_index, request.block) for request in requests if request.round_number > 1
        }
        self.runners = {key: runner for key, runner in self.runners.items() if key in active_keys}
        return [self._handle_request(request) for request in requests]

    def create_runner(self, context: BlockContext) -> ClientRunner:
        """Return the runner of this node's clients in the block of `context`."""
        client_count = context.cell.preamble.clients
        clients = get_client_shard(client_count, self._node_index, self._node_count)
        replicas = context.schedule.get_replica_indices(context.select_scored_clients(clients))
        batches = [ClientBatch(context, part) for part in context.split_into_batches(replicas)]
        return ClientRunner(context, clients, batches)

    def _build_components(self, cell_index: int) -> ClientComponents:
        cell = self._cells[cell_index]
        components = ClientComponents.from_study(cell.study, self._study_directory)
        checksums = sorted(components.source.population.inputs.values())
        if checksums != sorted(cell.population.inputs.values()):
            names = ", ".join(cell.population.inputs)
            raise InputError(f"{names}: this is not the data that the run was started with.")
        move_model(components.model, self._device)
        return components

    def _handle_request(self, request: RoundRequest) -> RoundResponse:
        cell, key = self._cells[request.cell_index], (request.cell_index, request.block)
        try:
            with np.errstate(over="ignore", invalid="ignore"):  # reported as divergence instead
                if request.round_number == 1:
                    context = BlockContext(cell, self.get_components(cell.index), request.block)
                    self.runners[key] = self.create_runner(context)
                runner = self.runners.get(key)
                if runner is None or runner.next_round != request.round_number:
                    raise StoppedError(
                        f"node {self._node_index} did not see this block's earlier rounds: it "
                        f"received round {request.round_number}, but expected round "
                        f"{runner.next_round if runner else 1}."
                    )
                if request.round_number > cell.preamble.rounds:
                    del self.runners[key]
                return runner.handle_request(request.downlink)
        except CellError as error:
            return BlockFailure(str(error))
