"""The server's side of the protocol for a block of federations: v_t in, u_t out."""

from typing import Any

import numpy as np

from fedgap.protocol import keys
from fedgap.protocol.arrays import Array, Floats
from fedgap.protocol.config.preamble import Preamble
from fedgap.protocol.errors import DivergedError, InputError
from fedgap.protocol.rounds.blocks import Block, concatenate_ranges
from fedgap.protocol.rounds.channel import Addresses, Channel
from fedgap.protocol.rounds.divergence import describe_causes
from fedgap.protocol.rounds.messages import Messages
from fedgap.protocol.rounds.schedule import Schedule
from fedgap.server.aggregators import build_aggregator, is_anonymous
from fedgap.server.downlink.base import DownlinkEncoder
from fedgap.server.downlink.broadcast import BroadcastDownlink
from fedgap.server.downlink.unicast import UnicastDownlink
from fedgap.server.transforms.base import DecodedUplink
from fedgap.server.transforms.chain import build_server_transforms
from fedgap.server.transforms.privacy import NoiseSource


class BlockServer:
    """The server of one block. It sees only the preamble and the messages ([B] Assumption 3).

    Args:
        preamble: The protocol parameters, which must have both links.
        block: The federations to serve.
        noise_source: The source of the differential privacy noise.
    """

    def __init__(self, preamble: Preamble, block: Block, noise_source: NoiseSource) -> None:
        uplink, downlink = preamble.uplink, preamble.downlink
        assert uplink and downlink
        self._preamble, self._block = preamble, block
        self._aggregator = build_aggregator(preamble.server, preamble.server_options)
        self._aggregator_state: Any = None
        self._schedule = Schedule(preamble, block)
        self._uplink = Channel(preamble, uplink, "up", block)
        self._downlink: DownlinkEncoder = (
            UnicastDownlink(preamble, downlink, block, self._schedule)
            if preamble.to_participants
            else BroadcastDownlink(preamble, downlink, block)
        )
        self._transforms = build_server_transforms(
            preamble, block, self._aggregator, self._downlink, noise_source
        )
        # Updates have a row per client if client identity matters, and otherwise per participant.
        is_symmetric = preamble.to_participants or len(set(downlink.budgets)) == 1
        self._is_compact = is_symmetric and is_anonymous(preamble.server, self._aggregator)
        self._sample_sizes = preamble.get_sample_sizes(block)
        self._population_weights = _normalize_weights(self._sample_sizes)
        self._keys = preamble.derive_keys("server", block)

    def process_uplink(self, round_number: int, messages: Messages) -> Messages:
        """Aggregate the uplink `messages` of round `round_number`, and return its downlink.

        Raises:
            DamageError: `messages` are not those of the scheduled participants.
            InputError: A message violates its budget, or the aggregator's step has the wrong shape.
            DivergedError: The step is not finite, or too many updates overflowed.
        """
        uplink = self._decode_uplink(round_number, messages)
        for transform in self._transforms:
            uplink = transform.transform_uplink(uplink)
        updates = uplink.updates
        for transform in self._transforms:
            updates = transform.correct_updates(uplink, updates)
        step, self._aggregator_state, probabilities = self._aggregator.step(
            self._aggregator_state, updates
        )
        step = self._validate_step(round_number, step, uplink.weights)
        for transform in self._transforms:
            step = transform.transform_step(uplink, updates, step)
        downlink = self._downlink.encode_step(round_number, step, uplink.weights, probabilities)
        for transform in self._transforms:
            transform.record_downlink(uplink)
        return downlink

    def get_evaluation_downlink(self, round_number: int, downlink: Messages) -> Messages:
        """Return `downlink`, plus what the scored clients would receive if the run ended here."""
        return self._downlink.encode_for_evaluation(round_number, downlink)

    def get_report_columns(self) -> dict[str, Array]:
        """Return the server's columns of the reports table, [scored client, federation]."""
        columns: dict[str, Array] = {
            "downlink_distortion": self._downlink.compute_mean_distortion()
        }
        for transform in self._transforms:
            columns |= transform.get_report_columns()
        return columns

    def _decode_uplink(self, round_number: int, messages: Messages) -> DecodedUplink:
        addresses = self._schedule.get_addresses(self._schedule.get_participants(round_number))
        decoded = self._uplink.decode_messages(round_number, addresses, messages)
        for transform in self._transforms:
            decoded = transform.transform_messages(round_number, addresses, decoded)
        vectors, sample_sizes, population_weights = self._scatter_by_client(
            addresses, decoded, self._sample_sizes[addresses], self._population_weights[addresses]
        )
        weights = _normalize_weights(sample_sizes)
        round_keys = keys.fold_in(self._keys, round_number)
        return DecodedUplink(
            self._preamble, round_number, vectors, weights, population_weights, round_keys
        )

    def _scatter_by_client(self, addresses: Addresses, *arrays: Array) -> list[Array]:
        """Scatter `arrays` [message, ...] to [row, federation, ...], padded with zeros."""
        rows, federations = addresses
        row_count, federation_count = self._preamble.clients, self._block.federation_count
        if len(rows) == row_count * federation_count:
            return [
                array.reshape(row_count, federation_count, *array.shape[1:]) for array in arrays
            ]
        if self._is_compact:
            participant_counts = np.bincount(federations, minlength=federation_count)
            rows, row_count = np.empty_like(rows), int(participant_counts.max(initial=1))
            rows[np.argsort(federations, kind="stable")] = concatenate_ranges(participant_counts)
        outputs = [
            np.zeros((row_count, federation_count, *array.shape[1:]), array.dtype)
            for array in arrays
        ]
        for output, array in zip(outputs, arrays, strict=True):
            output[rows, federations] = array
        return outputs

    def _validate_step(self, round_number: int, step: Array, weights: Floats) -> Floats:
        """Return `step` as [1 or client, federation, parameter]; 0 where there is no participant."""
        shape = self._block.federation_count, self._preamble.shared_parameter_count
        allowed_shapes: list[tuple[int, ...]] = [shape]
        if not (self._is_compact or self._preamble.to_participants):
            allowed_shapes.append((self._preamble.clients, *shape))
        if np.shape(step) not in allowed_shapes:
            raise InputError(
                f"server.algorithm: {self._preamble.server} returned a step of shape "
                f"{np.shape(step)}, not [federation, parameter] = {shape}."
            )
        step = np.asarray(step, np.float32).reshape(-1, *shape)
        if not (has_participants := weights.sum(axis=0) > 0).all():
            step = np.where(has_participants[:, None], step, 0)
        if not np.isfinite(step).all():
            raise DivergedError(
                f"the server diverged in round {round_number}: its step is not finite. "
                + describe_causes(self._preamble)
            )
        return step


def _normalize_weights(sample_sizes: Array) -> Floats:
    weights: Floats = (sample_sizes / np.maximum(sample_sizes.sum(axis=0), 1)).astype(np.float32)
    return weights
