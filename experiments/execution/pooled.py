"""The `pooled` reference: centralized training on all clients' data, with no channel."""

from dataclasses import replace
from functools import partial

import numpy as np

from fedgap.client.runner.block_context import BlockContext
from fedgap.client.runner.client_batch import ClientBatch
from fedgap.client.runner.client_round import compute_update
from fedgap.client.runner.client_runner import ClientRunner
from fedgap.client.runner.client_state import ClientState
from fedgap.client.runner.host import ClientHost
from fedgap.client.sources.data import PackedDatasets
from fedgap.protocol.rounds.messages import Messages


class PoolingHost(ClientHost):
    """A host of all clients, which can therefore also run the `pooled` reference."""

    def create_runner(self, context: BlockContext) -> ClientRunner:
        preamble, dataset_count = context.cell.preamble, context.block.dataset_count
        if preamble.server != "pooled":
            return super().create_runner(context)
        clients = range(preamble.clients)
        batch = ClientBatch.from_clients(context, context.scored_clients)
        data = (ClientBatch.from_clients(context, clients) if preamble.scored else batch).data
        order = np.arange(len(data.sizes)).reshape(-1, dataset_count).T.reshape(-1)
        pooled_sizes = data.sizes.reshape(-1, dataset_count).sum(axis=0)
        pooled_data = data.select_rows(data.get_row_indices(order), pooled_sizes)
        return ClientRunner(context, clients, [batch], partial(_train_on_pooled_data, pooled_data))


def _train_on_pooled_data(
    pooled_data: PackedDatasets, batch: ClientBatch, state: ClientState, round_number: int
) -> Messages:
    """Train the first client of each federation on `pooled_data`, and copy its model to all."""
    first_client, shared = slice(batch.block.federation_count), batch.layout.shared
    context = replace(state.build_context(batch, round_number, first_client), data=pooled_data)
    update = compute_update(batch, state, context, first_client).vectors
    state.global_parameters.reshape(-1, *update.shape)[..., shared] += update[:, shared]
    personal = state.personal_parameters
    personal[:] = np.tile(personal[first_client], (len(personal) // len(update), 1))
    return Messages()
