"""The final models of participating clients and of unseen clients."""

import math
from dataclasses import replace

import numpy as np

from fedgap.client.algorithms import Choice, ClientContext
from fedgap.client.runner.client_batch import ALL_REPLICAS, ClientBatch, ReplicaSelector
from fedgap.client.runner.client_state import ClientState
from fedgap.client.sources.data import PackedDatasets
from fedgap.protocol import keys
from fedgap.protocol.arrays import Floats, Indices


def compute_final_models(
    client_batch: ClientBatch, state: ClientState, round_number: int
) -> tuple[Choice, Floats]:
    """Return each replica's model distribution if training ended at `round_number`, and a sample of it."""
    return _finalize_models(
        client_batch, state.build_context(client_batch, round_number, finishing=True), ALL_REPLICAS
    )


def adapt_to_unseen_clients(
    client_batch: ClientBatch,
    state: ClientState,
    round_number: int,
    data: PackedDatasets,
    dataset_indices: Indices,
) -> Floats:
    """Return [replica, parameter] the models of unseen clients.

    An unseen client cannot use another client's personal parameters. It takes the replica's copy of the
    global model, initializes the other parameters, and finalizes the model like any client, with
    `personal_steps` on its training set. Under local-only training, no parameters are shared.

    Args:
        client_batch: The replicas that provide the global models.
        state: Their state after `round_number`.
        round_number: The checkpoint.
        data: The unseen clients' training sets.
        dataset_indices: [replica] The index in `data` of each one's training set.
    """
    initial_state, models = ClientState(client_batch), []
    if client_batch.cell.preamble.server != "none":
        initial_state.global_parameters = state.global_parameters
    for chunk_data, replicas, chunk_datasets in client_batch.iter_evaluation_chunks(
        data, np.arange(len(dataset_indices)), dataset_indices
    ):
        context = replace(
            initial_state.build_context(client_batch, round_number, replicas, finishing=True),
            data=chunk_data,
            sets=chunk_datasets,
        )
        models.append(_finalize_models(client_batch, context, replicas)[1])
    return np.concatenate(models)


def _finalize_models(
    client_batch: ClientBatch, context: ClientContext, replicas: ReplicaSelector
) -> tuple[Choice, Floats]:
    if context.round == 0:
        initial_models = np.ascontiguousarray(context.held[:, : context.model.parameter_count])
        return Choice(initial_models), initial_models
    choice = client_batch.components.algorithm.finish(context)
    sampled_models = centers = client_batch.validate_output(
        choice.models, context.model.parameter_count, context.round, replicas
    )
    if deviation := math.hypot(choice.deviation, client_batch.cell.study.client.noise):
        noise = keys.draw_normal(keys.fold_in(context.own_keys, 0, 0), centers.shape[1])
        sampled_models = centers + deviation * noise.astype(np.float32)
    return choice._replace(models=centers, deviation=deviation), sampled_models
