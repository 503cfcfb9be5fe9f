"""A client's round, u_{t-1} in and v_t out: decode, train, transform, encode ([B] section 2.1).

Applying the downlink is separate from the rest, because checkpoints are evaluated in between. A
client sees only the preamble, its local data and its own messages.
"""

import numpy as np

from fedgap.client.algorithms import ClientContext, Speech
from fedgap.client.runner.block_context import BlockContext
from fedgap.client.runner.client_batch import ALL_REPLICAS, ClientBatch, ReplicaSelector
from fedgap.client.runner.client_state import ClientState
from fedgap.protocol.arrays import Floats
from fedgap.protocol.rounds.channel import compute_distortions
from fedgap.protocol.rounds.messages import Messages
from fedgap.protocol.rounds.overflow import SENTINEL, fill_rows, find_overflowed_rows

# In datasets. Measuring a message's distortion requires decoding it.
_DISTORTION_SAMPLING_INTERVAL = 8


def apply_downlink(context: BlockContext, global_parameters: Floats, decoded: Floats) -> None:
    """Add `decoded` to `global_parameters` [..., message, coordinate]. A vote replaces the last."""
    global_parameters[..., context.cell.preamble.layout.vote] = 0
    global_parameters += decoded


def run_client_round(batch: ClientBatch, state: ClientState, round_number: int) -> Messages:
    """Train the participants in `batch`, update `state`, and return their encoded updates v_t."""
    if not batch.uplink:
        return _train_locally(batch, state, round_number)
    if (replicas := batch.select_participants(round_number)) is None:
        return Messages()
    context = state.build_context(batch, round_number, replicas)
    for transform in batch.transforms:
        context = transform.prepare_context(context)
    update, _, probabilities = compute_update(batch, state, context, replicas)
    for transform, transform_state in zip(batch.transforms, state.transform_states, strict=True):
        update, transform_state[replicas] = transform.transform_update(
            update, transform_state[replicas]
        )
    addresses = batch.client_indices[replicas], batch.federation_indices[replicas]
    uplink = batch.uplink.encode_messages(round_number, addresses, update, probabilities)
    _decode_own_uplink(batch, state, round_number, replicas, update, uplink)
    return uplink


def compute_update(
    batch: ClientBatch, state: ClientState, context: ClientContext, replicas: ReplicaSelector
) -> Speech:
    """Run the study's algorithm on `context`, record it in `state`, and return the shared update.

    If the aggregator discards outliers, an overflowed update becomes the `SENTINEL` vector and
    leaves the personal parameters unchanged.

    Raises:
        InputError: The algorithm's output has the wrong shape.
        DivergedError: An update overflowed, and the aggregator does not discard outliers.
    """
    result = batch.components.algorithm.speak(context)
    update = batch.check_shape(result.vectors, context.held.shape[1], replicas)
    overflowed_rows = find_overflowed_rows(update)
    if not batch.cell.preamble.tolerated_outliers:
        batch.reject_overflow(overflowed_rows, context.round, replicas, context.round == 1)
    update = fill_rows(update, overflowed_rows, 0)
    update = state.record_training(context, replicas, update, result.memory)
    return result._replace(vectors=fill_rows(update, overflowed_rows, SENTINEL))


def _train_locally(batch: ClientBatch, state: ClientState, round_number: int) -> Messages:
    """With no server, each client continues from its own model."""
    context, shared = state.build_context(batch, round_number), batch.layout.shared
    update = compute_update(batch, state, context, ALL_REPLICAS).vectors
    state.global_parameters[:, shared] += update[:, shared]
    return Messages()


def _decode_own_uplink(
    batch: ClientBatch,
    state: ClientState,
    round_number: int,
    replicas: ReplicaSelector,
    update: Floats,
    uplink: Messages,
) -> None:
    """Decode the messages of `uplink` that the client state or the distortion estimate needs.

    The server discards an overflowed update, so it leaves no trace in `state` either.
    """
    channel, layout, no_rows = batch.uplink, batch.layout, np.zeros(0, np.int64)
    assert channel
    datasets = batch.block.dataset_indices[uplink.federations]
    sampled_rows = np.flatnonzero(datasets % _DISTORTION_SAMPLING_INTERVAL == 0)
    final_rows = no_rows  # the messages that are a scored client's last
    if state.uplink_parameters is not None:
        final_rows = np.flatnonzero(batch.last_rounds[replicas] == round_number)
    tolerates_overflow = bool(batch.cell.preamble.tolerated_outliers)
    overflowed_rows = find_overflowed_rows(update) if tolerates_overflow else no_rows
    needs_all_rows = (
        len(final_rows)
        or len(overflowed_rows)
        or layout.has_role("variate")
        or any(transform.needs_decoded_update for transform in batch.transforms)
    )
    state_rows = np.arange(len(state.global_parameters))[replicas]  # [message]

    state.distortion_counts[state_rows[sampled_rows]] += 1
    if channel.is_lossless:  # decoding would only copy
        decoded = np.asarray(update, np.float32)
    else:
        addresses = uplink.clients, uplink.federations
        rows = None if needs_all_rows else sampled_rows
        decoded = channel.decode_messages(round_number, addresses, uplink, rows)
        state.distortion_sums[state_rows[sampled_rows]] += compute_distortions(
            update[sampled_rows], decoded[sampled_rows] if needs_all_rows else decoded
        )
    if not needs_all_rows:
        return

    if tolerates_overflow:
        discarded_rows = find_overflowed_rows(decoded)
        # A codec with a bounded range cannot carry the sentinel, so the server would not count it.
        undetected_rows = np.setdiff1d(overflowed_rows, discarded_rows)
        batch.reject_overflow(undetected_rows, round_number, replicas, round_number == 1)
        decoded, overflowed_rows = fill_rows(decoded, discarded_rows, 0), discarded_rows
    state.variates[replicas] += decoded[:, layout.variates]
    for transform, transform_state in zip(batch.transforms, state.transform_states, strict=True):
        new_state = transform.update_state(decoded, transform_state[replicas])
        transform_state[replicas] = fill_rows(new_state, overflowed_rows, 0)
    if (uplink_parameters := state.uplink_parameters) is not None:
        for row, message in zip(state_rows[final_rows].tolist(), final_rows.tolist(), strict=True):
            uplink_parameters[row] = decoded[message, layout.model]
            uplink_parameters[row, layout.shared] += state.global_parameters[row, layout.shared]
